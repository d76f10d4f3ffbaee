// Unwind rules for code without CFI: the ELF entry point, PLT stubs, startup code and assembly.
#pragma once

#include "recorder/examiner/unwind/table.h"

// Adds spans for the code that no earlier rule source covers. Their rules come from stack-depth
// analysis of the instructions.
int uncovered_code_add_rules(struct table *t);
