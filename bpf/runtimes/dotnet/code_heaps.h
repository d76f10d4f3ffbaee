// Resolves an address in JIT-compiled code to its method and unwind rule, with the structures of
// coreclr's vm/codeman.h. Those are identical in .NET 8 to 10.
#pragma once

#include "bpf/abi/runtimes/dotnet_prologue.h"
#include "bpf/runtimes/dotnet/cache.h"

#define DOTNET_RANGE_LEVELS 5
#define DOTNET_RANGE_SHIFT 17
#define DOTNET_FRAGMENTS_MAX 32
#define DOTNET_HEAP_KEY_SHIFT 16
#define DOTNET_MAP_READ_BYTES 64ULL // covers 4 KiB of code
#define DOTNET_MAP_READS_MAX 256
#define DOTNET_STUB_KINDS 16 // a stub has its kind instead of a code header pointer
#define DOTNET_FUNCTION_SEARCH_STEPS_MAX 16
#define DOTNET_PROLOGUE_MAX 64 // bytes before the frame pointer is established
#define DOTNET_PUSH_RBP 0x55

enum {
	DOTNET_RANGE_COLLECTIBLE = 1,
	DOTNET_RANGE_IS_HEAP = 2,
	DOTNET_RANGE_IS_STUBS = 4,
};

struct dotnet_fragment {
	__u64 next, start, end, range;
};

struct dotnet_function {
	__u32 start, end, unwind_info; // relative to a base address
};

struct dotnet_header {
	__u64 method;
	__u32 function_count; // the main body, followed by its funclets
	struct dotnet_function body;
};

enum dotnet_code_kind {
	DOTNET_UNREADABLE,
	DOTNET_UNMANAGED,
	DOTNET_IN_IMAGE_COPY, // ReadyToRun code that was copied to anonymous memory
	DOTNET_IN_STUB,
	DOTNET_IN_METHOD,
};

// Sets w->dotnet.layout and w->dotnet.range_map on first use. Returns whether they are available.
static __always_inline bool dotnet_layout_read(struct walk *w)
{
	if (w->dotnet.range_map)
		return w != NULL;
	const struct dotnet_layout *layout = mapping_get_layout(&w->jit);
	if (w->jit.descriptor.runtime != RUNTIME_DOTNET || !layout ||
	    w->jit.file_off >= layout->code_end)
		return false;
	w->dotnet.layout = *layout;
	w->dotnet.range_map = user_read_word(mapping_get_base(&w->jit) + layout->dac_table);
	return w->dotnet.range_map != 0;
}

// Returns the RangeSection that contains `address`, or 0. The low bit of each link is a flag.
BPF_GLOBAL_FUNC __u64 dotnet_range_find(struct walk *w, __u64 address)
{
	if (!w)
		return 0;
	__u64 link = w->dotnet.range_map;
	for (int level = DOTNET_RANGE_LEVELS - 1; level >= 0 && link; level--)
		link = user_read_word(link +
				      8 * (__u8)(address >> (DOTNET_RANGE_SHIFT + 8 * level))) &
		       ~1ULL;

	struct dotnet_fragment *fragment = (void *)w->dotnet.words;
	for (int i = 0; i < DOTNET_FRAGMENTS_MAX && link; i++, link = fragment->next & ~1ULL) {
		user_read(fragment, sizeof(*fragment), (void *)link);
		if (address >= fragment->start && address < fragment->end)
			return fragment->range;
	}
	return 0;
}

