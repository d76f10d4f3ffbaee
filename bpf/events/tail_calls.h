// When a runtime is first needed, the sampling programs are reloaded with its code
// (recorder/sampler/runtime_loader.h). The programs of the initial load stay attached, and
// tail-call the reloaded ones through these program arrays.
#pragma once

#include "bpf/core/maps.h"

// All programs in one array must have the same program type.
#define DEFINE_TAIL_CALL_ARRAY(name, count)            \
	struct {                                       \
		__uint(type, BPF_MAP_TYPE_PROG_ARRAY); \
		__uint(max_entries, count);            \
		__type(key, __u32);                    \
		__type(value, __u32);                  \
	} name SEC(".maps");

DEFINE_TAIL_CALL_ARRAY(timer_programs, TAIL_CALL_COUNTER + 1)
DEFINE_TAIL_CALL_ARRAY(kprobe_programs, TAIL_CALL_UPROBE + 1)
DEFINE_TAIL_CALL_ARRAY(raw_tp_programs, TAIL_CALL_TRACEPOINT + TRACEPOINTS_MAX)

// Returns only if no reloaded program is installed.
static __always_inline void tail_call_reloaded_program(void *ctx, void *prog_array,
						       const __u32 index)
{
	if (!settings.is_reloaded)
		bpf_tail_call_static(ctx, prog_array, index);
}
