// Resolves a code address to its module, function and line with the tables that the VM's stack
// traces use, and caches the results.
#pragma once

#include "bpf/core/cache.h"
#include "bpf/runtimes/beam/code_record.h"

#define BEAM_FRAME_CACHE_ENTRIES 8192
#define BEAM_MODULE_CACHE_ENTRIES 1024
#define BEAM_MODULE_KEY_GRANULARITY 32768 // bytes of code that share a module cache key
#define BEAM_SEARCH_STEPS_MAX 16	  // until the remaining entries fit in beam_walk.buffer

// BeamCodeHeader, in words. `md5_ptr` is two words before `functions`.
#define BEAM_HEADER_WORDS 20
#define BEAM_HEADER_LINE_TABLE 9

// The MD5 follows the module's compile info, which ends with the source path.
#define BEAM_FINGERPRINT_WORDS 8
#define BEAM_MD5_BYTES 16

// ErtsCodeInfo, the header of each function.
#define BEAM_INFO_MFA_OFFSET 16
#define BEAM_INFO_BYTES 40

#define BEAM_LINE_BITS 24 // low bits of a location; the file index is in the high bits

DEFINE_CACHE(beam_frame_cache, struct beam_frame_entry, BEAM_FRAME_CACHE_ENTRIES)

// An entry has no key, because beam_module_is_valid() compares it with the process's memory.
DEFINE_CACHE(beam_module_cache, struct beam_module, BEAM_MODULE_CACHE_ENTRIES)

static __always_inline __u64 beam_get_buffer_word(const struct beam_walk *b, __u64 index)
{
	barrier_var(index);
	return b->buffer[index % BEAM_BUFFER_WORDS];
}

// Binary search in `table`, whose `count` entries have `entry_words` (1 or 2) words and are sorted
// by the first. Returns the index of the last entry that is at most `address`, and sets
// `search_result`. Returns -1 if there is no such entry, and -2 if the table is unreadable.
BPF_GLOBAL_FUNC __s64 beam_search_table(struct walk *w, __u64 table, __u64 count, __u64 entry_words,
					__u64 address)
{
	if (!w)
		return -2;
	struct beam_walk *b = &w->beam;
	__u64 first = 0;
	for (int i = 0; i < BEAM_SEARCH_STEPS_MAX && count * entry_words >= BEAM_BUFFER_WORDS;
	     i++) {
		__u64 half = count / 2;
		first += half *
			 (~(address - user_read_word(table + 8 * entry_words * (first + half))) >>
			  63);
		count -= half;
	}
	__u64 size = 8 * (count * entry_words + 2 - entry_words);
	barrier_var(size);
	if (size > 8 * BEAM_BUFFER_WORDS ||
	    user_read(b->buffer, size, (void *)(table + 8 * entry_words * first)))
		return -2;
	if (!count || address < b->buffer[0])
		return -1;

	__u64 index = 0;
	for (int i = 1; i < BEAM_BUFFER_WORDS; i *= 2) {
		__u64 half = count / 2;
		index += half *
			 (~(address - beam_get_buffer_word(b, entry_words * (index + half))) >> 63);
		count -= half;
	}
	b->search_result[0] = beam_get_buffer_word(b, entry_words * index);
	b->search_result[1] = beam_get_buffer_word(b, entry_words * index + 1);
	return first + index;
}

// ---- Modules

// Hashes the current memory of w->beam.module. The hash also detects a torn cache entry.
static __always_inline __u64 beam_module_compute_fingerprint(struct walk *w, __u64 process)
{
	struct beam_walk *b = &w->beam;
	const struct beam_module *m = &b->module;
	if (user_read(b->buffer, 8 * BEAM_FINGERPRINT_WORDS,
		      (void *)(m->md5 + BEAM_MD5_BYTES - 8 * BEAM_FINGERPRINT_WORDS)))
		return 0;
	__u64 hash = hash_word(process ^ m->start, m->line_table ^ (__u64)m->function_count << 48);
	hash = hash_word(hash, m->md5);
	for (int i = 0; i < BEAM_FINGERPRINT_WORDS; i++)
		hash = hash_word(hash, b->buffer[i]);
	return hash;
}

// Returns whether the cached w->beam.module is still loaded and contains `address`.
static __always_inline bool beam_module_is_valid(struct walk *w, __u64 process, __u64 address)
{
	struct beam_walk *b = &w->beam;
	const struct beam_module *m = &b->module;
	return address - m->start < m->size && m->index < b->range_count &&
	       !user_read(b->search_result, sizeof(b->search_result),
			  (void *)(b->ranges + 16 * (__u64)m->index)) &&
	       b->search_result[0] == m->start && b->search_result[1] == m->start + m->size &&
	       beam_module_compute_fingerprint(w, process) == m->fingerprint;
}

