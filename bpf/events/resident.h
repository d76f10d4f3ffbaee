// Scans the page tables for the sampled pages (memory_blocks.h) that a process still has: once for
// each segment, and at its exit. No way of releasing memory therefore needs a hook.
#pragma once

#include "bpf/events/memory_blocks.h"
#include "bpf/events/sample.h"
#include "bpf/events/scan.h"

#define PF_EXITING 0x4
#define MM_ANONPAGES 1
#define RESIDENT_BATCHES_MAX 16 // of LOOP_ITERATIONS_MAX blocks: 256 GiB

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct percpu_counter___resident {
	__s64 count;
};

struct mm_struct___resident {
	struct {
		int counter;
	} mm_users;
	struct percpu_counter___resident rss_stat[2];
};

struct mm_struct___atomic_rss { // before 6.2
	struct {
		struct {
			__s64 counter;
		} count[2];
	} rss_stat;
};

struct signal_struct___resident {
	void *oom_mm;
};

struct task_struct___resident {
	struct signal_struct___resident *signal;
	void *vfork_done;
};

#pragma clang attribute pop

struct resident_scan {
	struct vma_scratch vma;
	struct page_entry entry;
	struct resident_record record;
	__u64 mm, root;
	__u64 next_address; // from which the next VMA is searched
	__u64 base_key;	    // of the current VMA; 0 between VMAs
	__u64 block;
	__u32 is_finished, has_failed; // the verifier does not know that a loaded bool is 0 or 1
};

DEFINE_SCRATCH(resident_scans, struct resident_scan)

static __always_inline void resident_send(struct resident_scan *s, enum resident_stage stage)
{
	s->record.stage = stage;
	if (!s->has_failed && !ring_send(&s->record, sizeof(s->record), false))
		s->has_failed = true;
	s->record.mapped = s->record.present = 0;
}

static __always_inline void resident_enter_next_vma(struct resident_scan *s)
{
	__u64 start = vma_find_next(&s->vma, s->mm, s->next_address, VM_NOT_IN_RSS_ANON, 0);
	__u64 last = s->vma.last;
	if (!start && last == ~0ULL)
		s->is_finished = true;
	s->next_address = last + 1;
	if (!start || !vma_find(&s->vma, s->mm, start))
		return;
	s->base_key = vma_get_base_key(&s->vma);
	s->block = find_next_sampled_block(s->base_key, s->vma.found.file_off);
}

static __always_inline void resident_check_block(struct resident_scan *s)
{
	const struct vma *vma = &s->vma.found;
	__u64 bias = vma->start - vma->file_off; // a page's address minus its position
	__u64 address = block_get_sampled_position(s->base_key, s->block) + bias;
	if (address - vma->start >= vma->end - vma->start) {
		s->base_key = 0;
		return;
	}
	page_table_lookup(s->root, address, &s->entry);
	if (!s->entry.value) {
		s->block = find_next_sampled_block(s->base_key, (address & -s->entry.size) +
									s->entry.size - bias);
		return;
	}

	__u64 key = s->base_key + s->block++;
	if (s->record.mapped && key - s->record.first_key >= 64)
		resident_send(s, RESIDENT_BLOCKS);
	if (!s->record.mapped)
		s->record.first_key = key;
	__u64 bit = 1ULL << (key - s->record.first_key) % 64;
	s->record.mapped |= bit;
	if (entry_is_present(s->entry.value))
		s->record.present |= bit;
}

// Returns whether the scan has ended.
BPF_GLOBAL_FUNC int resident_scan_step(struct resident_scan *s)
{
	if (!s)
		return true;
	if (s->base_key)
		resident_check_block(s);
	else
		resident_enter_next_vma(s);
	return s->is_finished | s->has_failed;
}

static long resident_step_callback(__u32 index, struct resident_scan **s)
{
	return resident_scan_step(*s) != 0;
}

static long resident_batch_callback(__u32 index, struct resident_scan **s)
{
	struct resident_scan *context = *s;
	bpf_loop(LOOP_ITERATIONS_MAX, resident_step_callback, &context, 0);
	return (*s)->is_finished || (*s)->has_failed;
}

static __always_inline __u64 mm_get_anonymous_bytes(__u64 mm)
{
	struct mm_struct___atomic_rss *old = (void *)mm;
	__s64 page_count = bpf_core_field_exists(old->rss_stat.count)
				   ? BPF_CORE_READ(old, rss_stat.count[MM_ANONPAGES].counter)
				   : BPF_CORE_READ((struct mm_struct___resident *)mm,
						   rss_stat[MM_ANONPAGES].count);
	return page_count > 0 ? page_count * settings.page_size : 0;
}

