// Allocation samples: the stack at each allocation that the program's own sampler selects.
#pragma once

#include "bpf/events/allocation_watch.h"
#include "bpf/events/sample.h"
#include "bpf/runtimes/go/sampling.h"
#include "bpf/runtimes/hotspot/class_label.h"

#define PHASE_BITS 24

// See allocation_thin(). The samples of USDT probes also make up the live heap, in which few of
// them remain.
#define THINNING_DIVISOR 128
#define THINNING_DIVISOR_USDT 1024

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, ALLOCATION_ATTACHMENTS_MAX);
	__type(key, __u32);
	__type(value, struct allocation_site_table);
} allocation_sites SEC(".maps");

// Uprobe links and perf events need programs of different attach types.
DEFINE_TAIL_CALL_ARRAY(allocation_programs, 1)

static __always_inline __u64 probe_read_register(const __u64 *registers, __u8 index)
{
	__u64 value = 0;
	if (index < PT_REGS_WORDS)
		bpf_probe_read_kernel(&value, sizeof(value), registers + index);
	return value;
}

// `registers` is a pt_regs. Returns 0 if the argument's memory is unreadable.
static __noinline __u64 probe_read_argument(const __u64 *registers,
					    const struct probe_argument *argument)
{
	__u64 value = argument->offset + probe_read_register(registers, argument->base) +
		      probe_read_register(registers, argument->index) * argument->scale;
	__u64 size = (argument->size - 1) & 7, contents = 0;
	barrier_var(size);
	size = size % 8 + 1;
	if (!argument->is_memory)
		return value << (64 - 8 * size) >> (64 - 8 * size);
	bpf_probe_read_user(&contents, size, (void *)value);
	return contents;
}

// Returns the bytes that a hit of `weight` bytes represents, or 0 to skip it.
//
// The threshold is 1 / `divisor` of the bytes that the process has allocated so far in this second.
// A lighter hit is sampled with the probability weight / threshold, and then represents the
// threshold, which is unbiased. The probabilities are added to a phase that starts at random, and a
// hit is sampled when that overflows, so a second's total is more precise than with independent
// draws. N equal hits in a second yield about divisor * (1 + ln(N / divisor)) samples.
static __always_inline __u64 allocation_thin(struct process_watch *watch, __u64 weight,
					     __u32 divisor)
{
	__u32 second = bpf_ktime_get_boot_ns() / 1000000000;
	if (watch->second != second) {
		watch->second = second;
		watch->bytes = 0;
		watch->phase = bpf_get_prandom_u32();
	}
	__u64 threshold = __sync_fetch_and_add(&watch->bytes, weight) / divisor;
	if (weight >= threshold)
		return weight;
	__u64 step = (weight << PHASE_BITS) / threshold;
	__u64 phase = __sync_fetch_and_add(&watch->phase, step) % (1 << PHASE_BITS);
	return (phase + step) >> PHASE_BITS ? threshold : 0;
}

// Returns the bytes that the sample represents, or 0 to skip it.
static __always_inline __u64 allocation_get_bytes(void *ctx, struct task_struct *task,
						  const struct allocation_site *site, __u64 size)
{
	struct process_watch *watch = process_watch_get(task->group_leader);
	__u64 weight = probe_read_argument(ctx, &site->weight);
	if (weight > ALLOCATION_BYTES_MAX)
		weight = ALLOCATION_BYTES_MAX;
	if (site->kind == ALLOCATION_SITE_GO)
		weight = go_get_sample_weight(size, weight);
	if (!watch || !weight)
		return weight;
	return allocation_thin(watch, weight,
			       site->kind == ALLOCATION_SITE_USDT ? THINNING_DIVISOR_USDT
								  : THINNING_DIVISOR);
}

static __always_inline void heap_record_send(enum record_type type, __u32 thread, __u64 key_or_time)
{
	struct heap_record record = { type, thread, { key_or_time } };
	if (!thread || !ring_send(&record, sizeof(record), false))
		counter_increment(COUNT_RING_FULL);
}

static __always_inline const struct allocation_site *allocation_get_site(void *ctx)
{
	__u64 cookie = bpf_get_attach_cookie(ctx);
	__u32 attachment = cookie / ALLOCATION_SITES_MAX;
	const struct allocation_site_table *table =
		bpf_map_lookup_elem(&allocation_sites, &attachment);
	return table ? &table->sites[cookie % ALLOCATION_SITES_MAX] : NULL;
}

// If the hit is to be sampled, returns a walk that is complete except for the user stack.
static __noinline struct walk *allocation_begin(void *ctx, struct task_struct *task)
{
	const struct allocation_site *site = allocation_get_site(ctx);
	struct task_state *state =
		site && shared.started_boot_ns ? target_get_state(task, true, NULL) : NULL;
	if (!state || state->before_exec)
		return NULL;
	bool is_free = site->kind == ALLOCATION_SITE_USDT_FREE;
	__u64 size = is_free ? 0 : probe_read_argument(ctx, &site->size);
	__u64 bytes = is_free ? 0 : allocation_get_bytes(ctx, task, site, size);
	struct walk *w = is_free || bytes ? walk_acquire() : NULL;
	if (!w)
		return NULL;

	sample_begin(w, task, state, SAMPLE_ALLOC);
	__u64 subject = probe_read_argument(ctx, &site->subject);
	if (is_free) {
		heap_record_send(RECORD_HEAP_FREE, w->record.thread, subject);
		walk_release(w);
		return NULL;
	}
	w->record.value = bytes;
	w->allocation = (struct allocation_walk){
		.object_count = size ? (bytes + bpf_get_prandom_u32() % size) / size : 1,
		.address = site->kind == ALLOCATION_SITE_USDT ? subject : 0,
		.klass = site->kind == ALLOCATION_SITE_HOTSPOT ? subject : 0,
	};
	return w;
}

static __noinline void allocation_send(struct walk *w)
{
	if (RUNTIME_IS_LOADED(RUNTIME_JVM) && w->allocation.klass)
		hotspot_add_class_label(w, w->allocation.klass);
	sample_send_with_trailer(w, w->allocation.object_count, w->allocation.address);
}

SEC("uprobe")
int on_allocation(void *ctx)
{
	tail_call_reloaded_program(ctx, &allocation_programs, 0);
	struct task_struct *task = bpf_get_current_task_btf();
	struct walk *w = allocation_begin(ctx, task);
	if (!w)
		return 0;
	sample_add_user_stack(w, task, false, NULL);
	allocation_send(w);
	walk_release(w);
	return 0;
}
