// SAMPLE_EVENT: the stack at each overflow of a perf event that --event names.
#pragma once

#include <linux/bpf_perf_event.h>

#include "bpf/events/sample.h"

struct perf_event_attr___counter {
	__u32 type;
	__u64 config;
} __attribute__((preserve_access_index));

struct perf_event___counter {
	struct perf_event_attr___counter attr;
} __attribute__((preserve_access_index));

// What the context of a perf event's program points to.
struct bpf_perf_event_data_kern___counter {
	struct perf_event___counter *event;
} __attribute__((preserve_access_index));

// Returns a walk that is complete except for the user stack, or NULL.
static __always_inline struct walk *perf_sample_begin(void *ctx, struct task_struct *task,
						      struct task_state *state,
						      enum sample_kind kind)
{
	// The kernel skips on_timer while this program runs.
	if (!shared.monitor_is_requested)
		shared.monitor_is_requested = true;
	struct walk *w = walk_acquire();
	if (!w)
		return NULL;
	sample_begin(w, task, state, kind);
	if (cpu_was_in_kernel(ctx))
		sample_add_kernel_stack(w, bpf_get_stack(ctx, w->words, 8 * KERNEL_FRAMES_MAX, 0),
					0);
	return w;
}

// Returns the index in settings.counters of the event that overflowed.
static __always_inline __u32 counter_find_index(void *ctx)
{
	struct perf_event___counter *event = NULL;
	bpf_probe_read_kernel(&event, sizeof(event),
			      &((struct bpf_perf_event_data_kern___counter *)ctx)->event);
	__u32 type = BPF_CORE_READ(event, attr.type), index = 0;
	__u64 config = BPF_CORE_READ(event, attr.config);
	while (index < PERF_COUNTERS_MAX - 1 &&
	       (settings.counters[index].type != type || settings.counters[index].config != config))
		index++;
	return index;
}

static __noinline struct walk *counter_begin_sample(void *ctx, struct task_struct *task)
{
	// An event can fire in an NMI or with any lock held, so it must not allocate.
	struct task_state *state = task->pid ? target_get_state(task, false, NULL) : NULL;
	struct walk *w = state && !state->before_exec
				 ? perf_sample_begin(ctx, task, state, SAMPLE_EVENT)
				 : NULL;
	if (w)
		w->record.detail = counter_find_index(ctx);
	return w;
}

static __noinline void counter_send_sample(struct walk *w)
{
	sample_send_with_trailer(w, settings.counters[w->record.detail % PERF_COUNTERS_MAX].period,
				 0);
	walk_release(w);
}

SEC("perf_event")
int on_counter(void *ctx)
{
	tail_call_reloaded_program(ctx, &timer_programs, TAIL_CALL_COUNTER);
	struct task_struct *task = bpf_get_current_task_btf();
	struct walk *w = counter_begin_sample(ctx, task);
	if (!w)
		return 0;
	sample_add_user_stack(w, task, cpu_was_in_kernel(ctx), NULL);
	counter_send_sample(w);
	return 0;
}
