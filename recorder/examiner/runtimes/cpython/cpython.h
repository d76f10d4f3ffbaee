// Detects CPython in an ELF file, and fills in the struct cpython_layout for BPF.
#pragma once

#include "recorder/examiner/unwind/table.h"

int cpython_describe(struct table *t);
