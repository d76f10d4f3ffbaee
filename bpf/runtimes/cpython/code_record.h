// Builds the code record of a CPython code object. docs/spool-format.md specifies the record.
#pragma once

#include "bpf/abi/runtimes/cpython.h"
#include "bpf/runtimes/common/code_records.h"

#define CPYTHON_STRING_BYTES_MAX 4096
#define CPYTHON_KEY_BYTES 64
#define CPYTHON_PAGE_BYTES 4096	    // a divisor of every page size
#define CPYTHON_BASICSIZE_OFFSET 24 // tp_basicsize, relative to ob_type

// Copies `size` bytes at `address` to scratch space, for cpython_get_member().
static __always_inline bool cpython_load_object(struct walk *w, __u64 address, __u64 size)
{
	barrier_var(size);
	return size <= CPYTHON_OBJECT_BYTES && !user_read(w->vma.words, size, (void *)address);
}

// Returns the loaded object's bytes from `offset` to the end of that 8-byte word.
static __always_inline __u64 cpython_get_member(const struct walk *w, __u64 offset)
{
	barrier_var(offset);
	return w->vma.words[offset / 8 % (CPYTHON_OBJECT_BYTES / 8)] >> offset % 8 * 8;
}

// Like cpython_load_object(), for an object that may be smaller than `size` and end at an unmapped
// page.
static __always_inline void cpython_load_at_most(struct walk *w, __u64 address, __u64 size)
{
	if (!cpython_load_object(w, address, size))
		cpython_load_object(w, address, -address % CPYTHON_PAGE_BYTES);
}

// Mixes `size` bytes of the loaded object into `key`. `offset` must be word-aligned.
static __always_inline __u64 cpython_hash_bytes(const struct walk *w, __u64 key, __u64 offset,
						__u64 size)
{
	for (__u64 i = 0; i < CPYTHON_KEY_BYTES && i + 8 <= size; i += 8) {
		key = (key + cpython_get_member(w, offset + i)) * HASH_MULTIPLIER;
		key ^= key >> 32;
	}
	__u64 tail = cpython_get_member(w, offset + (size & ~7)) & ((1ULL << size % 8 * 8) - 1);
	return (key + tail) * HASH_MULTIPLIER;
}

// Size of the length, hash and state members of PyASCIIObject.
#define CPYTHON_STRING_HEADER_BYTES 24

struct cpython_string {
	__u64 data, size;
	__u64 kind; // bytes per character; 0 if the string is unreadable
};

static __always_inline __u64 cpython_get_string_header(const struct cpython_layout *l,
						       __u64 address)
{
	return address + l->string_state - 16;
}

// Parses the loaded header (length, hash and state) of the string at `address`.
static __always_inline struct cpython_string
cpython_parse_string(const struct walk *w, const struct cpython_layout *l, __u64 address)
{
	__u32 state = cpython_get_member(w, 16) >> l->string_kind_shift % 32;
	__u64 kind = state & 7, compact = state & 8, ascii = state & 16;
	__u64 data = address + (compact && ascii ? l->string_ascii_data : l->string_compact_data);
	return (struct cpython_string){ compact ? data : user_read_word(data),
					cpython_get_member(w, 0) * kind, kind };
}

// Returns a hash of the string's contents. Uses the cached Python hash if there is one; most other
// strings are short enough for a single read.
static __always_inline __u64 cpython_hash_string(struct walk *w, const struct cpython_layout *l,
						 __u64 address)
{
	__u64 start = cpython_get_string_header(l, address);
	__u64 loaded_size = address + l->string_ascii_data + CPYTHON_KEY_BYTES - start;
	cpython_load_at_most(w, start, loaded_size);
	if (cpython_get_member(w, 8) != -1ULL)
		return cpython_get_member(w, 8);
	struct cpython_string s = cpython_parse_string(w, l, address);
	if (s.data - start < loaded_size && s.data - start + s.size <= loaded_size)
		return cpython_hash_bytes(w, s.size, s.data - start, s.size);
	__u64 skipped = s.size > CODE_KEY_BYTES_MAX ? s.size - CODE_KEY_BYTES_MAX : 0;
	return hash_user_memory(w, s.size, s.data + skipped, s.size - skipped);
}

