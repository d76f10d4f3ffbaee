// Validates every reference in a pprof file, so that the reader needs no checks and an invalid file
// adds nothing to a profile.
#pragma once

#include "uploader/codec/schema/pprof.pb-c.h"

// Replaces each ID, and each reference to it, with the entry's table index plus one. Returns 0 or
// -ENOMEM. Sets *ret_problem to a description of the first validation error, or NULL.
int pprof_validate_and_renumber(Pprof__Profile *file, const char **ret_problem);
