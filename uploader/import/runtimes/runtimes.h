// Symbolizes interpreter and JIT frames from the code records of a segment.
//
// A record's bytes were copied from a profiled process and are unvalidated.
#pragma once

#include "uploader/import/runtimes/code_frames.h"

// Returns the symbolized location for `position` in the code record `code`, or 0 on failure.
uint32_t code_add_location(struct profile *p, enum frame_type type, struct cursor code,
			   uint32_t position, bool *ret_inlined);

// Adds a stack in which `location` is inlined into the leaf of `caller`, by merging the two
// locations.
uint32_t code_add_inlined_stack(struct profile *p, uint32_t caller, uint32_t location);
