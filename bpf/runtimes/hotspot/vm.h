// Reads the structures of a running HotSpot VM, and finds the CodeBlob that contains a pc.
#pragma once

#include "bpf/runtimes/common/code_records.h"

// One hop covers up to 254 segments, but a merged block needs one for each original block.
#define HOTSPOT_HOPS_MAX 256
#define HOTSPOT_FREE_SEGMENT 0xff
#define HOTSPOT_VM_CACHE_ENTRIES 64

// The counters that jstat reads (src/hotspot/share/runtime/perfMemory.hpp).
#define HOTSPOT_PERF_ENTRY_OFFSET 24
#define HOTSPOT_PERF_ENTRIES_MAX 128

struct hotspot_perf_entry {
	__u32 size, name_offset, vector_length, kind, data_offset;
	__u64 name[3] __attribute__((packed));
};

// Avoids calling hotspot_vm_read() whenever a CPU switches between VMs.
DEFINE_CACHE(hotspot_vm_cache, struct hotspot_vm, HOTSPOT_VM_CACHE_ENTRIES)

// The first 8 characters of `s` as a little-endian integer.
#define HOTSPOT_TAG(s)                                                            \
	((__u64)s[0] | (__u64)s[1] << 8 | (__u64)s[2] << 16 | (__u64)s[3] << 24 | \
	 (__u64)s[4] << 32 | (__u64)s[5] << 40 | (__u64)s[6] << 48 | (__u64)s[7] << 56)

// Reads an integer of `type` from the process. Evaluates to 0 if `address` is unreadable.
#define hotspot_read(type, address)                                  \
	({                                                           \
		type read_;                                          \
		user_read(&read_, sizeof(read_), (void *)(address)); \
		read_;                                               \
	})

#define hotspot_read_field(w, type, object, id) \
	hotspot_read(type, (object) + (w)->hotspot.vm.vmstruct_fields[id])

// The cost of a read barely depends on its size, so entire structures are copied.
static __always_inline bool hotspot_copy(__u8 *destination, __u64 address, __u64 size)
{
	barrier_var(size);
	if (size > HOTSPOT_COPY_BYTES)
		size = HOTSPOT_COPY_BYTES;
	return !user_read(destination, size, (void *)address);
}

static __always_inline const void *hotspot_index_copy(const __u8 *copy, __u64 offset)
{
	barrier_var(offset);
	return copy + offset % HOTSPOT_COPY_BYTES;
}

#define hotspot_get_object_field(w, type, id)                   \
	(*(const type *)hotspot_index_copy((w)->hotspot.object, \
					   (w)->hotspot.vm.vmstruct_fields[id]))

#define hotspot_get_blob_field(w, type, id)                                                  \
	(*(const type *)hotspot_index_copy((w)->hotspot.header,                              \
					   (w)->hotspot.vm.vmstruct_fields[HS_BLOCK_BYTES] + \
						   (w)->hotspot.vm.vmstruct_fields[id]))

// Reads the VM's variable `id`, an enum hotspot_variable. Evaluates to 0 if there is none.
#define hotspot_read_variable(w, type, id) ((type)hotspot_read_variable_word(w, id))

BPF_GLOBAL_FUNC __u64 hotspot_read_variable_word(struct walk *w, __u64 id)
{
	__s32 offset = w && id < HS_VARIABLE_COUNT ? w->hotspot.vm.symbol_offsets[id] : 0;
	return offset ? user_read_word(mapping_get_base(&w->jit) + offset) : 0;
}

// Returns the value of the VMStructs entry `id`.
static __always_inline __u64 hotspot_read_vmstruct(struct walk *w,
						   const struct hotspot_layout *layout, int id)
{
	__u64 index = layout->value_indexes[id];
	return user_read_word(mapping_get_base(&w->jit) + layout->tables[index % 2] +
			      index / 2 * 8);
}

static __always_inline void hotspot_read_heaps(struct walk *w, __u64 array)
{
	struct hotspot_vm *vm = &w->hotspot.vm;
	__u32 count = hotspot_read_field(w, __u32, array, HS_ARRAY_LENGTH);
	__u64 items = hotspot_read_field(w, __u64, array, HS_ARRAY_DATA);
	for (__u32 i = 0; i < HOTSPOT_HEAPS_MAX; i++) {
		vm->heaps[i].size = 0;
		if (i >= count)
			continue;
		__u64 heap = user_read_word(items + 8 * i);
		__u64 memory = heap + vm->vmstruct_fields[HS_HEAP_MEMORY];
		vm->heaps[i].start = hotspot_read_field(w, __u64, memory, HS_SPACE_LOW);
		vm->heaps[i].size =
			hotspot_read_field(w, __u64, memory, HS_SPACE_HIGH) - vm->heaps[i].start;
		vm->heaps[i].segment_map = hotspot_read_field(
			w, __u64, heap + vm->vmstruct_fields[HS_HEAP_MAP], HS_SPACE_LOW);
		vm->segment_shift = hotspot_read_field(w, __u32, heap, HS_HEAP_SHIFT);
	}
}

