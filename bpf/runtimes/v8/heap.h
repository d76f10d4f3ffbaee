// Reads V8 heap objects, in builds without pointer compression. A tagged pointer is the object's
// address plus 1.
#pragma once

#include "bpf/runtimes/common/code_records.h"

#define V8_MAP_TYPE 12
#define V8_ARRAY_LENGTH 8
#define V8_ARRAY_DATA 16
#define V8_SHARED_DATA 8
#define V8_DEBUG_INFO_SCRIPT 24
#define V8_SCRIPT_SOURCE 8
#define V8_SCRIPT_NAME 16
#define V8_SCRIPT_FIRST_LINE 24
#define V8_SCRIPT_ID 64

#define V8_STRING_LENGTH 12
#define V8_STRING_FIRST 16  // characters, underlying string, or external resource
#define V8_STRING_SECOND 24 // second half, slice offset, or external data pointer

// Bits of a string's instance type.
enum {
	V8_STRING_SEQUENTIAL = 0,
	V8_STRING_CONS = 1,
	V8_STRING_EXTERNAL = 2,
	V8_STRING_SLICED = 3,
	V8_STRING_THIN = 5,
	V8_STRING_REPRESENTATION = 7,
	V8_STRING_ONE_BYTE = 8,
	V8_STRING_UNCACHED = 16, // external data reachable only through a virtual call
	V8_NOT_STRING = 128,
	V8_NO_TYPE = 0xffff,
};

static __always_inline bool v8_is_pointer(__u64 word)
{
	return (word & 0xff00000000000007) == 1;
}

// Like user_read_word(), but as a global function: it is verified once, and keeps the stack frames
// of its many callers small.
BPF_GLOBAL_FUNC __u64 v8_read_word(__u64 address)
{
	__u64 word;
	user_read_in_leaf(&word, sizeof(word), (void *)address);
	return word;
}

static __always_inline __u64 v8_read_field(__u64 object, __u64 offset)
{
	return v8_read_word(object - 1 + offset);
}

static __always_inline __s64 v8_read_smi(__u64 object, __u64 offset)
{
	return (__s64)v8_read_field(object, offset) >> 32;
}

// Returns the offset of element `index` in a FixedArray.
static __always_inline __u64 v8_get_element_offset(__u64 index)
{
	return V8_ARRAY_DATA + 8 * index;
}

// While the garbage collector moves an object, the old copy's map word is a forwarding address.
static __always_inline __u64 v8_follow_forwarding(__u64 object)
{
	__u64 first = v8_read_field(object, 0);
	return first && !(first & 1) ? first + 1 : object;
}

// Returns the instance type for the map word `map`, or V8_NO_TYPE.
static __always_inline __u64 v8_read_map_type(__u64 map)
{
	if (map && !(map & 1))
		map = v8_read_word(map);
	__u64 word = v8_is_pointer(map) ? v8_read_field(map, V8_MAP_TYPE) : 0;
	return word ? (__u16)word : V8_NO_TYPE;
}

static __always_inline __u64 v8_read_type(__u64 object)
{
	return v8_is_pointer(object) ? v8_read_map_type(v8_read_field(object, 0)) : V8_NO_TYPE;
}

// Copies the first `size` bytes of `object`, for v8_get_member(). The cost of a read is almost
// independent of its size.
static __always_inline bool v8_load_object(struct v8_walk *v, __u64 object, __u64 size)
{
	barrier_var(size);
	return v8_is_pointer(object) && size <= sizeof(v->object) &&
	       !user_read(v->object, size, (void *)(object - 1));
}

// Returns the loaded object's bytes from `offset` to the end of that 8-byte word.
static __always_inline __u64 v8_get_member(const struct v8_walk *v, __u64 offset)
{
	barrier_var(offset);
	return v->object[offset / 8 % V8_OBJECT_WORDS] >> offset % 8 * 8;
}

// Like v8_load_object(), but returns the instance type, or V8_NO_TYPE.
static __always_inline __u64 v8_load_typed_object(struct v8_walk *v, __u64 object, __u64 size)
{
	if (!v8_load_object(v, object, size))
		return V8_NO_TYPE;
	__u64 *cached =
		&v->recent.types[hash_pointer_to_index(v->object[0], V8_SAMPLE_CACHE_ENTRIES)];
	if (!*cached || *cached >> 16 != v->object[0])
		*cached = v->object[0] << 16 | v8_read_map_type(v->object[0]);
	return (__u16)*cached;
}

// ---- Functions

// Each worker thread has its own isolate, and all isolates number their scripts from the same ID.
static __always_inline __u64 v8_get_thread_key(struct walk *w)
{
	struct task_struct *task = get_sampled_task();
	return hash_word(get_process_key(w), BPF_CORE_READ(task, start_boottime));
}

// Sets f->script and f->script_key. Returns false if `script` is not a Script or its DebugInfo.
static __always_inline bool v8_script_load(struct v8_walk *v, const struct v8_layout *l,
					   __u64 script, struct v8_function *f)
{
	__u64 type = v8_load_typed_object(v, script, V8_DEBUG_INFO_SCRIPT + 8);
	if (type == l->type_debug_info) {
		script = v8_get_member(v, V8_DEBUG_INFO_SCRIPT);
		type = v8_read_type(script);
	}
	if (type != l->type_script)
		return false;
	__u64 index = hash_pointer_to_index(script, V8_SAMPLE_CACHE_ENTRIES);
	f->script = v->recent.scripts[index] = script;
	f->script_key = v->script_keys[index] =
		hash_word(v->thread_key ^ script, v8_read_field(script, V8_SCRIPT_ID));
	return true;
}

