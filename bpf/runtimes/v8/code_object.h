// Finds the V8 Code object that contains an address in JIT code.
//
// A JSFunction's code pointer is unsuitable, because it is replaced while older code is still
// running.
#pragma once

#include "bpf/runtimes/v8/lines.h"

#define V8_CODE_START 40
#define V8_CODE_KIND 15
#define V8_CODE_ALIGNMENT 32
#define V8_CODE_BYTES 64 // prefix of a Code object that is read
#define V8_CODE_CACHE_ENTRIES 4096

// Indexes in DeoptimizationData, relative to that of the optimization ID.
enum {
	V8_DEOPT_FUNCTION = 1,
	V8_DEOPT_INLININGS,
	V8_DEOPT_FIRST_EXIT,
	V8_DEOPT_EAGER_EXITS,
	V8_DEOPT_LAZY_EXITS,
	V8_DEOPT_ENTRIES, // triples: bytecode offset, translation index, pc offset
};

// Cache of instruction start addresses. An entry is validated against the memory that it points to.
DEFINE_CACHE(v8_code_cache, __u64, V8_CODE_CACHE_ENTRIES)

// Loads `object` into v->code. Returns whether it is the Code whose instructions begin at `start`.
static __always_inline bool v8_code_load(struct v8_walk *v, const struct v8_layout *l, __u64 object,
					 __u64 start)
{
	if (!v8_load_object(v, object, V8_CODE_BYTES) || v8_get_member(v, V8_CODE_START) != start)
		return false;
	struct v8_code *code = &v->code;
	__u64 kind = v8_get_member(v, l->code_flags) & V8_CODE_KIND;
	code->object = object;
	code->start = start;
	code->size = kind < l->kind_baseline ? 0 : (__u32)v8_get_member(v, l->code_size);
	code->data = v8_get_member(v, l->code_data);
	code->optimized = kind > l->kind_baseline;
	code->maglev = kind == l->kind_baseline + 1u;
	return true;
}

// Returns the address of the Code pointer in the InstructionStream header that precedes `start`.
static __always_inline __u64 v8_get_code_pointer_address(const struct v8_layout *l, __u64 start)
{
	return start - l->code_header + 8;
}

// Returns whether instructions begin at `start`: their header and `object` point to each other.
BPF_GLOBAL_FUNC int v8_is_code_start(struct v8_walk *v, const struct v8_layout *l, __u64 object,
				     __u64 start)
{
	return v && l && start <= (__u64)v->target && v8_code_load(v, l, object, start);
}

// Searches one window backward for the last header that ends at or before v->target. Each iteration
// moves to the preceding window.
static long v8_header_callback(__u32 index, struct v8_context *c)
{
	struct v8_walk *v = &c->walk->v8;
	v->table.address -= V8_WINDOW_BYTES;
	if (user_read(v->table.window, V8_WINDOW_BYTES, (void *)v->table.address))
		return 1;
	__u64 first = v8_get_code_pointer_address(c->layout, 0) % V8_CODE_ALIGNMENT;
	for (int end = V8_WINDOW_BYTES; end > 0; end -= V8_CODE_ALIGNMENT) {
		__u64 object = *(const __u64 *)&v->table.window[end - V8_CODE_ALIGNMENT + first];
		if (v8_is_pointer(object) &&
		    v8_is_code_start(v, c->layout, object, v->table.address + end))
			return 1;
	}
	return 0;
}

// Returns whether `address` is in a function's code that starts at most `max_distance` bytes before
// it, and loads that code into v->code.
static __always_inline bool v8_code_find(struct walk *w, const struct v8_layout *l, __u64 address,
					 __u64 max_distance)
{
	__u64 *slot =
		w ? v8_code_cache_at(hash_word(w->v8.thread_key, address / V8_WINDOW_BYTES)) : NULL;
	if (!slot)
		return false;
	struct v8_walk *v = &w->v8;
	if (address - v->code.start < v->code.size)
		return true;
	v->target = address;
	__u64 start = READ_ONCE(*slot);
	if (address - start < max_distance &&
	    v8_is_code_start(v, l, v8_read_word(v8_get_code_pointer_address(l, start)), start) &&
	    address - start < v->code.size)
		return true;

	v->table.address = (address | (V8_WINDOW_BYTES - 1)) + 1;
	bpf_loop(max_distance / V8_WINDOW_BYTES + 1, v8_header_callback,
		 &(struct v8_context){ w, .layout = l }, 0);
	*slot = v->code.start;
	return address - v->code.start < v->code.size;
}

static __always_inline __u64 v8_read_deopt_field(const struct v8_walk *v, const struct v8_layout *l,
						 __u64 index)
{
	return v8_read_field(v->code.data, v8_get_element_offset(l->deopt_id + index));
}

// Returns the SharedFunctionInfo of the optimized code in v->code. Later versions of V8 store it in
// a wrapper object.
static __always_inline __u64 v8_get_optimized_function(const struct v8_walk *v,
						       const struct v8_layout *l)
{
	__u64 object = v8_read_deopt_field(v, l, V8_DEOPT_FUNCTION);
	if (object == v->function.shared || v8_read_type(object) == l->type_shared)
		return object;
	return v8_read_field(object, 8);
}
