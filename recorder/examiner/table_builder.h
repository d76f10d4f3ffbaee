// Builds a file's unwind table from all rule sources, in order of priority.
#pragma once

#include "recorder/examiner/unwind/table.h"

// `t` must be zero-initialized. Call table_deinit() on it whatever the result.
int table_build(const struct elf *elf, struct table *t);
