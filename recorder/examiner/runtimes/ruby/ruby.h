// Detects CRuby in an ELF file, and fills in the struct ruby_layout for BPF.
#pragma once

#include "recorder/examiner/unwind/table.h"

int ruby_describe(struct table *t);
