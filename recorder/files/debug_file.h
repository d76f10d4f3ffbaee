// Opens separate debug files that an uploader could not find later: those in or below the
// executable's directory, and those inside a container. An examiner checks that a candidate matches
// the executable.
#pragma once

#include "recorder/files/mapped_file.h"
#include "recorder/ipc/examiner_protocol.h"

enum {
	DEBUG_IN_SAME_DIRECTORY,
	DEBUG_IN_SUBDIRECTORY,
	DEBUG_BY_BUILD_ID,
	DEBUG_BY_PATH,
	DEBUG_LOCATION_COUNT,
};

// Returns a descriptor for the candidate at `location`, or -ENOENT. The target controls the file
// name, so it is resolved inside the target's root, and the file must be world-readable or owned by
// the target's user.
int debug_file_open(const struct mapping_snapshot *snapshot, const struct bundle_info *description,
		    int location);