static __always_inline void resident_scan_init(struct resident_scan *s, struct task_struct *task,
					       __u64 mm, __u64 time_boot_ns)
{
	struct task_struct *leader = BPF_CORE_READ(task, group_leader);
	struct task_struct *parent = BPF_CORE_READ(leader, real_parent, group_leader);
	s->record = (struct resident_record){ RECORD_RESIDENT, .time_boot_ns = time_boot_ns };
	s->record.start_boot_ns = BPF_CORE_READ(leader, start_boottime);
	s->record.pid = task_get_pid(leader);
	s->record.exec_count = BPF_CORE_READ(task, self_exec_id);
	if (BPF_CORE_READ(leader, flags) & PF_FORKNOEXEC)
		s->record.parent_pid = task_get_pid(parent);
	s->record.parent_start_boot_ns = BPF_CORE_READ(parent, start_boottime);
	s->record.anonymous_bytes = mm_get_anonymous_bytes(mm);
	s->mm = mm;
	s->root = page_table_get_root(mm);
	s->next_address = s->base_key = 0;
	s->is_finished = s->has_failed = false;
}

// A snapshot that does not fit in the ring counts as one lost sample.
static __always_inline void resident_scan_run(struct resident_scan *s, enum resident_stage end)
{
	struct resident_scan *context = s;
	bpf_loop(RESIDENT_BATCHES_MAX, resident_batch_callback, &context, 0);
	if (s->record.mapped)
		resident_send(s, RESIDENT_BLOCKS);
	resident_send(s, end);
	if (s->has_failed)
		counter_increment(COUNT_RING_FULL);
}

// Returns whether `task` represents its address space: it is the main thread, or that has exited.
static __always_inline bool task_represents_mm(struct task_struct *task)
{
	struct task_struct *leader = task->group_leader;
	return task->mm && !(task->flags & PF_KTHREAD) &&
	       (task->pid == leader->pid || !leader->mm) &&
	       !BPF_CORE_READ((struct task_struct___resident *)task, vfork_done);
}

// A repeated pass copies the pages that the thread record needs.
SEC("iter.s/task")
int scan_resident(struct bpf_iter__task *ctx)
{
	struct task_struct *task = ctx->task;
	struct memory_copy *copy = memory_copy_get();
	if (!task) {
		struct resident_record end = { RECORD_RESIDENT, RESIDENT_ROUND_END,
					       shared.resident_scan_boot_ns };
		if (!shared.resident_scan_failed)
			ring_send(&end, sizeof(end), false);
		return 0;
	}
	if (!copy)
		return 0;
	if (copy->task != (__u64)task)
		scan_discard_pages(copy);
	copy->task = 0;
	struct task_state *state =
		task_represents_mm(task) ? target_get_state(task, true, NULL) : NULL;
	if (!state || state->before_exec)
		return 0;
	struct walk *w = walk_acquire();
	if (!w) {
		shared.resident_scan_failed = true;
		return 0;
	}
	scan_begin_pass(copy, task);
	__u32 thread = thread_get_serial(task, state, &w->thread);
	bool needs_pages = scan_end_pass(task);
	struct resident_scan *s = needs_pages ? NULL : resident_scans_get(w->context);
	if (s) {
		resident_scan_init(s, task, (__u64)BPF_CORE_READ(task, mm),
				   shared.resident_scan_boot_ns);
		s->record.thread = thread;
		s->has_failed = !thread;
		resident_send(s, RESIDENT_BEGIN);
		resident_scan_run(s, RESIDENT_END);
		shared.resident_scan_failed |= s->has_failed;
	}
	walk_release(w);
	return needs_pages;
}

// No tracepoint precedes the teardown of an address space in every supported kernel. This one first
// fires when the pages of the lowest page table have been released, and the others are intact.
SEC("tp_btf/rss_stat")
int on_rss_change(__u64 *args)
{
	if (((struct mm_struct___resident *)args[0])->mm_users.counter)
		return 0;
	struct task_struct *task = bpf_get_current_task_btf();
	struct task_state *state =
		task->flags & PF_EXITING ? bpf_task_storage_get(&tasks, task, NULL, 0) : NULL;
	if (!state || state->is_exit_scanned)
		return 0;
	state->is_exit_scanned = true;
	struct walk *w = task_passes_filter(task) ? walk_acquire() : NULL;
	if (!w)
		return 0;
	struct resident_scan *s = resident_scans_get(w->context);
	if (s) {
		__u64 mm;
		bpf_probe_read_kernel(&mm, sizeof(mm), args); // as a scalar
		resident_scan_init(s, task, mm, bpf_ktime_get_boot_ns());
		bool is_victim =
			BPF_CORE_READ((struct task_struct___resident *)task, signal, oom_mm);
		resident_scan_run(s, is_victim ? RESIDENT_OOM_KILL : RESIDENT_EXIT);
	}
	walk_release(w);
	return 0;
}
