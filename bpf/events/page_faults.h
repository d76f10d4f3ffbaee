// Page faults: the source of SAMPLE_PAGE_FAULT, and of the stacks of SAMPLE_RESIDENT.
//
// The kernel's software perf events run on_fault_begin before each fault and on_fault_end after it.
// The change in the page tables gives the fault's type and size.
#pragma once

#include "bpf/events/memory_blocks.h"
#include "bpf/events/perf_counters.h"

#define FAULT_ORDER_MAX 8 // a fault that maps more base pages than 2^8 uses a higher level

struct fault {
	struct vma_scratch vma;
	struct page_entry entry;
	__u64 size;
	__u32 type; // enum fault_type
	__u64 sampled_bytes;
	__u64 first_key, key_count; // of the sampled pages that became resident
};

// Programs of perf events never interrupt each other.
DEFINE_SCRATCH(faults, struct fault)

// One fault can map an aligned group of base pages: a multi-size huge page, or the cached pages
// around a file's page. Returns the order of the largest group around `entry`, up to `order_max`,
// for which one entry of each other half is empty, or with `are_empty` false, present.
static __always_inline __u32 fault_find_group_order(const struct page_entry *entry, bool are_empty,
						    __u32 order_max)
{
	__u32 order = 0;
#pragma nounroll
	for (; order < FAULT_ORDER_MAX && order < order_max; order++) {
		__u64 neighbor = page_table_read_entry(entry->location ^ 8ULL << order);
		if (are_empty ? neighbor != 0 : !entry_is_present(neighbor))
			break;
	}
	return order;
}

SEC("perf_event")
int on_fault_begin(struct bpf_perf_event_data *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct task_state *state = bpf_task_storage_get(&tasks, task, NULL, 0);
	if (!state || !task_passes_filter(task))
		return 0;
	struct page_entry entry = {};
	state->fault_address = ctx->addr;
	page_table_lookup(page_table_get_root((__u64)task->mm), state->fault_address, &entry);
	state->fault_entry = entry.value;
	state->fault_order_max = entry.value ? 0
				 : entry.size > settings.page_size
					 ? FAULT_ORDER_MAX
					 : fault_find_group_order(&entry, true, FAULT_ORDER_MAX);
	return 0;
}

// Returns whether a fault that changed an entry from `before` to `after` mapped memory. It did not
// if it only changed the permissions, or mapped the shared zero page.
static __always_inline bool fault_mapped_memory(__u64 before, __u64 after, bool is_file)
{
	if (!entry_is_present(after) || entry_hides_address(before) ||
	    !((before ^ after) & ENTRY_ADDRESS_MASK))
		return false;
	return before || is_file || after & ENTRY_WRITABLE;
}

static __always_inline enum fault_type fault_classify(__u64 before, __u64 after,
						      const struct vma *vma)
{
	if (before && !entry_is_present(before))
		return FAULT_SWAP;
	if (vma->file)
		return after & ENTRY_WRITABLE && !(vma->flags & VM_MAYSHARE) &&
				       (before || !(vma->flags & VM_HUGETLB))
			       ? FAULT_COPY_ON_WRITE
			       : FAULT_FILE;
	return before && !(before & ENTRY_SPECIAL) ? FAULT_COPY_ON_WRITE : FAULT_ANONYMOUS;
}

// Sets the size and the type of the fault that has just ended. Returns whether it mapped memory.
BPF_GLOBAL_FUNC int fault_describe(struct fault *f, const struct task_state *state, __u64 mm)
{
	if (!f || !state || !vma_find(&f->vma, mm, state->fault_address))
		return false;
	page_table_lookup(page_table_get_root(mm), state->fault_address, &f->entry);
	f->size = f->entry.size;
	if (f->size == settings.page_size)
		f->size <<= fault_find_group_order(&f->entry, false, state->fault_order_max);
	f->type = fault_classify(state->fault_entry, f->entry.value, &f->vma.found);
	return fault_mapped_memory(state->fault_entry, f->entry.value, f->vma.found.file);
}

// Faults are sampled by the bytes that the thread has faulted in, because a thread may fault on the
// same few addresses repeatedly. Resident pages are sampled by their position.
static __always_inline bool fault_select(struct fault *f, struct task_struct *task,
					 struct task_state *state)
{
	__u64 key = hash_word(task->start_boottime, task->pid);
	__u64 first = find_next_sampled_block(key, state->faulted_bytes);
	state->faulted_bytes += f->size;
	f->sampled_bytes =
		(find_next_sampled_block(key, state->faulted_bytes) - first) * MEMORY_BLOCK_BYTES;

	key = f->type == FAULT_ANONYMOUS || f->type == FAULT_COPY_ON_WRITE
		      ? vma_get_base_key(&f->vma)
		      : 0;
	__u64 position =
		(state->fault_address & -f->size) - f->vma.found.start + f->vma.found.file_off;
	first = find_next_sampled_block(key, position);
	f->first_key = key + first;
	f->key_count = key ? find_next_sampled_block(key, position + f->size) - first : 0;
	return f->sampled_bytes || f->key_count;
}

// If the fault is to be sampled, returns a walk that is complete except for the user stack.
static __noinline struct walk *fault_begin_sample(struct bpf_perf_event_data *ctx,
						  struct task_struct *task)
{
	struct task_state *state = bpf_task_storage_get(&tasks, task, NULL, 0);
	if (!state || state->before_exec || state->fault_address != ctx->addr)
		return NULL;
	struct fault *f = faults_get(0);
	bool is_sampled = f && fault_describe(f, state, (__u64)BPF_CORE_READ(task, mm)) &&
			  fault_select(f, task, state);
	state->fault_address = 0;
	return is_sampled ? perf_sample_begin(ctx, task, state, SAMPLE_PAGE_FAULT) : NULL;
}

static __noinline void fault_send_samples(struct walk *w)
{
	const struct fault *f = faults_get(0);
	if (f && f->sampled_bytes) {
		w->record.value = f->sampled_bytes;
		w->record.detail = f->type;
		sample_send_with_trailer(w, f->sampled_bytes / f->size, 0);
	}
	if (f && f->key_count) {
		w->record.kind = SAMPLE_RESIDENT;
		w->record.value = MEMORY_BLOCK_BYTES;
		sample_send_with_trailer(w, f->key_count, f->first_key);
	}
	walk_release(w);
}

SEC("perf_event")
int on_fault_end(struct bpf_perf_event_data *ctx)
{
	tail_call_reloaded_program(ctx, &timer_programs, TAIL_CALL_FAULT);
	struct task_struct *task = bpf_get_current_task_btf();
	struct walk *w = fault_begin_sample(ctx, task);
	if (!w)
		return 0;
	sample_add_user_stack(w, task, cpu_was_in_kernel(ctx), NULL);
	fault_send_samples(w);
	return 0;
}
