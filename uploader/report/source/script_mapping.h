// Applies source maps to the JavaScript frames of a profile.
#pragma once

#include "uploader/report/source/source_files.h"

// Replaces the file, lines and name of each frame whose script and source map are found on this
// host, as source_read() finds files. Scripts in node_modules are skipped. With `warns`, logs a
// warning for a map that is invalid or that belongs to another version of the script.
//
// Also clears each function's script position. Returns 1 if there were any, since the profile may
// then have equal locations, and otherwise 0 or -ENOMEM.
int profile_apply_source_maps(struct profile *p, const struct source_options *options, bool warns);
