// Traverses a unit's DIEs to find the subprogram and the inlined subroutines that contain each
// target.
#pragma once

#include "uploader/symbolizer/sources/dwarf/functions.h"
#include "uploader/symbolizer/sources/dwarf/lines.h"

// Sets the scope of each of the batch's targets. `lines` resolves DW_AT_call_file.
int scopes_find(const struct unit *u, struct batch *b, struct line_table *lines,
		struct functions *functions);