// Mixes the size and the first bytes of the line table `lines` into `key`.
static __always_inline __u64 cpython_hash_line_table(struct walk *w, const struct cpython_layout *l,
						     __u64 key, __u64 lines)
{
	__u64 start = lines + l->object_type + 8, header_size = lines + l->bytes_data - start;
	cpython_load_at_most(w, start, header_size + CPYTHON_KEY_BYTES);
	__u64 size = cpython_get_member(w, 0);
	return hash_word(cpython_hash_bytes(w, key, header_size,
					    size < CPYTHON_KEY_BYTES ? size : CPYTHON_KEY_BYTES),
			 size);
}

// Appends the string at `address` to the code record, or an empty string if it exceeds
// CPYTHON_STRING_BYTES_MAX. Returns false if it is unreadable.
static __always_inline bool cpython_put_string(struct walk *w, const struct cpython_layout *l,
					       __u64 address)
{
	struct code_record *n = code_record_get(w);
	if (!n)
		return false;
	cpython_load_object(w, cpython_get_string_header(l, address), CPYTHON_STRING_HEADER_BYTES);
	struct cpython_string s = cpython_parse_string(w, l, address);
	__u64 size = s.size <= CPYTHON_STRING_BYTES_MAX ? s.size : 0, saved_size = n->size;
	code_put(w, s.kind | size << 8, 3);
	if (s.kind && code_copy(w, s.data, size))
		return true;
	n->size = saved_size;
	code_put(w, 0, 3);
	return false;
}

// Returns the key of the loaded code object, and may overwrite the loaded copy. A freed code
// object's address, and those of its strings, are soon reused. So the key includes the contents,
// unless co_version identifies the object.
static __always_inline __u64 cpython_get_code_key(struct walk *w, const struct cpython_layout *l)
{
	struct cpython_walk *py = &w->cpython;
	__u64 name = cpython_get_member(w, l->code_name),
	      file = cpython_get_member(w, l->code_file);
	__u64 lines = cpython_get_member(w, l->code_lines);
	__u64 version = l->code_version ? (__u32)cpython_get_member(w, l->code_version) : 0;
	__u64 key = hash_word(w->process_key,
			      version << 32 | (__u32)cpython_get_member(w, l->code_first_line));
	key = hash_word(hash_word(hash_word(key, name), file), lines);
	if (version && !py->has_subinterpreters) // co_version is per interpreter
		return key;

	__u64 index = hash_pointer_to_index(file, CPYTHON_SAMPLE_CACHE_ENTRIES);
	__u64 *file_key = &w->cpython.file_keys[index];
	if (file != py->files[index])
		*file_key = cpython_hash_string(w, l, file);
	py->files[index] = file;
	key = hash_word(hash_word(key, *file_key), cpython_hash_string(w, l, name));
	return cpython_hash_line_table(w, l, key, lines);
}

// Builds the code record of the loaded code object. Returns false if any part is unreadable.
static __always_inline bool cpython_fill_code_record(struct walk *w, const struct cpython_layout *l)
{
	__u64 file = cpython_get_member(w, l->code_file),
	      lines = cpython_get_member(w, l->code_lines);
	code_begin(w, FRAME_CPYTHON);
	code_put(w, l->minor | cpython_get_member(w, l->code_first_line) << 8, 5);
	int is_readable = cpython_put_string(w, l, cpython_get_member(w, l->code_name));
	is_readable &= cpython_put_string(w, l, file);

	__u64 available_bytes = code_available_bytes(w);
	__u64 size = user_read_word(lines + l->object_type + 8);
	return code_copy(w, lines + l->bytes_data,
			 size < available_bytes ? size : available_bytes) &
	       is_readable;
}

// Sends a code record for the code object at `code`. Returns its serial number, or 0.
static __always_inline __u64 cpython_send_code_record(struct walk *w,
						      const struct cpython_layout *l, __u64 code,
						      __u64 key)
{
	if (!cpython_load_object(w, code, l->code_size))
		return 0;

	// Identify PyCode_Type by its tp_basicsize: a copy relocation can change its address.
	__u64 type = cpython_get_member(w, l->object_type);
	if (user_read_word(type + l->object_type + CPYTHON_BASICSIZE_OFFSET) != l->code_size)
		return 0;
	if (cpython_fill_code_record(w, l))
		return code_send(w, key);

	// Use another key for the incomplete record: the missing page may be resident later.
	key = hash_word(key, code_available_bytes(w));
	return code_record_lookup(key) ?: code_send(w, key);
}
