// Finds the split unit of a skeleton unit, in a .dwo file or a DWARF package (.dwp).
#pragma once

#include "uploader/symbolizer/debuginfo/debug_files.h"
#include "uploader/symbolizer/sources/dwarf/unit.h"

// The most recently found file. A zero-initialized struct has none.
struct split_file {
	struct symbol_file *file;
	struct dwarf_file dwarf;
};

void split_file_deinit(struct split_file *s);

// Finds the unit with the DWO ID of `skeleton`, in the open file of `s` or else in another that
// replaces it. -ENOENT: not found; a warning has been logged.
int split_find(struct split_file *s, struct debug_search *search, const struct unit *skeleton,
	       const struct die *root, struct unit *ret);
