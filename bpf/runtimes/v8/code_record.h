// Builds the code record of a V8 function. docs/spool-format.md specifies the record.
#pragma once

#include "bpf/runtimes/v8/lines.h"

#define V8_STRING_BYTES_MAX 4096
#define V8_STRING_ITERATIONS_MAX 128

// A ScopeInfo's flags determine which fields follow its locals (src/objects/scope-info.tq).
#define V8_SCOPE_LOCAL_COUNT 24
#define V8_SCOPE_LOCALS_HASHED 75 // from this count, names are in a hash table
#define V8_SCOPE_TYPE 15
#define V8_SCOPE_HAS_CLASS (1 << 10)
#define V8_SCOPE_HAS_NAME (3 << 12)
#define V8_SCOPE_HAS_INFERRED_NAME (1 << 14)

// Returns the offset of the function name in `scope`. The inferred name follows it, and in older
// versions so does the start position.
static __always_inline __u64 v8_get_scope_name_offset(const struct v8_layout *l, __u64 scope,
						      __u32 flags)
{
	__u64 locals = v8_read_smi(scope, V8_SCOPE_LOCAL_COUNT);
	__u64 words = (locals < V8_SCOPE_LOCALS_HASHED ? locals : 1) + locals;
	words += ((flags & V8_SCOPE_TYPE) == l->scope_module) + !!(flags & V8_SCOPE_HAS_CLASS);
	return l->scope_locals + 8 * words;
}

// Returns the name of the SharedFunctionInfo `object`, which may be a non-string. Sets v->position
// to the function's start position in the source.
static __always_inline __u64 v8_get_function_name(struct v8_walk *v, const struct v8_layout *l,
						  __u64 object)
{
	if (!v || !l)
		return 0;
	__u64 scope = v8_read_field(object, l->shared_name), name = 0;
	v->position = ~0ULL;
	if (v8_read_type(scope) != l->type_scope)
		return scope;

	__u32 flags = v8_read_field(scope, l->scope_flags);
	__u64 offset = v8_get_scope_name_offset(l, scope, flags);
	if (flags & V8_SCOPE_HAS_NAME) {
		name = v8_read_field(scope, offset);
		offset += 16;
	}
	if (flags & V8_SCOPE_HAS_INFERRED_NAME) {
		if (!v8_is_pointer(name) || !(__u32)v8_read_field(name, V8_STRING_LENGTH))
			name = v8_read_field(scope, offset);
		offset += 8;
	}
	v->position = v8_read_smi(scope, l->scope_start ?: offset);
	return name;
}

static __always_inline __u64 *v8_get_string_slot(struct v8_walk *v, __u64 index)
{
	barrier_var(index);
	return &v->strings[index % V8_STRING_DEPTH];
}

// Returns whether the string opened by v8_string_open() starts with "data:".
static __always_inline bool v8_is_data_url(const struct v8_walk *v)
{
	__u64 prefix = v->length >= 5 ? v8_read_word(v->characters) : 0;
	if (v->character_shift)
		return prefix == 0x0061007400610064 &&
		       (__u16)v8_read_word(v->characters + 8) == ':';
	return (prefix & 0xffffffffff) == 0x3a61746164;
}

// Pops a string, and appends it to the code record if it is flat, or pushes both halves of a
// ConsString. Stops with v->found set when the stack is empty.
static long v8_string_callback(__u32 index, struct v8_context *c)
{
	struct walk *w = c->walk;
	struct v8_walk *v = &w->v8;
	v->found = !v->string_count;
	if (v->found)
		return 1;
	__u64 string = *v8_get_string_slot(v, --v->string_count), type = v8_read_type(string);
	if (type < V8_NOT_STRING && (type & V8_STRING_REPRESENTATION) == V8_STRING_CONS) {
		*v8_get_string_slot(v, v->string_count++) = v8_read_field(string, V8_STRING_SECOND);
		*v8_get_string_slot(v, v->string_count++) = v8_read_field(string, V8_STRING_FIRST);
		return v->string_count > V8_STRING_DEPTH;
	}
	if (!v8_string_open(v, string))
		return 1;

	if (v8_is_data_url(v)) { // the remainder is the script's source
		v->length = 5;
		v->string_count = 0;
	}
	__u64 size = v->length << v->character_shift;
	if (!size)
		return 0;
	__u64 written = size <= V8_STRING_BYTES_MAX &&
			code_put(w, v->length << 1 | v->character_shift, 2) &&
			code_copy(w, v->characters, size);
	barrier_var(written); // the verifier must see a result of 0 or 1
	return ~written & 1;
}

// Appends `string` to the code record, or an empty string for a non-string. Returns whether it was
// appended completely.
static __always_inline bool v8_put_string(struct walk *w, __u64 string)
{
	struct v8_walk *v = &w->v8;
	__u64 type = v8_read_type(string);
	v->strings[0] = string;
	v->string_count = type < V8_NOT_STRING;
	v->found = false;
	bpf_loop(V8_STRING_ITERATIONS_MAX, v8_string_callback, &(struct v8_context){ w }, 0);
	return v->found && (type != V8_NO_TYPE || !string) && code_put(w, 0, 2);
}

// Returns the serial number of the code record of `f`, which is sent if necessary, or 0.
BPF_GLOBAL_FUNC __u64 v8_get_function_serial(struct walk *w, const struct v8_layout *l,
					     const struct v8_function *f)
{
	if (!w || !l || !f)
		return 0;
	__u64 key = f->key, serial = code_record_lookup(key);
	if (serial)
		return serial;

	struct v8_walk *v = &w->v8;
	__u64 name = v8_get_function_name(v, l, f->shared);
	__u64 line = v8_get_line(w, f, v->position);
	code_begin(w, FRAME_V8JS);
	code_put(w, line, 4);
	// If the record ends in the name, the frame is unsymbolized; if in the file, it has no
	// file.
	if (!v8_put_string(w, name) || !v8_put_string(w, v8_read_field(f->script, V8_SCRIPT_NAME)))
		v->read_failed = true;
	else
		code_put(w, v->position + 1, 4);
	if (!v->is_uncacheable && !v->read_failed)
		return code_send(w, key);
	key = hash_word(key, line << 32 | code_available_bytes(w));
	return code_record_lookup(key) ?: code_send(w, key);
}