// Classifies `address` by its RangeSection. DOTNET_IN_METHOD means only that it is in a code heap,
// which is then stored in w->dotnet.entry.heap.
BPF_GLOBAL_FUNC enum dotnet_code_kind dotnet_heap_find(struct walk *w, __u64 address)
{
	if (!w)
		return DOTNET_UNREADABLE;
	struct dotnet_walk *d = &w->dotnet;
	__u64 key = dotnet_make_key(w, DOTNET_KEY_HEAP, address >> DOTNET_HEAP_KEY_SHIFT);
	d->is_permanent = true;
	if (dotnet_cache_lookup(w, key) && address >= d->entry.heap.start &&
	    address < d->entry.heap.end)
		return DOTNET_IN_METHOD;

	__u64 range = dotnet_layout_read(w) ? dotnet_range_find(w, address) : 0;
	if (!range)
		return DOTNET_UNMANAGED;
	d->entry.heap.end = ((struct dotnet_fragment *)d->words)->end;
	if (user_read(d->words, DOTNET_RANGE_HEAP_OFFSET + 8, (void *)range))
		return DOTNET_UNREADABLE;
	__u64 flags = d->words[DOTNET_RANGE_FLAGS_OFFSET / 8],
	      heap = d->words[DOTNET_RANGE_HEAP_OFFSET / 8];
	if (!(flags & DOTNET_RANGE_IS_HEAP))
		return flags & DOTNET_RANGE_IS_STUBS ? DOTNET_IN_STUB : DOTNET_IN_IMAGE_COPY;
	if (user_read(d->words, 16, (void *)(heap + DOTNET_HEAP_BASE_OFFSET)))
		return DOTNET_UNREADABLE;
	d->entry.heap.start = d->words[0];
	d->entry.heap.nibble_map = d->words[1];
	d->is_permanent = !(flags & DOTNET_RANGE_COLLECTIBLE);
	dotnet_cache_insert(w, key);
	return DOTNET_IN_METHOD;
}

// A code heap's nibble map has a 32-bit word for each 256 bytes of code, and in it, from the most
// significant end, a nibble for each 32 bytes. A nibble is 0, or 1 + the index of the 4-byte unit
// at which a method starts. From .NET 10 on, a word that is entirely within a method encodes the
// method's start. Returns the heap offset of the start + 1, or 0.
BPF_GLOBAL_FUNC __u64 dotnet_decode_map_word(__u32 word, __u64 offset)
{
	if ((word & 15) > 8)
		return (word & ~15u) + 4 * ((word & 15) - 9) + 1;
	word >>= 28 - 4 * (offset / 32 % 8);
	for (__u64 i = 0, bucket = offset & ~31ULL; i < 8 && word; i++, bucket -= 32, word >>= 4) {
		__u64 start = bucket + 4 * ((word & 15) - 1);
		if (word & 15 && start <= offset)
			return start + 1;
	}
	return 0;
}

// Searches the nibble map backwards from w->dotnet.method_start, within one aligned read. Returns
// true with method_start set to the method's start, or to 0 if there is none. Returns false with
// method_start set to the address at which to continue.
BPF_GLOBAL_FUNC int dotnet_search_nibble_map(struct walk *w)
{
	if (!w)
		return true;
	struct dotnet_walk *d = &w->dotnet;
	__u64 offset = d->method_start - d->entry.heap.start;
	__u64 map_address = d->entry.heap.nibble_map + offset / 256 * 4;
	const __u32 *words = (void *)d->words;
	d->method_start = 0;
	if (user_read_in_leaf(d->words, DOTNET_MAP_READ_BYTES,
			      (void *)(map_address & -DOTNET_MAP_READ_BYTES)))
		return true;

	for (__u64 i = 0; i < DOTNET_MAP_READ_BYTES / 4; i++, map_address -= 4) {
		__u32 word = words[map_address % DOTNET_MAP_READ_BYTES / 4];
		__u64 start_plus_one = word ? dotnet_decode_map_word(word, offset) : 0;
		if (start_plus_one)
			d->method_start = d->entry.heap.start + start_plus_one - 1;
		if (start_plus_one || offset < 256)
			return true;
		offset = (offset & ~255ULL) - 1;
		if (map_address % DOTNET_MAP_READ_BYTES < 4)
			break;
	}
	d->method_start = d->entry.heap.start + offset;
	return false;
}

// Returns the address of the UNWIND_INFO of the main body or funclet that contains `address`, or 0.
static __always_inline __u64 dotnet_function_find(struct walk *w, __u64 header, __u64 address)
{
	struct dotnet_walk *d = &w->dotnet;
	struct dotnet_header *h = (void *)d->words;
	if (user_read(h, sizeof(*h), (void *)(header + DOTNET_HEADER_METHOD_OFFSET)))
		return 0;
	d->method = h->method;

	struct dotnet_function *f = &h->body;
	__u64 base = d->method_start - f->start, offset = address - base;
	d->search_low = 1;
	d->search_high = h->function_count;
#pragma nounroll
	for (int i = 0; i < DOTNET_FUNCTION_SEARCH_STEPS_MAX; i++) {
		__u64 low = READ_ONCE(d->search_low), high = READ_ONCE(d->search_high);
		if (low >= high || (offset >= f->start && offset < f->end))
			break;
		__u64 middle = (low + high) / 2;
		user_read(f, sizeof(*f),
			  (void *)(header + DOTNET_HEADER_FUNCTIONS_OFFSET + middle * sizeof(*f)));
		if (offset < f->start)
			d->search_high = middle;
		else
			d->search_low = middle + 1;
	}
	d->function_start = base + f->start;
	d->function_end = base + f->end;
	return offset >= f->start && offset < f->end ? base + f->unwind_info : 0;
}

