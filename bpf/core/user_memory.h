// Access to the sampled task and its memory. The sampled task is the current task, except during a
// scan (events/scan.h).
//
// Only a sleepable program can read another task's memory, and the unwinder must not sleep. During
// a scan it therefore reads from page copies, and requests the pages that are missing. The scan
// copies those pages and unwinds the stack again.
#pragma once

#include "bpf/core/hash.h"

#define COPY_PAGE_BYTES 4096
#define COPY_PAGES 1024
#define COPY_INDEX_SIZE 32768
#define COPY_PROBES 4

struct copied_page {
	__u64 address;
	__u16 slot;	   // index slot of the first page of its range
	__u16 range_pages; // pages from this one on that were requested together
	__u32 readable;	   // if 0, the copy is all zeros
};

struct memory_copy {
	__u64 bytes_address;	 // as a scalar, which a global function may return
	__u64 task, since_ns;	 // the off-CPU interval that needs another pass
	__u32 requested, copied; // page counts
	__u64 overflowed;	 // this pass requested more than COPY_PAGES
	// Until a range is copied, only the entry of its first page is set.
	struct copied_page pages[COPY_PAGES];
	// Indexes into `pages`. An entry is valid only if that page's `slot` refers back to it.
	__u16 index[COPY_INDEX_SIZE];
	__u8 bytes[COPY_PAGES][COPY_PAGE_BYTES];
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__uint(key_size, 4);
	__uint(value_size, sizeof(struct memory_copy));
} memory_copy SEC(".maps");

static __always_inline bool is_scanning(void)
{
	return SCANS && settings.scans && shared.scanner == bpf_get_current_task();
}

static __always_inline struct task_struct *get_sampled_task(void)
{
	return (void *)(is_scanning() ? shared.scanned : bpf_get_current_task());
}

static __always_inline struct memory_copy *memory_copy_get(void)
{
	__u32 zero = 0;
	// Linux 6.1 also verifies unreachable functions, and the map is created only for scans.
	return settings.scans ? bpf_map_lookup_elem(&memory_copy, &zero) : NULL;
}

// Returns whether the stack will be unwound again after the requested pages have been copied. If
// so, a runtime that can step over the frame without those pages does so, and one pass requests the
// pages of many frames. Half of COPY_PAGES is reserved for in-order requests, so that a stack that
// needs too many pages still gets its innermost frames.
static __always_inline bool will_retry_after_copy(void)
{
	const struct memory_copy *c = is_scanning() ? memory_copy_get() : NULL;
	return c && c->requested > c->copied && c->requested < COPY_PAGES / 2;
}

// Returns whether a read may have failed only because its page is not copied. No result may then be
// derived from the failure.
static __always_inline bool has_pending_page_copies(void)
{
	const struct memory_copy *c = is_scanning() ? memory_copy_get() : NULL;
	return c && (c->requested > c->copied || c->overflowed);
}

// Returns whether the remaining page copies should be reserved for essential reads.
static __always_inline bool page_copies_are_low(void)
{
	const struct memory_copy *c = is_scanning() ? memory_copy_get() : NULL;
	return c && c->requested > COPY_PAGES / 4 * 3;
}

// Returns the slot of c->index that refers to `page`, or else one in which it can be inserted.
static __always_inline __u64 memory_copy_find_slot(const struct memory_copy *c, __u64 page)
{
	__u64 slot = page * HASH_MULTIPLIER >> 40;
#pragma nounroll
	for (int i = 0; i < COPY_PROBES; i++) {
		slot = (slot + 1) % COPY_INDEX_SIZE;
		__u64 page_index = c->index[slot] % COPY_PAGES;
		if (page_index >= READ_ONCE(c->requested) || c->pages[page_index].slot != slot ||
		    c->pages[page_index].address == page)
			break;
	}
	barrier_var(slot);
	return slot % COPY_INDEX_SIZE;
}

// Returns the kernel address of the copy of `size` bytes at `address`, or 0, and requests the pages
// if necessary. With `is_string`, only the first page must be readable.
static __always_inline __u64 memory_copy_search(__u64 address, __u64 size, bool is_string)
{
	struct memory_copy *c = memory_copy_get();
	__u64 page = address / COPY_PAGE_BYTES * COPY_PAGE_BYTES;
	if (c && !size) // even an empty read needs a valid kernel address
		return c->bytes_address;
	__u64 range_pages = (address - page + size + COPY_PAGE_BYTES - 1) / COPY_PAGE_BYTES;
	if (!c || !page || range_pages > 8)
		return 0;

	__u64 slot = memory_copy_find_slot(c, page), page_index = c->index[slot] % COPY_PAGES;
	const struct copied_page *first = &c->pages[page_index];
	if (page_index < READ_ONCE(c->requested) && first->address == page &&
	    first->range_pages >= range_pages) {
		if (page_index >= c->copied || !first->readable ||
		    (!is_string && !c->pages[(page_index + range_pages - 1) % COPY_PAGES].readable))
			return 0;
		return c->bytes_address + page_index * COPY_PAGE_BYTES + address % COPY_PAGE_BYTES;
	}

	page_index = READ_ONCE(c->requested);
	if (page_index + range_pages >= COPY_PAGES) {
		c->overflowed = true;
		return 0;
	}
	c->requested = page_index + range_pages;
	c->index[slot] = page_index;
	barrier_var(page_index);
	c->pages[page_index % COPY_PAGES] = (struct copied_page){ page, slot, range_pages };
	return 0;
}

BPF_GLOBAL_FUNC __u64 memory_copy_find(__u64 address, __u64 size, bool is_string)
{
	return memory_copy_search(address, size, is_string);
}

// Equivalents of bpf_probe_read_user() and bpf_probe_read_user_str(). They are macros so that the
// verifier keeps the bounds of `size`.
#define USER_READ(suffix, find, is_string, to, size, from)                               \
	(is_scanning() ? bpf_probe_read_kernel##suffix(                                  \
				 to, size, (void *)find((__u64)(from), size, is_string)) \
		       : bpf_probe_read_user##suffix(to, size, (void *)(from)))
#define user_read(...) USER_READ(, memory_copy_find, false, __VA_ARGS__)
#define user_read_string(...) USER_READ(_str, memory_copy_find, true, __VA_ARGS__)

// For a function at call depth 8, which may not call another function on Linux 6.1.
#define user_read_in_leaf(...) USER_READ(, memory_copy_search, false, __VA_ARGS__)