// Loads `object` into `f`. Returns false unless it is a SharedFunctionInfo that has a script.
//
// The key consists of the script ID, which is never reused, and the function literal ID. It thus
// stays unique when the garbage collector reuses the function's address.
BPF_GLOBAL_FUNC int v8_function_load(struct walk *w, const struct v8_layout *l, __u64 object,
				     struct v8_function *f)
{
	if (!w || !l || !f)
		return false;
	if (f->shared && f->shared == object)
		return true;
	struct v8_walk *v = &w->v8;
	f->shared = 0;
	if (v8_load_typed_object(v, object, l->shared_flags + 8) != l->type_shared)
		return false;
	f->data = v8_get_member(v, V8_SHARED_DATA);
	f->key = v8_get_member(v, l->shared_flags + 4);

	f->script = v8_get_member(v, l->shared_script);
	__u64 index = hash_pointer_to_index(f->script, V8_SAMPLE_CACHE_ENTRIES);
	f->script_key = v->script_keys[index];
	if ((!f->script || f->script != v->recent.scripts[index]) &&
	    !v8_script_load(v, l, f->script, f))
		return false;
	f->shared = object;
	f->key = hash_word(f->script_key, f->key);
	return true;
}

// ---- Strings

// Sets v->characters, v->length and v->character_shift. Returns false unless `string` is flat.
BPF_GLOBAL_FUNC int v8_string_open(struct v8_walk *v, __u64 string)
{
	if (!v)
		return false;
	__u64 skipped = 0;
	v->length = (__u32)v8_read_field(string, V8_STRING_LENGTH);
	for (int depth = 0; depth < 4; depth++) {
		__u64 type = v8_read_type(string);
		__u64 representation = type & V8_STRING_REPRESENTATION;
		if (type >= V8_NOT_STRING)
			return false;
		v->character_shift = !(type & V8_STRING_ONE_BYTE);
		if (representation == V8_STRING_SEQUENTIAL ||
		    representation == V8_STRING_EXTERNAL) {
			v->characters = representation ? v8_read_field(string, V8_STRING_SECOND)
						       : string - 1 + V8_STRING_FIRST;
			v->characters += skipped << v->character_shift;
			return !(type & V8_STRING_UNCACHED);
		}

		__u64 second = v8_read_field(string, V8_STRING_SECOND);
		if (representation == V8_STRING_CONS &&
		    (__u32)v8_read_field(second, V8_STRING_LENGTH))
			return false;
		skipped += representation == V8_STRING_SLICED ? second >> 32 : 0;
		string = v8_read_field(string, V8_STRING_FIRST);
	}
	return false;
}

// ---- Byte array streams

#define V8_TABLE_ENTRIES_MAX 16384

static __always_inline void v8_stream_open(struct v8_stream *s, __u64 array, __u64 data)
{
	s->address = array - 1 + data;
	s->end = s->address +
		 (v8_is_pointer(array) ? (__u32)v8_read_smi(array, V8_ARRAY_LENGTH) : 0);
	s->window_start = 0;
}

// Buffers the next `lookahead` bytes; those past the end of the array are undefined. If the read
// fails, returns false and moves s->address past the end.
static __always_inline bool v8_stream_fill_in_leaf(struct v8_stream *s, __u64 lookahead)
{
	if (s->address - s->window_start <= V8_WINDOW_BYTES - lookahead)
		return true;
	__u64 size = s->end - s->address;
	barrier_var(size);
	if (size > V8_WINDOW_BYTES)
		size = V8_WINDOW_BYTES;
	s->window_start = s->address;
	if (!user_read_in_leaf(s->window, size, (void *)s->address))
		return true;
	s->address = s->end + 1;
	return false;
}

BPF_GLOBAL_FUNC int v8_stream_fill(struct v8_stream *s, __u64 lookahead)
{
	return s && v8_stream_fill_in_leaf(s, lookahead);
}

static __always_inline const __u8 *v8_stream_get_bytes(const struct v8_stream *s)
{
	__u64 index = s->address - s->window_start;
	barrier_var(index);
	return s->window + index % V8_WINDOW_BYTES;
}

static __always_inline const __u8 *v8_stream_peek(struct v8_stream *s)
{
	return v8_stream_fill(s, V8_VARINT_BYTES) ? v8_stream_get_bytes(s) : NULL;
}

// Decodes a buffered varint without branches: seven bits per byte, least significant first.
static __always_inline __u64 v8_stream_decode_varint(struct v8_stream *s)
{
	const __u64 ones = 0x0101010101010101;
	__u64 word = *(const __u64 *)v8_stream_get_bytes(s), last = ~word & 128 * ones;
	__u64 varint_mask = last ^ (last - 1);
	s->address += (varint_mask & ones) * ones >> 56;
	word &= varint_mask & 127 * ones;
	word = (word & 0x007f007f007f007f) | (word & 0x7f007f007f007f00) >> 1;
	word = (word & 0x00003fff00003fff) | (word & 0x3fff00003fff0000) >> 2;
	return (__u32)word | word >> 32 << 28;
}

BPF_GLOBAL_FUNC __u64 v8_stream_read_varint(struct v8_stream *s)
{
	return s && v8_stream_fill_in_leaf(s, V8_VARINT_BYTES) ? v8_stream_decode_varint(s) : 0;
}