// The code heaps are partitions of one reserved address range.
static __always_inline void hotspot_compute_code_range(struct hotspot_vm *vm)
{
	__u64 low = ~0ULL, high = 0;
	for (int i = 0; i < HOTSPOT_HEAPS_MAX && vm->heaps[i].size; i++) {
		__u64 start = vm->heaps[i].start, end = start + vm->heaps[i].size;
		low = start < low ? start : low;
		high = end > high ? end : high;
	}
	vm->code = low;
	vm->code_size = high - low;
}

// Advances w->search_result to the next entry, or sets the counter's address if this is its entry.
static long hotspot_counter_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	struct hotspot_perf_entry counter;
	if (user_read(&counter, sizeof(counter), (void *)w->search_result) || !counter.size)
		return 1;
	if (counter.name[0] == HOTSPOT_TAG("java.cls") &&
	    counter.name[1] == HOTSPOT_TAG(".loadedC")) {
		w->hotspot.vm.classes_loaded = w->search_result + counter.data_offset;
		return 1;
	}
	w->search_result += counter.size;
	return 0;
}

// Sets w->hotspot.vm.classes_loaded to the address of the counter java.cls.loadedClasses, or 0.
static __always_inline void hotspot_counter_find(struct walk *w, __u64 counters)
{
	struct walk *context = w;
	w->hotspot.vm.classes_loaded = 0;
	w->search_result = counters + hotspot_read(__u32, counters + HOTSPOT_PERF_ENTRY_OFFSET);
	bpf_loop(HOTSPOT_PERF_ENTRIES_MAX, hotspot_counter_callback, &context, 0);
}

// Sets w->hotspot.vm. Returns whether the VM is initialized enough to run Java code.
static __always_inline bool hotspot_vm_read(struct walk *w)
{
	const struct hotspot_layout *layout = mapping_get_layout(&w->jit);
	if (!layout)
		return false;
	struct hotspot_vm *vm = &w->hotspot.vm;
	vm->process = 0;
	vm->version = layout->version;
	vm->image_size = layout->image_size;
	for (int id = HS_FIRST_OFFSET; id < HS_FIELD_COUNT; id++)
		vm->vmstruct_fields[id] = hotspot_read_vmstruct(w, layout, id);
	__builtin_memcpy(vm->symbol_offsets, layout->symbol_offsets, sizeof(vm->symbol_offsets));

	hotspot_read_heaps(w, user_read_word(hotspot_read_vmstruct(w, layout, HS_HEAPS)));
	hotspot_compute_code_range(vm);
	hotspot_counter_find(w, user_read_word(hotspot_read_vmstruct(w, layout, HS_COUNTERS)));
	vm->debug_non_safepoints = hotspot_read_variable(w, __u8, HS_DEBUG_NON_SAFEPOINTS);
	vm->return_barrier = hotspot_read_variable(w, __u64, HS_RETURN_BARRIER);
	vm->call_stub_return =
		user_read_word(hotspot_read_vmstruct(w, layout, HS_CALL_STUB_RETURN));
	__u64 queue = user_read_word(hotspot_read_vmstruct(w, layout, HS_INTERPRETER));
	vm->interpreter = hotspot_read_field(w, __u64, queue, HS_QUEUE_START);
	vm->interpreter_size = hotspot_read_field(w, __u32, queue, HS_QUEUE_END);
	if (!vm->interpreter || !vm->call_stub_return || !vm->heaps[0].size)
		return false;

	// The VM releases the unused part of the interpreter's buffer when generation is complete.
	if (hotspot_read_field(w, __u32, queue, HS_QUEUE_LIMIT) == vm->interpreter_size &&
	    !has_pending_page_copies())
		vm->process = get_process_key(w);
	return true;
}

// Initializes w->hotspot for the sample's first frame in generated code. Returns whether that
// succeeded.
BPF_GLOBAL_FUNC int hotspot_init_sample(struct walk *w)
{
	__u64 process = get_process_key(w);
	struct hotspot_vm *cached = hotspot_vm_cache_at(process);
	if (!w || !cached)
		return false;
	struct hotspot_vm *vm = &w->hotspot.vm;
	if (vm->process != process)
		cache_copy(vm, cached, sizeof(*vm));
	if (vm->process != process) {
		if (!hotspot_vm_read(w))
			return false;
		cache_copy(cached, vm, sizeof(*vm));
	}
	w->hotspot.classes_loaded = vm->classes_loaded ? user_read_word(vm->classes_loaded) : 0;
	w->hotspot.initialized = true;
	return true;
}

static __always_inline bool hotspot_is_interpreter(const struct walk *w, __u64 pc)
{
	return pc - w->hotspot.vm.interpreter < w->hotspot.vm.interpreter_size;
}

static __always_inline const struct hotspot_heap *hotspot_heap_find(const struct walk *w, __u64 pc)
{
	for (int i = 0; i < HOTSPOT_HEAPS_MAX; i++)
		if (pc - w->hotspot.vm.heaps[i].start < w->hotspot.vm.heaps[i].size)
			return &w->hotspot.vm.heaps[i];
	return NULL;
}

