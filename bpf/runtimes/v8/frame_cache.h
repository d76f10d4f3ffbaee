// Records the functions and lines of one physical V8 frame, and caches them.
#pragma once

#include "bpf/runtimes/v8/code_record.h"
#include "bpf/runtimes/v8/positions.h"

#define V8_FRAME_CACHE_ENTRIES 8192
#define V8_INLINED_MAX 64 // TurboFan inlines to a depth of 50
#define V8_RETRY_NS 1000000000

// Baseline code starts with a call of the builtin that builds its frame.
#define V8_BASELINE_PROLOGUE_BYTES 32

DEFINE_CACHE(v8_frame_cache, struct v8_cache_entry, V8_FRAME_CACHE_ENTRIES)

static __always_inline bool v8_is_compiled(const struct v8_walk *v)
{
	return v->tier >= V8_TIER_BASELINE;
}

static __always_inline struct v8_cache_entry *v8_get_cache_slot_by_address(const struct v8_walk *v,
									   __u64 address)
{
	return v8_frame_cache_at(hash_word(v->thread_key, address));
}

static __always_inline struct v8_cache_entry *v8_get_cache_slot(const struct v8_walk *v, __u64 key)
{
	return v8_is_compiled(v) ? v8_get_cache_slot_by_address(v, v->code.start + v->offset)
				 : v8_frame_cache_at(key);
}

// A function's bytecode and baseline code are identical each time they are generated, so the
// function identifies them. Optimized code varies, and is identified by its optimization ID, which
// is never reused.
static __always_inline __u64 v8_get_cache_key(const struct v8_walk *v, const struct v8_layout *l)
{
	__u64 key = v->tier == V8_TIER_OPTIMIZED
			    ? hash_word(v->thread_key, v8_read_deopt_field(v, l, 0))
			    : v->function.key;
	key = hash_word(key, (__u64)v->tier << 32 | (__u32)v->offset);
	return v8_is_compiled(v) ? hash_word(key ^ v->code.object, v->code.start + v->code.size)
				 : key;
}

// Copies `slot` to v->cache_entry. Returns false if the entry or its code records have expired.
static __always_inline bool v8_load_cache_entry(struct walk *w, const struct v8_cache_entry *slot)
{
	struct v8_cache_entry *entry = &w->v8.cache_entry;
	cache_copy(entry, slot, sizeof(*entry));
	return w->record.time_boot_ns <= entry->expires_ns && code_is_cached(entry->oldest_serial);
}

static __always_inline int v8_push_cached_frames(struct walk *w)
{
	const struct v8_cache_entry *entry = &w->v8.cache_entry;
	for (int i = 0; i < V8_CACHE_ENTRY_FRAMES && entry->frames[i]; i++)
		if (!frame_push(w, entry->frames[i], entry->frames[i] >> 32))
			return TRUNCATED_DEPTH;
	return STEP_CALLER;
}

// Records the frames cached under `key`, or returns STEP_NATIVE on a cache miss.
BPF_GLOBAL_FUNC int v8_record_cached_frames(struct walk *w, __u64 key)
{
	const struct v8_cache_entry *slot = w ? v8_get_cache_slot(&w->v8, key) : NULL;
	if (!slot || !v8_load_cache_entry(w, slot) || w->v8.cache_entry.key != key)
		return STEP_NATIVE;
	return v8_push_cached_frames(w);
}

BPF_GLOBAL_FUNC int v8_append_frame(struct walk *w, __u64 serial, __u32 position)
{
	if (!w || !serial)
		return TRUNCATED_RUNTIME;
	struct v8_walk *v = &w->v8;
	__u64 index = v->frame_count++;
	barrier_var(index);
	if (index < V8_CACHE_ENTRY_FRAMES)
		v->cache_entry.frames[index] =
			make_file_id(serial, FILE_CODE) | ((__u64)position << 32);
	else
		v->is_uncacheable = true;
	if (serial < v->cache_entry.oldest_serial)
		v->cache_entry.oldest_serial = serial;
	return code_frame_push(w, serial, position) ? STEP_CALLER : TRUNCATED_DEPTH;
}

static __always_inline int v8_store_cache_entry(struct walk *w, __u64 key)
{
	struct v8_cache_entry *slot = v8_get_cache_slot(&w->v8, key);
	if (!slot || has_pending_page_copies())
		return 0;
	struct v8_walk *v = &w->v8;
	struct v8_cache_entry *entry = &v->cache_entry;
	entry->key = key;
	entry->expires_ns = v->read_failed ? w->record.time_boot_ns + V8_RETRY_NS : ~0ULL;
	// A lookup by address assumes that the code has its frame.
	if (v8_is_compiled(v) && (v->code.optimized || v->offset >= V8_BASELINE_PROLOGUE_BYTES)) {
		entry->address = v->code.start + v->offset;
		entry->code = v->code.object;
		entry->function = v->slots.function;
		entry->shared = v->function.shared;
		entry->offset = v->offset;
		entry->optimized = v->code.optimized;
	}
	cache_copy(slot, entry, sizeof(*entry));
	return 0;
}

// Records the functions that are inlined at the current frame's offset, and then the frame's
// function.
static __always_inline int v8_record_frames(struct walk *w, const struct v8_layout *l)
{
	struct v8_walk *v = &w->v8;
	__u64 key = v8_get_cache_key(v, l);
	int r = v8_record_cached_frames(w, key);
	if (r != STEP_NATIVE)
		return r;

	v->cache_entry = (struct v8_cache_entry){ .oldest_serial = ~0ULL };
	v->frame_count = v->is_uncacheable = v->read_failed = 0;
	__u64 position = v8_get_frame_position(w, l);
	for (int i = 0; i < V8_INLINED_MAX && v8_get_inlining_id(position); i++) {
		__u64 call = v8_inlining_load(w, l, v8_get_inlining_id(position));
		if (!call)
			return TRUNCATED_RUNTIME;
		__u32 line = v8_get_line(w, &v->inlined, v8_get_script_offset(position));
		r = v8_append_frame(w, v8_get_function_serial(w, l, &v->inlined),
				    line | V8_INLINED);
		if (r != STEP_CALLER)
			return r;
		position = call;
	}
	if (v8_get_inlining_id(position))
		return TRUNCATED_RUNTIME;

	__u32 line = position ? v8_get_line(w, &v->function, v8_get_script_offset(position)) : 0;
	if (!position && v->tier == V8_TIER_OPTIMIZED &&
	    v8_read_smi(v8_read_deopt_field(v, l, V8_DEOPT_INLININGS), V8_ARRAY_LENGTH) > 0)
		line = V8_INEXACT;
	r = v8_append_frame(w, v8_get_function_serial(w, l, &v->function), line);
	if (r == STEP_CALLER && !v->is_uncacheable)
		v8_store_cache_entry(w, key);
	return r;
}
