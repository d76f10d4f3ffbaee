// Code records of HotSpot's methods and stubs (docs/spool-format.md#code-records).
#pragma once

#include "bpf/runtimes/hotspot/vm.h"
#include "format/runtimes/hotspot.h"

#define HOTSPOT_HAS_LINES 1		// in ConstMethod::_flags
#define HOTSPOT_CONST_HIDDEN (1 << 12)	// in ConstMethod::_flags, from JDK 21 on
#define HOTSPOT_METHOD_HIDDEN (1 << 3)	// in Method::_flags, before JDK 21
#define HOTSPOT_ADDRESS_SUFFIX_BYTES 19 // "+0x" and 16 digits end the name of a hidden class
#define HOTSPOT_METHOD_CACHE_ENTRIES 8192
#define HOTSPOT_STUB_CACHE_ENTRIES 1024
#define HOTSPOT_STUBS_MAX 2048
#define HOTSPOT_STUB_KEY_BYTES 64 // bytes of code that share a stub cache key

// The bytecodes that call a method.
#define HOTSPOT_INVOKE_FIRST 0xb6
#define HOTSPOT_INVOKE_LAST 0xba
#define HOTSPOT_INVOKE_HANDLE 0xe9 // the VM rewrites some calls to this

DEFINE_CACHE(hotspot_method_cache, struct hotspot_method, HOTSPOT_METHOD_CACHE_ENTRIES)

// The address of a StubCodeDesc. An entry has no key, because it is validated by its code range.
DEFINE_CACHE(hotspot_stub_cache, __u64, HOTSPOT_STUB_CACHE_ENTRIES)

static __always_inline bool hotspot_is_biased(const struct walk *w)
{
	return w->hotspot.vm.version >= 21;
}

static __always_inline void hotspot_symbol_read(struct walk *w, __u64 symbol,
						struct hotspot_symbol *ret)
{
	ret->bytes = symbol + w->hotspot.vm.vmstruct_fields[HS_SYMBOL_BODY];
	ret->size = hotspot_read_field(w, __u16, symbol, HS_SYMBOL_LENGTH);
}

// Returns the Symbol at `index` of the constant pool `pool`. The entry's lowest bit is a tag.
static __always_inline __u64 hotspot_get_pool_symbol(struct walk *w, __u64 pool, __u64 index)
{
	return hotspot_read_field(w, __u64, pool + 8 * index, HS_POOL_BYTES) & ~1ULL;
}

// Reads the Method at `method` into w->hotspot, and returns whether it is valid.
BPF_GLOBAL_FUNC int hotspot_method_read(struct walk *w, __u64 method)
{
	if (!w)
		return false;
	struct hotspot_walk *h = &w->hotspot;
	const struct hotspot_vm *vm = &h->vm;
	struct hotspot_method *m = &h->method;
	__u64 const_method = hotspot_read_field(w, __u64, method, HS_METHOD_CONST);
	if (!hotspot_copy(h->object, const_method, vm->vmstruct_fields[HS_CONST_BYTES]))
		return false;
	__u64 pool = hotspot_get_object_field(w, __u64, HS_CONST_POOL);
	__u64 class = hotspot_read_field(w, __u64, pool, HS_POOL_CLASS);
	if (!class)
		return false;

	__u16 name = hotspot_get_object_field(w, __u16, HS_CONST_NAME);
	__u16 file = hotspot_read_field(w, __u16, vm->version == 11 ? class : pool, HS_SOURCE_FILE);
	hotspot_symbol_read(w, hotspot_read_field(w, __u64, class, HS_CLASS_NAME), &h->names[0]);
	hotspot_symbol_read(w, hotspot_get_pool_symbol(w, pool, name), &h->names[1]);
	h->names[2].size = 0;
	if (file)
		hotspot_symbol_read(w, hotspot_get_pool_symbol(w, pool, file), &h->names[2]);

	__u16 flags = hotspot_get_object_field(w, __u16, HS_CONST_FLAGS);
	m->hidden = vm->version >= 21 ? flags & HOTSPOT_CONST_HIDDEN
				      : hotspot_read_field(w, __u16, method, HS_METHOD_FLAGS) &
						HOTSPOT_METHOD_HIDDEN;
	m->bytecodes = const_method + vm->vmstruct_fields[HS_CONST_BYTES];
	m->bytecode_size = hotspot_get_object_field(w, __u16, HS_CONST_CODE_SIZE);
	h->tail_size = 0;
	if (flags & HOTSPOT_HAS_LINES)
		h->tail_size = 8 * hotspot_get_object_field(w, __u32, HS_CONST_WORDS) -
			       vm->vmstruct_fields[HS_CONST_BYTES] - m->bytecode_size;
	return h->names[0].size && h->names[1].size;
}

