// The steps that all scans share. A scan is a sleepable task iterator that reads the memory of
// other tasks through page copies (core/user_memory.h). The recorder runs one scan at a time.
//
// Each run of the program is one pass over a task. Returning 1 repeats it for the same task.
#pragma once

#include "bpf/core/user_memory.h"

static long copy_page_callback(__u32 index, struct task_struct **task)
{
	struct memory_copy *c = memory_copy_get();
	if (!c || c->copied >= c->requested)
		return 1;
	__u64 page_index = c->copied++ % COPY_PAGES;
	barrier_var(page_index);
	c->pages[page_index].readable =
		!bpf_copy_from_user_task(c->bytes[page_index], COPY_PAGE_BYTES,
					 (void *)c->pages[page_index].address, *task, 0);
	const struct copied_page *page = &c->pages[page_index];
	if (page->range_pages > 1)
		c->pages[(page_index + 1) % COPY_PAGES] =
			(struct copied_page){ page->address + COPY_PAGE_BYTES, page->slot,
					      page->range_pages - 1 };
	return 0;
}

static __always_inline void scan_discard_pages(struct memory_copy *copy)
{
	copy->requested = copy->copied = 0;
}

// Until shared.scanner is cleared, get_sampled_task() returns `task` on this thread.
static __always_inline void scan_set_sampled_task(struct task_struct *task)
{
	shared.scanned = (__u64)task;
	shared.scanner = bpf_get_current_task();
}

// Copies the pages that have been requested, and makes `task` the sampled task.
static __always_inline void scan_begin_pass(struct memory_copy *copy, struct task_struct *task)
{
	copy->bytes_address = (__u64)copy->bytes;
	copy->overflowed = false;
	struct task_struct *context = task;
	bpf_loop(COPY_PAGES, copy_page_callback, &context, 0);
	scan_set_sampled_task(task);
}

// Returns whether the pass requested more pages and must be repeated, in which case the `task`
// member of the memory_copy is set to `task`.
static __always_inline bool scan_end_pass(struct task_struct *task)
{
	shared.scanner = 0;
	struct memory_copy *copy = memory_copy_get();
	if (!copy || copy->requested <= copy->copied)
		return false;
	copy->task = (__u64)task;
	return true;
}
