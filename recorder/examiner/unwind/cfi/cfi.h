// Unwind rules from DWARF call frame information (CFI). An invalid FDE is skipped, and does not
// affect the others.
#pragma once

#include "recorder/examiner/unwind/table.h"

int cfi_add_eh_frame(struct table *t);
int cfi_add_debug_frame(struct table *t);