// The addresses of an unloaded class are reused, so the code record's key includes the method's
// contents. The tables after the bytecodes differ after almost any change to the method.
static __always_inline __u64 hotspot_method_hash(struct walk *w, __u64 method)
{
	const struct hotspot_method *m = &w->hotspot.method;
	__u64 key = hash_word(hash_word(w->process_key, method),
			      w->hotspot.tail_size << 32 | m->bytecode_size);
	for (int i = 0; i < 3; i++) {
		// Long names differ at their ends.
		__u64 size = w->hotspot.names[i].size;
		__u64 skipped = size > CODE_KEY_BYTES_MAX ? size - CODE_KEY_BYTES_MAX : 0;
		key = hash_user_memory(w, key + size, w->hotspot.names[i].bytes + skipped,
				       size - skipped);
	}
	return hash_user_memory(w, key, m->bytecodes + m->bytecode_size, w->hotspot.tail_size);
}

static __always_inline bool hotspot_put_name(struct walk *w, __u64 bytes, __u64 size)
{
	return code_put(w, size, 2) &&
	       (!size || code_copy(w, bytes, size < HOTSPOT_NAME_MAX ? size : HOTSPOT_NAME_MAX));
}

struct hotspot_line_scan {
	struct code_record *record;
	struct hotspot_line_scan_state {
		__u32 offset, numbers_left, number_bytes;
	} *state;
};

// Truncates the code record after the line table, because the data that follows contains addresses.
static long hotspot_line_scan_callback(__u32 index, struct hotspot_line_scan *scan)
{
	struct hotspot_line_scan_state *scan_state = scan->state;
	__u64 offset = scan_state->offset++;
	barrier_var(offset);
	if (offset >= CODE_BYTES_MAX)
		return true;
	__u8 byte = scan->record->bytes[offset];
	if (scan_state->numbers_left) {
		if (byte < HOTSPOT_UNSIGNED5_CONTINUATION ||
		    ++scan_state->number_bytes == HOTSPOT_UNSIGNED5_BYTES_MAX) {
			scan_state->numbers_left--;
			scan_state->number_bytes = 0;
		}
		return false;
	}
	if (byte == HOTSPOT_LINE_ESCAPE)
		scan_state->numbers_left = 2;
	if (!byte)
		scan->record->size = offset + 1;
	return !byte;
}

// Sends a code record for w->hotspot.method. Returns its serial number, or 0.
BPF_GLOBAL_FUNC __u64 hotspot_method_send(struct walk *w, __u64 key, __u64 flags)
{
	struct code_record *record = w ? code_record_get(w) : NULL;
	if (!record)
		return 0;
	const struct hotspot_method *m = &w->hotspot.method;
	__u64 class_size = w->hotspot.names[0].size;
	__u64 suffix = w->hotspot.names[0].bytes + class_size - HOTSPOT_ADDRESS_SUFFIX_BYTES;
	if (m->hidden && class_size > HOTSPOT_ADDRESS_SUFFIX_BYTES &&
	    hotspot_read(__u32, suffix) == (__u32)HOTSPOT_TAG("+0x00000"))
		class_size -= HOTSPOT_ADDRESS_SUFFIX_BYTES;

	code_begin(w, FRAME_JVM);
	code_put(w, flags | (hotspot_is_biased(w) ? HOTSPOT_BIASED : 0), 1);
	if (!hotspot_put_name(w, w->hotspot.names[0].bytes, class_size) ||
	    !hotspot_put_name(w, w->hotspot.names[1].bytes, w->hotspot.names[1].size) ||
	    !hotspot_put_name(w, w->hotspot.names[2].bytes, w->hotspot.names[2].size))
		return 0;

	// The state is in a map, because the verifier would track every value of a stack variable.
	struct hotspot_line_scan scan = { record, (void *)w->vma.words };
	*scan.state = (struct hotspot_line_scan_state){ .offset = record->size };
	__u32 available_bytes = CODE_BYTES_MAX - record->size;
	__u32 size =
		w->hotspot.tail_size < available_bytes ? w->hotspot.tail_size : available_bytes;
	if (!code_copy(w, m->bytecodes + m->bytecode_size, size))
		return 0;
	bpf_loop(size, hotspot_line_scan_callback, &scan, 0);
	return code_send(w, key);
}

