// Hash functions.
#pragma once

#include "bpf/core/maps.h"

#define HASH_MULTIPLIER 0x9e3779b97f4a7c15 // 2^64 divided by the golden ratio

// Mixes `word` into `hash`. The result depends on the recording's random seed.
static __always_inline __u64 hash_word(__u64 hash, __u64 word)
{
	hash = (hash ^ word) * HASH_MULTIPLIER;
	hash = (hash ^ hash >> 32) * (settings.hash_seed | 1);
	return hash ^ hash >> 29;
}

// Maps `pointer` to an index below `count`, for the small tables that last for one sample.
static __always_inline __u64 hash_pointer_to_index(__u64 pointer, __u64 count)
{
	__u64 index = pointer * HASH_MULTIPLIER >> 32;
	barrier_var(index);
	return index % count;
}