static __always_inline bool hotspot_is_generated(const struct walk *w, __u64 pc)
{
	return pc - w->hotspot.vm.code < w->hotspot.vm.code_size;
}

// Copies up to `size` bytes of `blob` for hotspot_get_blob_field(). Returns whether its HeapBlock
// is in use.
static __always_inline bool hotspot_header_read(struct walk *w, __u64 blob, __u64 size)
{
	struct hotspot_walk *h = &w->hotspot;
	__u64 block_header_size = h->vm.vmstruct_fields[HS_BLOCK_BYTES];
	return hotspot_copy(h->header, blob - block_header_size, block_header_size + size) &&
	       *(const __u8 *)hotspot_index_copy(h->header, h->vm.vmstruct_fields[HS_BLOCK_USED]);
}

// An address within the blob. The field `id` is an address before JDK 25, and an offset from then
// on.
#define hotspot_get_blob_address(w, id)                 \
	((w)->hotspot.vm.version < 25                   \
		 ? hotspot_get_blob_field(w, __u64, id) \
		 : (w)->hotspot.blob.address + hotspot_get_blob_field(w, __s32, id))

// The VM never reads a blob's name, so its page may not be resident. An nmethod is recognized
// without the name, by its header size. Only a native wrapper has no PcDescs.
static __always_inline enum hotspot_blob_kind hotspot_classify_blob(struct walk *w, __u64 name)
{
	if (hotspot_get_blob_field(w, __u16, HS_BLOB_HEADER_BYTES) ==
	    w->hotspot.vm.vmstruct_fields[HS_NMETHOD_BYTES])
		return hotspot_get_blob_field(w, __u32, HS_PCS) ==
				       hotspot_get_blob_field(w, __u32, HS_PCS_END)
			       ? BLOB_NATIVE
			       : BLOB_COMPILED;
	__u64 tag = user_read_word(name);
	w->hotspot.blob.has_named_stubs =
		tag == HOTSPOT_TAG("StubRoutines") || tag == HOTSPOT_TAG("MethodHandles adapters");
	if (tag == HOTSPOT_TAG("vtable chunks") || tag == HOTSPOT_TAG("InlineCacheBuffer") ||
	    tag == HOTSPOT_TAG("native signature handlers"))
		return BLOB_TRAMPOLINE;
	if (tag == HOTSPOT_TAG("I2C/C2I adapters") || tag == HOTSPOT_TAG("MethodHandles adapters"))
		return BLOB_ADAPTER;
	if (tag == HOTSPOT_TAG("DeoptimizationBlob") || tag == HOTSPOT_TAG("UncommonTrapBlob"))
		return BLOB_DEOPTIMIZATION;
	if (tag == HOTSPOT_TAG("StubRoutines") &&
	    user_read_word(name + sizeof("StubRoutines ")) == HOTSPOT_TAG("continuation"))
		return BLOB_CONTINUATION;
	return tag == HOTSPOT_TAG("upcall_stub") ? BLOB_UPCALL : BLOB_STUB;
}

// Moves *map_address from a segment's byte in the segment map towards the byte of its block's first
// segment. Sets it to 0 for a free segment.
static long hotspot_segment_hop_callback(__u32 index, __u64 *map_address)
{
	__u8 hop = hotspot_read(__u8, *map_address);
	*map_address = hop == HOTSPOT_FREE_SEGMENT ? 0 : *map_address - hop;
	return !hop;
}

// Sets w->hotspot.blob and w->hotspot.header to the CodeBlob that contains the current pc, and
// returns whether there is one.
BPF_GLOBAL_FUNC int hotspot_blob_find(struct walk *w)
{
	const struct hotspot_heap *heap = w ? hotspot_heap_find(w, w->regs.pc) : NULL;
	if (!heap)
		return false;
	const struct hotspot_vm *vm = &w->hotspot.vm;
	__u64 map_address = heap->segment_map + ((w->regs.pc - heap->start) >> vm->segment_shift);
	if (bpf_loop(HOTSPOT_HOPS_MAX, hotspot_segment_hop_callback, &map_address, 0) ==
		    HOTSPOT_HOPS_MAX ||
	    !map_address)
		return false;

	struct hotspot_blob *b = &w->hotspot.blob;
	b->address = heap->start + ((map_address - heap->segment_map) << vm->segment_shift) +
		     vm->vmstruct_fields[HS_BLOCK_BYTES];
	if (w->regs.pc < b->address || !hotspot_header_read(w, b->address, w->regs.pc - b->address))
		return false;
	b->size = hotspot_get_blob_field(w, __u32, HS_BLOB_SIZE);
	if (w->regs.pc - b->address >= b->size)
		return false;
	__s32 words = hotspot_get_blob_field(w, __s32, HS_BLOB_FRAME_WORDS);
	b->frame_bytes = words > 0 ? 8 * words : 0;
	b->code = hotspot_get_blob_address(w, HS_BLOB_CODE);
	b->name = hotspot_get_blob_field(w, __u64, HS_BLOB_NAME);
	b->kind = hotspot_classify_blob(w, b->name);
	return true;
}
