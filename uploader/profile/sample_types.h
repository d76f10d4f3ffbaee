// The sample types of imported files that are not among Bobbin's kinds.
//
// A sample of such a type also has the kind that aggregates in the same way: SAMPLE_OFF_CPU with
// the value in `value` for a time, and SAMPLE_PROBE with the value in `count` for any other
// unit. Outputs show the type's name and unit instead of the kind's.
#pragma once

#include "uploader/profile/profile.h"

#define SAMPLE_TYPES_MAX 255

// Returns the nanoseconds in one `unit`, or 0 if that is not a unit of time.
uint64_t parse_time_unit(const char *unit);

// Returns the index of `type`, -ENOMEM, or -E2BIG beyond SAMPLE_TYPES_MAX.
int profile_add_sample_type(struct profile *p, struct sample_type type);

// profile_add_sample_type() for a reader of the file `path`: normalizes `unit`, and logs -E2BIG.
int profile_import_sample_type(struct profile *p, string_id name, string_id unit, const char *path);

// Sets the type, kind and value of `sample`. A `value` of time is in nanoseconds.
void sample_set_imported_value(const struct profile *p, struct sample *sample, uint8_t type,
			       uint64_t value);

// Returns the value that sample_set_imported_value() stored, summed over equal samples.
static inline uint64_t sample_get_imported_value(const struct sample *sample)
{
	return sample_kind_is_interval(sample->kind) ? sample->value : sample->count;
}

static inline const char *sample_type_get_name(const struct profile *p, uint8_t type)
{
	return profile_get_string(p, p->sample_types.items[type].name);
}

static inline const char *sample_type_get_unit(const struct profile *p, uint8_t type)
{
	return profile_get_string(p, p->sample_types.items[type].unit);
}