static __always_inline int beam_module_resolve(struct walk *w, __u64 process, __u64 address)
{
	struct beam_walk *b = &w->beam;
	__s64 index = beam_search_table(w, b->ranges, b->range_count, 2, address);
	__u64 start = b->search_result[0], functions = b->layout.functions_offset / 8;
	if (index < 0 || address >= b->search_result[1])
		return index < -1 ? TRUNCATED_RUNTIME : STEP_NATIVE;
	if (user_read(b->buffer, 8 * BEAM_HEADER_WORDS, (void *)start) ||
	    beam_get_buffer_word(b, functions) != start + 8 * (functions + b->buffer[0] + 1))
		return TRUNCATED_RUNTIME;
	b->module = (struct beam_module){ .start = start,
					  .size = b->search_result[1] - start,
					  .line_table = b->buffer[BEAM_HEADER_LINE_TABLE],
					  .md5 = beam_get_buffer_word(b, functions - 2),
					  .function_count = b->buffer[0],
					  .index = index };
	b->module.fingerprint = beam_module_compute_fingerprint(w, process);
	return b->module.fingerprint ? STEP_CALLER : TRUNCATED_RUNTIME;
}

// Sets w->beam.module. Returns STEP_NATIVE if no module contains `address`.
BPF_GLOBAL_FUNC int beam_module_find(struct walk *w, __u64 address)
{
	if (!w)
		return TRUNCATED_RUNTIME;
	struct beam_walk *b = &w->beam;
	for (__u32 i = 0; i < BEAM_RECENT_MODULES && i < b->recent_module_count; i++) {
		if (address - b->recent_modules[i].start < b->recent_modules[i].size) {
			b->module = b->recent_modules[i];
			return STEP_CALLER;
		}
	}

	__u64 process = w->process_key ?: get_process_key(w);
	struct beam_module *cached =
		beam_module_cache_at(hash_word(process, address / BEAM_MODULE_KEY_GRANULARITY));
	if (!cached)
		return TRUNCATED_RUNTIME;
	b->module = *cached;
	if (!beam_module_is_valid(w, process, address)) {
		int r = beam_module_resolve(w, process, address);
		if (r != STEP_CALLER) {
			b->module.size = 0;
			return r;
		}
		*cached = b->module;
	}
	__u64 index = b->recent_module_count++ % BEAM_RECENT_MODULES;
	barrier_var(index);
	b->recent_modules[index] = b->module;
	return STEP_CALLER;
}

// ---- Frames

struct beam_line_table {
	__u64 files;
	__u32 location_bytes, padding;
	__u64 locations;
	__u64 addresses; // func_tab[0]; one pointer for each further function follows
};

// Returns the location (file index and line) of `address` in the low 32 bits, and the first
// location of `function` in the high 32 bits. Sets the location in w->beam.entry.
static __always_inline __u64 beam_find_location(struct walk *w, __u64 function, __u64 address)
{
	struct beam_line_table lines;
	__u64 function_range[2];
	struct beam_walk *b = &w->beam;
	__u64 table = b->module.line_table;
	if (!table || user_read(&lines, sizeof(lines), (void *)table) ||
	    user_read(function_range, sizeof(function_range),
		      (void *)(table + sizeof(lines) - 8 + 8 * function)))
		return 0;
	__s64 index = beam_search_table(w, function_range[0],
					(function_range[1] - function_range[0]) / 8, 1, address);
	if (index < 0)
		return 0;

	__u64 first =
		lines.locations + (function_range[0] - lines.addresses) / 8 * lines.location_bytes;
	__u64 location_address = first + index * lines.location_bytes;
	__u64 mask = lines.location_bytes == 2 ? 0xffff : 0xffffffff;
	b->entry.location_off = location_address - b->module.start;
	b->entry.location = user_read_word(location_address);
	b->list_cell = lines.files;
	return (b->entry.location & mask) | (user_read_word(first) & mask) << 32;
}

// Hashes the characters of adjacent cons cells, up to the end of the buffer or of the page.
static long beam_file_hash_callback(__u32 index, struct walk **context)
{
	struct beam_walk *b = &(*context)->beam;
	__u64 cell = b->list_cell & ~BEAM_POINTER_TAG_MASK,
	      size = PAGE_BYTES_MIN + 8 - (cell + 8) % PAGE_BYTES_MIN;
	barrier_var(size);
	if (size > 8 * BEAM_BUFFER_WORDS)
		size = 8 * BEAM_BUFFER_WORDS;
	if (b->list_cell % 4 != 1 || user_read(b->buffer, size, (void *)cell))
		return 1;
	__u64 hash = b->file_hash, next = b->list_cell, end = cell + size - 8, expected = next;
	for (int i = 0; i < BEAM_BUFFER_WORDS && next == expected && next < end; i += 2) {
		hash = (hash + b->buffer[i]) * HASH_MULTIPLIER;
		next = b->buffer[i + 1];
		expected += 16;
	}
	b->file_hash = hash;
	b->list_cell = next;
	return 0;
}

// Returns a hash of the file name whose term is at the address `slot`.
BPF_GLOBAL_FUNC __u64 beam_hash_file_name(struct walk *w, __u64 slot)
{
	if (!w)
		return 0;
	struct beam_walk *b = &w->beam;
	if (b->file_slot != slot) {
		b->file_slot = slot;
		b->file_hash = 0;
		b->list_cell = user_read_word(slot);
		struct walk *context = w;
		bpf_loop(BEAM_FILE_ITERATIONS_MAX, beam_file_hash_callback, &context, 0);
	}
	return b->file_hash;
}