// Sets w->hotspot.method for the Method at `method`, and returns whether that succeeded.
//
// A Method's address can be reused only when a class is parsed, for loading or redefinition, and
// the VM counts those events. A cache entry is therefore valid until that counter changes.
static __always_inline bool hotspot_method_find(struct walk *w, __u64 method)
{
	struct hotspot_method *m = &w->hotspot.method;
	__u64 address_hash = hash_word(w->process_key, method),
	      key = address_hash + w->hotspot.classes_loaded;
	struct hotspot_method *cached = hotspot_method_cache_at(address_hash);
	if (m->key == key || !cached)
		return m->key == key;
	cache_copy(m, cached, sizeof(*m));
	if (m->key == key && code_is_cached(m->serial))
		return true;

	m->key = 0;
	if (!hotspot_method_read(w, method))
		return false;
	__u64 content_hash = hotspot_method_hash(w, method);
	m->serial = code_record_lookup(content_hash) ?: hotspot_method_send(w, content_hash, 0);
	if (!m->serial)
		return false;
	m->key = key;
	if (w->hotspot.classes_loaded && !has_pending_page_copies())
		cache_copy(cached, m, sizeof(*m));
	return true;
}

static long hotspot_invoke_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	__u8 byte = *(const __u8 *)hotspot_index_copy(w->hotspot.object, index);
	w->search_result = (byte >= HOTSPOT_INVOKE_FIRST && byte <= HOTSPOT_INVOKE_LAST) ||
			   byte == HOTSPOT_INVOKE_HANDLE;
	return w->search_result != 0;
}

// Returns whether any byte of the bytecodes of w->hotspot.method could be a call.
static __always_inline bool hotspot_method_may_call(struct walk *w)
{
	__u64 size = w->hotspot.method.bytecode_size;
	return size > HOTSPOT_COPY_BYTES ||
	       !hotspot_copy(w->hotspot.object, w->hotspot.method.bytecodes, size) ||
	       walk_search(w, size, hotspot_invoke_callback);
}

// Returns the serial number of the record for a pc without debug info in the compiled `method`,
// which must be w->hotspot.method, or 0. It has HOTSPOT_INEXACT unless nothing can be inlined.
static __always_inline __u64 hotspot_get_inexact_serial(struct walk *w, __u64 method)
{
	__u64 exact_serial = w->hotspot.method.serial,
	      key = hash_word(w->process_key, exact_serial);
	__u64 serial = code_record_lookup(key);
	if (serial)
		return serial;
	if (hotspot_method_may_call(w))
		return hotspot_method_read(w, method) ? hotspot_method_send(w, key, HOTSPOT_INEXACT)
						      : 0;
	code_record_add_key(key, exact_serial);
	return exact_serial;
}

// ---- Stubs

// Reads the StubCodeDesc at `address`, and returns whether its stub contains the current pc.
static __always_inline bool hotspot_stub_read(struct walk *w, __u64 address)
{
	struct hotspot_stub *stub = &w->hotspot.stub;
	user_read(stub, sizeof(*stub), (void *)address);
	__u64 pc = frame_get_code_address(w);
	return pc >= stub->start && pc < stub->end;
}

static long hotspot_stub_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	__u64 address = w->hotspot.stub.next;
	if (!hotspot_stub_read(w, address))
		return !w->hotspot.stub.next;
	w->hotspot.stub.next = address;
	return 1;
}

// Returns the address of the name of the stub that contains the current pc, or 0.
static __always_inline __u64 hotspot_find_stub_name(struct walk *w)
{
	__u64 *cached = hotspot_stub_cache_at(
		hash_word(w->process_key, w->regs.pc / HOTSPOT_STUB_KEY_BYTES));
	if (!cached)
		return 0;
	if (!hotspot_stub_read(w, READ_ONCE(*cached))) {
		struct walk *context = w;
		w->hotspot.stub.next = hotspot_read_variable(w, __u64, HS_STUB_LIST);
		bpf_loop(HOTSPOT_STUBS_MAX, hotspot_stub_callback, &context, 0);
		*cached = w->hotspot.stub.next;
		if (!hotspot_stub_read(w, w->hotspot.stub.next))
			return 0;
	}
	return w->hotspot.stub.name;
}

// Pushes a frame with the name of the current stub, or else that of w->hotspot.blob. Returns
// STEP_CALLER or a truncation reason.
BPF_GLOBAL_FUNC int hotspot_stub_push(struct walk *w)
{
	if (!w)
		return TRUNCATED_RUNTIME;
	__u64 name = w->hotspot.blob.has_named_stubs ? hotspot_find_stub_name(w) : 0;
	if (!hotspot_read(__u8, name))
		name = w->hotspot.blob.name;
	long size = user_read_string(w->vma.words, sizeof(w->vma.words), (void *)name) - 1;
	if (size <= 0)
		return TRUNCATED_RUNTIME;

	__u64 key = hash_user_memory(w, get_process_key(w), name, size);
	__u64 serial = code_record_lookup(key);
	if (!serial) {
		code_begin(w, FRAME_JVM);
		code_put(w, HOTSPOT_STUB, 1);
		serial = hotspot_put_name(w, name, size) ? code_send(w, key) : 0;
	}
	if (!serial)
		return TRUNCATED_RUNTIME;
	return code_frame_push(w, serial, 0) ? STEP_CALLER : TRUNCATED_DEPTH;
}
