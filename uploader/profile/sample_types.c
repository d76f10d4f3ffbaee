#include "uploader/profile/sample_types.h"

#include "common/log.h"

#define TIME_UNIT "nanoseconds"

uint64_t parse_time_unit(const char *unit)
{
	static const char *const names[][3] = {
		{ "nanoseconds", "nanosecond", "ns" },
		{ "microseconds", "microsecond", "us" },
		{ "milliseconds", "millisecond", "ms" },
		{ "seconds", "second", "s" },
	};
	for (uint64_t i = 0, ns = 1; i < ARRAY_SIZE(names); i++, ns *= 1000)
		for (size_t j = 0; j < ARRAY_SIZE(names[i]); j++)
			if (strcasecmp(unit, names[i][j]) == 0)
				return ns;
	return 0;
}

int profile_add_sample_type(struct profile *p, struct sample_type type)
{
	size_t count = p->sample_types.count;
	for (size_t i = 1; i < count; i++)
		if (memcmp(&p->sample_types.items[i], &type, sizeof(type)) == 0)
			return (int)i;
	return count > SAMPLE_TYPES_MAX ? -E2BIG : vec_push(&p->sample_types, type) ?: (int)count;
}

int profile_import_sample_type(struct profile *p, string_id name, string_id unit, const char *path)
{
	if (!unit || parse_time_unit(profile_get_string(p, unit)))
		unit = profile_add_string(p, unit ? TIME_UNIT : "count");
	name = name ?: profile_add_string(p, "unnamed");
	int r = profile_add_sample_type(p, (struct sample_type){ name, unit });
	if (r == -E2BIG)
		log_error(
			"%s exceeds the limit of %d sample types; report on fewer events at a time",
			path, SAMPLE_TYPES_MAX);
	return r;
}

void sample_set_imported_value(const struct profile *p, struct sample *sample, uint8_t type,
			       uint64_t value)
{
	bool is_time = streq(sample_type_get_unit(p, type), TIME_UNIT);
	sample->sample_type = type;
	sample->kind = is_time ? SAMPLE_OFF_CPU : SAMPLE_PROBE;
	sample->count = is_time ? value != 0 : value;
	sample->value = is_time ? value : 0;
}
