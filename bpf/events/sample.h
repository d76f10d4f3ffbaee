// The steps of taking a sample that all event sources share.
#pragma once

#include "bpf/events/tail_calls.h"
#include "bpf/events/user_stack.h"
#include "bpf/unwind/kernel_symbols.h"

DEFINE_LARGE_SCRATCH(walks, struct walk)

// Context 0 of each CPU is reserved for on_timer. The other programs can be preempted and can
// interrupt each other, so they acquire any free context.
static __noinline struct walk *walk_acquire(void)
{
	for (__u32 context = 1; context < CONTEXTS_MAX; context++) {
		struct walk *w = walks_get(context);
		if (w && __sync_val_compare_and_swap(&w->context, 0, context) == 0)
			return w;
	}
	counter_increment(COUNT_NO_MEMORY);
	return NULL;
}

static __always_inline void walk_release(struct walk *w)
{
	__asm__ volatile("" : : : "memory");
	READ_ONCE(w->context) = 0;
}

static __noinline void sample_begin(struct walk *w, struct task_struct *task,
				    struct task_state *state, enum sample_kind kind)
{
	w->record = (struct sample_record){
		.type = RECORD_SAMPLE,
		.kind = kind,
		.thread = thread_get_serial(task, state, &w->thread),
		.time_boot_ns = bpf_ktime_get_boot_ns(),
	};
	w->ring_full = !w->record.thread;
	w->urgent = false;
	w->next_otel_search_ns = state->next_otel_search_ns;
}

// `size` is the return value of the helper that wrote the kernel stack to w->words.
static __noinline void sample_add_kernel_stack(struct walk *w, long size, long skipped)
{
	w->record.kernel_frames = size > 0 ? size / 8 : 0;
	kernel_symbols_send(w);
	if (size <= 0 || w->record.kernel_frames + skipped >= settings.kernel_frames_max)
		w->record.truncated = TRUNCATED_KERNEL;
}

// A stack with missing frames would show calls that never happened, so no user frames follow a
// truncated kernel stack. Only on_timer, which cannot be interrupted, may pass the thread's
// `mapping_cache`.
static __always_inline void sample_add_user_stack(struct walk *w, struct task_struct *task,
						  bool in_kernel,
						  struct mapping_cache *mapping_cache)
{
	if (w->record.truncated || !unwind_begin(w, task, in_kernel))
		return;
	if (mapping_cache)
		mapping_cache_load(w, task, mapping_cache);
	struct walk *context = w;
	bpf_loop(UNWIND_ITERATIONS_MAX, unwind_callback, &context, 0);
	unwind_end(w, task);
	if (mapping_cache && unlikely(w->new_mapping_count))
		mapping_cache_update(mapping_cache, w);
}

static __always_inline __u64 sample_get_body_size(const struct walk *w)
{
	const struct sample_record *r = &w->record;
	return 8 * (r->kernel_frames + r->user_frames) + r->label_bytes;
}

static __always_inline void sample_send_body(struct walk *w, __u64 size)
{
	barrier_var(size);
	if (w->ring_full || size > sizeof(w->words) ||
	    !ring_send(&w->record, sizeof(w->record) + size, w->urgent))
		counter_increment(COUNT_RING_FULL);
}

static __noinline void sample_send(struct walk *w)
{
	sample_send_body(w, sample_get_body_size(w));
}

// sample_send() for the kinds after SAMPLE_PROBE. See struct sample_trailer.
static __always_inline void sample_send_with_trailer(struct walk *w, __u64 count, __u64 key)
{
	__u64 size = sample_get_body_size(w);
	barrier_var(size);
	if (size <= sizeof(w->words) - sizeof(struct sample_trailer))
		*(struct sample_trailer *)((char *)w->words + size) =
			(struct sample_trailer){ count, key };
	sample_send_body(w, size + sizeof(struct sample_trailer));
}