BPF_GLOBAL_FUNC __u64 dotnet_apply_slot(struct walk *w, __u64 slot)
{
	if (!w || slot >= DOTNET_CODES_MAX)
		return DOTNET_CODES_MAX;
	__u64 slots;
	__builtin_memcpy(&slots, w->dotnet.bytes + 4 + 2 * slot, sizeof(slots));
	return slot + dotnet_apply_unwind_code(&w->dotnet.prologue, slots);
}

// Sets w->rule from `unwind_info`. Returns false if that is unreadable.
static __always_inline bool dotnet_rule_read(struct walk *w, __u64 unwind_info, __u64 address)
{
	struct dotnet_walk *d = &w->dotnet;
	// The data is short, and the next page may never have been faulted in.
	__u64 size = COPY_PAGE_BYTES - unwind_info % COPY_PAGE_BYTES;
	if (size > sizeof(d->bytes))
		size = sizeof(d->bytes);
	if (user_read(d->bytes, size, (void *)unwind_info))
		return false;
	d->prologue = dotnet_prologue_init(d->words[0], address - d->function_start);
	__u64 count = dotnet_get_slot_count(d->prologue.header);
	if (4 + 2 * count > size && user_read(d->bytes, sizeof(d->bytes), (void *)unwind_info))
		return false;

	for (__u64 i = 0, slot = 0; i < DOTNET_CODES_MAX && slot < count; i++)
		slot = dotnet_apply_slot(w, slot);
	w->rule = dotnet_make_rule(&d->prologue, d->function_start == d->method_start
							 ? DOTNET_RULE_METHOD
							 : DOTNET_RULE_HANDLER);
	return true;
}

// The JIT writes through a second mapping, so unwind data is unreadable until the process faults
// its page in. A method that starts with `push rbp` can be unwound by frame pointer after its
// prologue.
static __always_inline void dotnet_rule_guess(struct walk *w, __u64 address)
{
	struct dotnet_walk *d = &w->dotnet;
	d->is_permanent = false;
	w->rule = RULE_FRAME_POINTER;
	bool has_frame_pointer =
		d->function_start == d->method_start &&
		(!w->regs.interrupted || address - d->method_start >= DOTNET_PROLOGUE_MAX) &&
		(__u8)user_read_word(d->method_start) == DOTNET_PUSH_RBP;
	w->rule.kind = has_frame_pointer ? DOTNET_RULE_METHOD : RULE_UNSUPPORTED;
}

// Classifies `address`. For DOTNET_IN_METHOD, sets w->rule and the method's members of w->dotnet.
BPF_GLOBAL_FUNC enum dotnet_code_kind dotnet_method_find(struct walk *w, __u64 address)
{
	enum dotnet_code_kind code_kind = w ? dotnet_heap_find(w, address) : DOTNET_UNREADABLE;
	if (code_kind != DOTNET_IN_METHOD)
		return code_kind;
	w->dotnet.method_start = address;
	for (int i = 0; !dotnet_search_nibble_map(w); i++)
		if (i == DOTNET_MAP_READS_MAX)
			return DOTNET_UNREADABLE;
	__u64 start = w->dotnet.method_start;
	__u64 header = start ? user_read_word(start - 8) : 0;
	if (header < DOTNET_STUB_KINDS)
		return header ? DOTNET_IN_STUB : DOTNET_UNREADABLE;
	__u64 unwind_info = dotnet_function_find(w, header, address);
	if (unwind_info && !dotnet_rule_read(w, unwind_info, address))
		dotnet_rule_guess(w, address);
	return unwind_info ? DOTNET_IN_METHOD : DOTNET_UNREADABLE;
}
