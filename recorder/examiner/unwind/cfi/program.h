// Executes the call frame instructions of an FDE (DWARF 5, section 6.4.2) and adds its rows.
#pragma once

#include "recorder/examiner/unwind/cfi/entries.h"
#include "recorder/examiner/unwind/table.h"

void cfi_execute_fde(const struct cfi_section *section, const struct cie *cie,
		     const struct fde *fde, struct table *t);
