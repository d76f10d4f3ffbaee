// Looks up the unwind rule for a file offset in the current mapping.
#pragma once

#include "bpf/core/cache.h"
#include "bpf/unwind/context.h"

// Caches the union short_rule of caller frames, by make_rule_key().
//
// The profiled program evicts the unwind tables from the CPU caches between two samples, so a table
// search takes several dependent cache misses. This cache is small enough to be preloaded entirely
// in the time of a few misses. A file's rules never change, so entries never become stale.
#define RULE_CACHE_SETS 512
#define RULE_CACHE_WAYS 2

DEFINE_PER_CPU_CACHE(rule_cache, struct cache_word_entry, RULE_CACHE_SETS, RULE_CACHE_WAYS)

// Returns the aligned pair of table words that contains `word_offset`. It is not inlined, because a
// call costs less than a cache-cold copy of the code.
BPF_GLOBAL_FUNC __u64 table_read_pair(__u32 word_offset)
{
	const __u64 *pair = (const void *)table_get_words(word_offset, 2);
	return pair ? *pair : 0;
}

static __always_inline __u32 table_read_word(__u32 word_offset)
{
	return table_read_pair(word_offset) >> word_offset % 2 * 32;
}

// `row_index` is in 16-bit units from the start of the table.
static __always_inline __u16 table_read_row(__u32 table, __u32 row_index)
{
	return table_read_pair(table + row_index / 2) >> row_index % 4 * 16;
}

static __always_inline __u32 mapping_get_index_offset(const struct mapping *m)
{
	return m->table_offset + m->descriptor.index_offset * INDEX_UNIT_WORDS;
}

// Returns the index of the rule for `file_off` in the current mapping, or -1.
static __always_inline int rule_search(struct walk *w, __u32 file_off)
{
	const struct rule_cache_sets *cache = rule_cache_get(w->context);
	if (!cache)
		return -1;
	__u32 table = w->mapping.table_offset;
	__u32 bucket = (file_off >> BUCKET_SHIFT) - w->mapping.descriptor.first_bucket;
	if (bucket >= w->mapping.descriptor.bucket_count)
		return -1;

	// Find the last row at or before `file_off`. The row that precedes the bucket's first row
	// always qualifies.
	__u32 index = mapping_get_index_offset(&w->mapping) + bucket;
	__u32 low = table_read_word(index) - 1, high = table_read_word(index + 1);
	if (!w->record.user_frames) // overlaps with the leaf's search; the callers need it
		cache_preload(cache, sizeof(*cache));
#pragma nounroll
	for (int i = 0; i <= BUCKET_SHIFT + 2 && high - low > 1; i++) {
		__u32 middle = (low + high) / 2;
		if ((__u8)table_read_row(table, middle) <= (__u8)file_off)
			low = middle;
		else
			high = middle;
	}

	__u32 rule_index = 0, digit = ROW_BASE;
#pragma nounroll
	for (__u32 i = 0, weight = 1; i < ROW_DIGITS_MAX && digit >= ROW_BASE;
	     i++, weight *= ROW_BASE) {
		digit = table_read_row(table, low - i) >> 8;
		rule_index += digit % ROW_BASE * weight;
	}
	return rule_index;
}

// The key has the same representation as the frame's struct user_frame.
static __always_inline __u64 make_rule_key(const struct walk *w, __u32 file_off)
{
	return (__u64)file_off << 32 | w->mapping.file;
}

BPF_GLOBAL_FUNC __u64 short_rule_resolve(struct walk *w, struct rule_cache_set *set, __u64 key)
{
	if (!w || !set)
		return 0;
	int rule_index = rule_search(w, key >> 32);
	__u64 bits = rule_index < 0 ? 0
				    : table_read_pair(mapping_get_index_offset(&w->mapping) -
						      SHORT_RULE_WORDS * (rule_index + 1));
	// A leaf is rarely sampled twice at one instruction, so it would only evict a caller's
	// entry.
	if (!w->regs.interrupted)
		cache_insert(set->ways, RULE_CACHE_WAYS, CACHE_PER_CPU, key, bits);
	return bits;
}

static __always_inline union short_rule short_rule_find(struct walk *w,
							struct rule_cache_sets *cache, __u64 key)
{
	struct rule_cache_set *set = rule_cache_get_set(cache, key);
	__u64 bits;
	if (unlikely(w->regs.interrupted) ||
	    !cache_lookup(set->ways, RULE_CACHE_WAYS, CACHE_PER_CPU, key, &bits))
		bits = short_rule_resolve(w, set, key);
	return (union short_rule){ bits };
}

// Sets w->rule from the current mapping's table.
static __always_inline void rule_find(struct walk *w, __u32 file_off)
{
	struct rule_cache_sets *cache = rule_cache_get(w->context);
	union short_rule rule = {};
	if (cache)
		rule = short_rule_find(w, cache, make_rule_key(w, file_off));
	if (!unlikely(rule.kind == SHORT_TOO_LONG)) {
		rule_expand(rule, &w->rule);
		return;
	}
	__u32 word_offset =
		w->mapping.table_offset + RUNTIME_LAYOUT_WORDS + RULE_WORDS * rule.cfa_off;
	const struct unwind_rule *long_rule =
		(const void *)table_get_words(word_offset, RULE_WORDS);
	w->rule = long_rule ? *long_rule : (struct unwind_rule){ RULE_NONE };
}
