// Helpers shared by the pprof and OTLP readers.
#pragma once

#include "common/base.h"
#include "format/frame_type.h"
#include "uploader/codec/attribute_keys.h"

// Returns 0, meaning unknown, if `number` is out of range.
static inline uint32_t narrow_to_u32(int64_t number)
{
	return number < 0 || number > UINT32_MAX ? 0 : number;
}

static inline enum frame_type frame_type_parse(const char *name)
{
	for (unsigned type = 0; type < FRAME_TYPE_COUNT; type++)
		if (streq(name, frame_type_name(type)))
			return type;
	return streq(name, "rust") ? FRAME_NATIVE : FRAME_UNKNOWN;
}

// Returns the truncation reason if `function` is a truncation marker, else TRUNCATED_NOT.
static inline enum truncation parse_truncation_marker(const char *function)
{
	const char *reason = skip_prefix(function, PREFIX_TRUNCATED);
	for (unsigned truncation = 1; reason && truncation < TRUNCATION_COUNT; truncation++)
		if (streq(skip_prefix(reason, truncation_name(truncation)) ?: "", "]"))
			return truncation;
	return TRUNCATED_NOT;
}
