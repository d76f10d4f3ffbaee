// Detects V8 in an ELF file, and fills in the struct v8_layout for BPF.
#pragma once

#include "recorder/examiner/unwind/table.h"

int v8_describe(struct table *t);
