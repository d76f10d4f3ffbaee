// Arrays of counters, such as losses by reason.
#pragma once

#include "common/base.h"

static inline uint64_t counts_sum(const uint64_t *counts, size_t count)
{
	uint64_t sum = 0;
	while (count)
		sum += counts[--count];
	return sum;
}

static inline void counts_add(uint64_t *to, const uint64_t *from, size_t count)
{
	for (size_t i = 0; i < count; i++)
		to[i] += from[i];
}
