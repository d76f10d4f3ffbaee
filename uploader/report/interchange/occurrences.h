// The samples of a profile as a sequence in time.
#pragma once

#include "uploader/profile/profile.h"

// One event, or the part of a sample that has no events, as in a profile from pprof.
struct occurrence {
	uint64_t time_unix_ns; // 0 without an event
	uint64_t count, value;
	uint32_t sample;
};

typedef VEC(struct occurrence) occurrence_vec;

// Lists the occurrences by time, those without one first.
int profile_list_occurrences(const struct profile *p, occurrence_vec *ret);
