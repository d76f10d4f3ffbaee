// The unit of each sample kind in OTLP. The type name is in the kind's descriptor.
#pragma once

#include "format/sample_kind.h"

// Periodic samples are counts, with the period stored once in their Profile.
static inline const char *otlp_get_sample_unit(enum sample_kind kind)
{
	return sample_kind_is_measured_by_value(kind) ? sample_kind_get_value_unit(kind) : "count";
}
