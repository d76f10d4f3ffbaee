// Set-associative caches. A key selects one set, and its entry can be in any way of that set.
//
// The first word of an entry is its key. A cache is one of two kinds:
//
// CACHE_PER_CPU: private to one context of one CPU, so entries are stored as they are. All sets are
// in one map value, so that a loop needs only one map lookup and can preload the entire cache.
//
// CACHE_SHARED: read and written by all CPUs without a lock. The stored key is XORed with a
// checksum of the rest of the entry, so a torn entry yields a key that matches no lookup.
//
// cache_lookup() and cache_insert() handle one-word values in both kinds. A larger entry is moved
// to or from a shared cache with cache_copy().
#pragma once

#include "bpf/core/hash.h"

#define CACHE_LINE_BYTES 64

enum cache_sharing {
	CACHE_PER_CPU,
	CACHE_SHARED,
};

struct cache_word_entry {
	__u64 key; // never 0
	__u64 value;
};

// Defines `struct NAME_sets`, NAME_get(context), which returns the cache of this CPU and context or
// NULL, and NAME_get_set(cache, key), which hashes `key`. `set_count` must be a power of 2.
#define DEFINE_PER_CPU_CACHE(name, entry_type, set_count, way_count)                        \
	struct name##_set {                                                                 \
		entry_type ways[way_count];                                                 \
	};                                                                                  \
	struct name##_sets {                                                                \
		struct name##_set sets[set_count];                                          \
	};                                                                                  \
	DEFINE_SCRATCH(name, struct name##_sets)                                            \
	static __always_inline struct name##_set *name##_get_set(struct name##_sets *cache, \
								 __u64 key)                 \
	{                                                                                   \
		__u64 hash = (key ^ key >> 32) * HASH_MULTIPLIER;                           \
		return &cache->sets[hash >> (64 - __builtin_ctz(set_count))];               \
	}

// Defines NAME_at(key), which returns the first way of the set for `key`, or NULL. `key` must
// already be a hash. BPF_F_MMAPABLE aligns the sets to a cache line.
#define DEFINE_SHARED_CACHE(name, entry_type, set_count, way_count)   \
	struct {                                                      \
		__uint(type, BPF_MAP_TYPE_ARRAY);                     \
		__uint(map_flags, BPF_F_MMAPABLE);                    \
		__uint(max_entries, set_count);                       \
		__uint(key_size, 4);                                  \
		__uint(value_size, sizeof(entry_type) * (way_count)); \
	} name SEC(".maps");                                          \
	static __always_inline entry_type *name##_at(__u64 key)       \
	{                                                             \
		__u32 index = key % (set_count);                      \
		return bpf_map_lookup_elem(&name, &index);            \
	}

// A shared, direct-mapped cache.
#define DEFINE_CACHE(name, entry_type, entry_count) \
	DEFINE_SHARED_CACHE(name, entry_type, entry_count, 1)

// Copies an entry of `size` bytes to or from a shared cache, and XORs its key with the checksum.
// After a read, the caller compares the key of the copy with the one that it is looking for.
static __always_inline void cache_copy(void *to, const void *from, __u64 size)
{
	__u64 checksum = 0;
#pragma unroll
	for (__u64 i = 1; i < size / 8; i++) {
		__u64 word = READ_ONCE(((const __u64 *)from)[i]);
		READ_ONCE(((__u64 *)to)[i]) = word;
		checksum = checksum * 0x5bd1e995 + word;
	}
	*(__u64 *)to = *(const __u64 *)from ^ checksum;
}

// Searches the set `ways` for `key`, and returns whether *ret is its value.
static __always_inline bool cache_lookup(const struct cache_word_entry *ways, const int way_count,
					 const enum cache_sharing sharing, __u64 key, __u64 *ret)
{
	if (sharing == CACHE_PER_CPU && way_count == 2) {
		// A branch on the way would be mispredicted in half of the lookups.
		__u64 mismatch = ways[0].key ^ key;
		mismatch |= -mismatch;
		barrier_var(mismatch);
		const struct cache_word_entry *entry = &ways[mismatch >> 63];
		if (unlikely(entry->key != key))
			return false;
		*ret = entry->value;
		return true;
	}
	for (int way = 0; way < way_count; way++) {
		*ret = READ_ONCE(ways[way].value);
		if ((ways[way].key ^ (sharing == CACHE_SHARED ? *ret : 0)) == key)
			return true;
	}
	return false;
}

// Inserts an entry as way 0 of the set `ways` and evicts the oldest. A lookup therefore finds the
// most recent entry for a key first. The checksum of a one-word value is the value itself.
static __always_inline void cache_insert(struct cache_word_entry *ways, const int way_count,
					 const enum cache_sharing sharing, __u64 key, __u64 value)
{
#pragma unroll
	for (int way = way_count - 1; way > 0; way--)
		ways[way] = ways[way - 1];
	ways[0] = (struct cache_word_entry){ key ^ (sharing == CACHE_SHARED ? value : 0), value };
}

// Loads a per-CPU cache of `size` bytes, a multiple of 8 cache lines, into the CPU's data cache.
static __always_inline void cache_preload(const void *cache, const __u64 size)
{
#pragma nounroll
	for (__u64 offset = 0; offset < size; offset += 8 * CACHE_LINE_BYTES)
#pragma unroll
		for (int line = 0; line < 8; line++)
			preload_cache_line(
				*(const __u64 *)(cache + offset + line * CACHE_LINE_BYTES));
}