// A module's MD5 covers neither its line table nor its file names, so the cached ones are compared
// with memory.
static __always_inline bool beam_entry_is_valid(struct walk *w, __u64 key)
{
	const struct beam_walk *b = &w->beam;
	const struct beam_frame_entry *entry = &b->entry;
	return entry->key == key && code_is_cached(entry->serial) &&
	       (!entry->location_off ||
		(__u32)user_read_word(b->module.start + entry->location_off) == entry->location) &&
	       (!entry->file_off ||
		beam_hash_file_name(w, b->module.start + entry->file_off) == entry->file_hash);
}

// Sets the source position in w->beam, and returns a number that identifies it in the module. It is
// a separate function so that its stack is released before the record is sent.
BPF_GLOBAL_FUNC __u64 beam_resolve_location(struct walk *w, __s64 function, __u64 address)
{
	if (!w)
		return 0;
	struct beam_walk *b = &w->beam;
	b->entry = (struct beam_frame_entry){};
	__u64 locations = beam_find_location(w, function, address);
	__u32 location = locations, first_location = locations >> 32,
	      mask = (1 << BEAM_LINE_BITS) - 1;
	__u32 first_line =
		location && (location ^ first_location) <= mask ? first_location & mask : 0;
	__u64 file = location ? (location >> BEAM_LINE_BITS) + 1 : 0;
	__u64 file_slot = b->list_cell + 8 * (file - 1);
	b->file_name_slot = file ? file_slot : 0;
	b->file_name = file ? user_read_word(file_slot) : BEAM_NIL;
	b->first_line = first_line;
	b->entry.line = location & mask;
	return function << 40 | file << 24 | first_line;
}

// Sets w->beam.entry and caches it. Returns STEP_NATIVE if `address` is not in a function's code.
BPF_GLOBAL_FUNC int beam_resolve_frame(struct walk *w, __u64 address)
{
	if (!w)
		return TRUNCATED_RUNTIME;
	struct beam_walk *b = &w->beam;
	__s64 function = beam_search_table(w, b->module.start + b->layout.functions_offset,
					   b->module.function_count, 1, address);
	__u64 info = b->search_result[0];
	if (function < -1)
		return TRUNCATED_RUNTIME;
	if (function < 0 || address >= b->search_result[1] ||
	    address - info - 8 < BEAM_INFO_BYTES - 8) // tracing leaves such pointers on the stack
		return STEP_NATIVE;

	__u64 position = beam_resolve_location(w, function, address);
	if (b->file_name_slot) {
		b->entry.file_off = b->file_name_slot - b->module.start;
		b->entry.file_hash = beam_hash_file_name(w, b->file_name_slot);
	}
	__u64 key = hash_word(b->module.fingerprint ^ b->entry.file_hash, position);
	b->entry.serial = code_record_lookup(key);
	if (!b->entry.serial)
		b->entry.serial = beam_send_code_record(w, key, info + BEAM_INFO_MFA_OFFSET,
							b->file_name, b->first_line);
	b->entry.key = hash_word(b->module.fingerprint, address);
	struct beam_frame_entry *cached = beam_frame_cache_at(b->entry.key);
	if (!cached || !b->entry.serial || has_pending_page_copies())
		return TRUNCATED_RUNTIME;
	cache_copy(cached, &b->entry, sizeof(*cached));
	return STEP_CALLER;
}

// Sets w->beam.module, and w->beam.entry from the cache. On a miss, entry.serial is 0.
static __always_inline int beam_lookup_cached_frame(struct walk *w, __u64 address)
{
	struct beam_walk *b = &w->beam;
	int r = address - b->module.start < b->module.size ? 0 : beam_module_find(w, address);
	__u64 key = hash_word(b->module.fingerprint, address);
	const struct beam_frame_entry *cached = beam_frame_cache_at(key);
	if (r != STEP_CALLER || !cached)
		return r ?: TRUNCATED_RUNTIME;
	cache_copy(&b->entry, cached, sizeof(*cached));
	if (!beam_entry_is_valid(w, key))
		b->entry.serial = 0;
	return STEP_CALLER;
}

// Pushes w->beam.entry after a cache lookup, and resolves it first on a miss. Returns STEP_NATIVE
// if `address` is not in a function.
static __always_inline int beam_push_entry(struct walk *w, __u64 address)
{
	const struct beam_frame_entry *entry = &w->beam.entry;
	int r = entry->serial ? STEP_CALLER : beam_resolve_frame(w, address);
	return r ?: code_frame_push(w, entry->serial, entry->line) ? STEP_CALLER : TRUNCATED_DEPTH;
}

static __always_inline int beam_push_frame(struct walk *w, __u64 address)
{
	return beam_lookup_cached_frame(w, address) ?: beam_push_entry(w, address);
}
