// Probe samples: the stack at each hit of a function, a USDT probe or a kernel tracepoint.
#pragma once

#include "bpf/core/hash.h"
#include "bpf/events/sample.h"

// Returns the number of hits that this hit of probe `index` represents, or 0 to skip it.
//
// In each second, the first settings.probe_rate hits have the weight 1. Then the weight doubles
// each time that the hit count does, and one random hit is sampled from each run of `weight` hits.
// Every hit is thus sampled with a probability of 1 / weight, even if two CPUs reset the count at
// once.
static __always_inline __u32 probe_select_hit(__u32 index)
{
	struct probe_window *window = &shared.probe_windows[index % PROBES_MAX];
	__u32 second = bpf_ktime_get_boot_ns() / 1000000000;
	if (window->second != second) {
		window->second = second;
		window->hit_count = 0;
	}
	__u64 hit = __sync_fetch_and_add(&window->hit_count, 1);
	if (hit < settings.probe_rate)
		return 1;

	// Rounds hit / probe_rate down to a power of 2.
	__u64 multiple = hit / settings.probe_rate;
	for (int shift = 1; shift < 32; shift *= 2)
		multiple |= multiple >> shift;
	multiple -= multiple >> 1;

	__u64 weight = 2 * multiple, position = hit - multiple * settings.probe_rate;
	__u64 run_start = hit - (position & (weight - 1));
	__u64 random = hash_word(hash_word(index, second), run_start);
	return hit == run_start + (random & (weight - 1)) ? weight : 0;
}

// If the hit is to be sampled, returns a walk that is complete except for the user stack.
static __noinline struct walk *probe_begin(void *ctx, struct task_struct *task, __u32 index,
					   bool in_kernel)
{
	// A tracepoint can fire with any lock held, so it must not allocate.
	struct task_state *state =
		shared.started_boot_ns ? target_get_state(task, !in_kernel, NULL) : NULL;
	if (!state || state->before_exec)
		return NULL;
	__u32 weight = probe_select_hit(index);
	struct walk *w = weight ? walk_acquire() : NULL;
	if (!w)
		return NULL;
	sample_begin(w, task, state, SAMPLE_PROBE);
	w->record.detail = index;
	w->record.value = weight;
	long skip = CPU_HELPER_FRAMES + 2; // this program and bpf_trace_run
	if (in_kernel)
		sample_add_kernel_stack(
			w, bpf_get_stack(ctx, w->words, 8 * KERNEL_FRAMES_MAX, skip), skip);
	return w;
}

static __always_inline int probe_handle_hit(void *ctx, __u32 index, bool in_kernel)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct walk *w = probe_begin(ctx, task, index, in_kernel);
	if (!w)
		return 0;
	sample_add_user_stack(w, task, in_kernel, NULL);
	sample_send(w);
	walk_release(w);
	return 0;
}

SEC("uprobe")
int on_uprobe(void *ctx)
{
	tail_call_reloaded_program(ctx, &kprobe_programs, TAIL_CALL_UPROBE);
	return probe_handle_hit(ctx, bpf_get_attach_cookie(ctx), false);
}

// Raw tracepoints have no attach cookie before Linux 6.10, so each needs a separate program.
#define TRACEPOINT_PROGRAM(n)                                                                   \
	SEC("raw_tp")                                                                           \
	int on_tracepoint_##n(__u64 *args)                                                      \
	{                                                                                       \
		__s32 call = settings.tracepoints[n].system_call;                               \
		if (call >= 0 && (__s32)args[1] != call)                                        \
			return 0;                                                               \
		tail_call_reloaded_program(args, &raw_tp_programs, TAIL_CALL_TRACEPOINT + (n)); \
		return probe_handle_hit(args, settings.tracepoints[n].probe, true);             \
	}

TRACEPOINT_PROGRAM(0)
TRACEPOINT_PROGRAM(1)
TRACEPOINT_PROGRAM(2)
TRACEPOINT_PROGRAM(3)
