// Runtimes that are recognized but not unwound, and the options that name their generated code.
#pragma once

#include "recorder/examiner/unwind/table.h"

// For a file of no supported runtime: sets t->unsupported.name if it is that of another known one,
// and t->unsupported.advice if an option of that runtime helps.
void unsupported_runtime_describe(struct table *t);
