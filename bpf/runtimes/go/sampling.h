// The weights of the objects that Go's memory profiler samples.
#pragma once

#include "bpf/abi/allocations.h"
#include "bpf/core/compiler.h"

// Returns the bytes that a sampled object of `size` bytes represents, or 0 if `rate` is 0. The
// distances between samples are exponential with the mean `rate`, which is at most
// ALLOCATION_BYTES_MAX. The object's probability is therefore 1 - exp(-size / rate).
static __always_inline __u64 go_get_sample_weight(__u64 size, __u64 rate)
{
	if (!rate || size > ALLOCATION_BYTES_MAX)
		return 0;
	if (rate == 1 || size / 16 >= rate)
		return size;
	if (size < rate / 16) // the next term of the series is below 0.04%
		return rate + size / 2;

	// exp(-x) = exp(-x / 1024) ^ 1024, with 30 fractional bits.
	const __u64 one = 1 << 30;
	__u64 y = (size << 20) / rate, power = one - y + (y * y >> 31);
	for (int i = 0; i < 10; i++)
		power = power * power >> 30;
	return (size << 20) / ((one - power) >> 10);
}
