// On a kernel without bpf_loop(), the recorder rewrites each call to iterate over `loop_indexes`
// instead (recorder/sampler/loop_rewriter.h). Therefore:
//
// - The iteration count is at most LOOP_ITERATIONS_MAX. This is checked for a constant count.
// - A callback is not also called directly.
// - A variable count costs the calling function 16 bytes of stack on such a kernel.
#pragma once

#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

#define LOOP_ITERATIONS_MAX 65536

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, LOOP_ITERATIONS_MAX);
	__uint(key_size, 4);
	__uint(value_size, 1);
} loop_indexes SEC(".maps");

#define bpf_loop(count, ...)                                                                       \
	({                                                                                         \
		_Static_assert((__builtin_constant_p(count) ? (count) : 0) <= LOOP_ITERATIONS_MAX, \
			       "the iteration count exceeds LOOP_ITERATIONS_MAX");                 \
		bpf_loop(count, __VA_ARGS__);                                                      \
	})
