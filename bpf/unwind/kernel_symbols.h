// Symbolizes kernel code outside the kernel image: modules, BPF programs and trampolines.
//
// Such code is loaded and unloaded, and its addresses are reused. The symbol is therefore looked up
// while the code is on the stack, the only time at which the result cannot be stale.
#pragma once

#include "bpf/core/cache.h"
#include "bpf/unwind/context.h"

// The kernel looks up a module's symbols by linear search, so those results are cached.
#define SYMBOL_CACHE_SIZE 64

struct symbol_cache_entry {
	__u64 module_epoch;
	struct kernel_symbol_record name;
};

DEFINE_PER_CPU_CACHE(symbol_cache, struct symbol_cache_entry, SYMBOL_CACHE_SIZE, 1)

// Incremented before the memory of a module, or of its init section, can be reused.
__u64 module_epoch = 1;

SEC("tp_btf/module_free")
int on_module_free(void *args)
{
	__sync_fetch_and_add(&module_epoch, 1);
	return 0;
}

SEC("tp_btf/initcall_finish")
int on_module_start(void *args)
{
	__sync_fetch_and_add(&module_epoch, 1);
	return 0;
}

static __always_inline void kernel_symbol_resolve(struct symbol_cache_entry *entry, __u64 address)
{
	static const char format[] = "%ps";
	struct kernel_symbol_record *name = &entry->name;
	name->type = RECORD_KERNEL_SYMBOL;
	name->address = address;
	__u64 size =
		bpf_snprintf(name->text, sizeof(name->text), format, &address, sizeof(address));

	// Symbols of BPF programs are not cached: no event reports their removal, and their lookup
	// is fast.
	__u64 last = size - 2;
	barrier_var(last);
	bool is_complete = last < sizeof(name->text) - 1;
	entry->module_epoch = is_complete && name->text[last] == ']' ? module_epoch : 0;
	if (!is_complete || name->text[0] == '0') // %ps prints the address if there is no symbol.
		name->text[0] = 0;
}

static long kernel_symbol_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	__u64 frame_index = index;
	barrier_var(frame_index);
	if (frame_index >= KERNEL_FRAMES_MAX)
		return 1;
	__u64 address = w->words[frame_index] - (frame_index > 0);
	if (address - shared.kernel_start < shared.kernel_end - shared.kernel_start)
		return 0;

	struct symbol_cache_sets *cache = symbol_cache_get(w->context);
	if (!cache)
		return 1;
	struct symbol_cache_entry *entry = symbol_cache_get_set(cache, address)->ways;
	if (entry->name.address != address || entry->module_epoch != module_epoch)
		kernel_symbol_resolve(entry, address);
	w->ring_full |= !ring_send(&entry->name, sizeof(entry->name), false);
	return 0;
}

// Sends a struct kernel_symbol_record for each kernel frame of the sample that is outside the
// kernel image.
static __always_inline void kernel_symbols_send(struct walk *w)
{
	if (shared.kernel_start)
		bpf_loop(w->record.kernel_frames, kernel_symbol_callback, &w, 0);
}
