// LRU cache of open symbol files and their results, bounded in memory and open descriptors. The
// least recently used entries are first closed, and later evicted.
#pragma once

#include "uploader/symbolizer/object.h"

struct symbol_file_cache_entry {
	struct cache_key key; // of the mapping
	uint64_t created_ns, used_ns;
	struct result_store store;
	struct object *object; // NULL if closed
	size_t object_memory;  // as of its last use
	bool has_no_file;
};

// A zero-initialized cache is empty.
struct symbol_file_cache {
	VEC(struct symbol_file_cache_entry) entries;
	size_t open_weight_max; // 0 until the first trim
};

void symbol_file_cache_deinit(struct symbol_file_cache *cache);

// Finds or inserts the entry for `key`, which is valid until the next call for `cache`. NULL: out
// of memory.
struct symbol_file_cache_entry *symbol_file_cache_get(struct symbol_file_cache *cache,
						      const struct cache_key *key);

// Evicts entries older than a few minutes, so that newly installed debug files are detected and
// deleted bundles release their disk space. An entry with complete debug information expires only
// when idle.
void symbol_file_cache_expire(struct symbol_file_cache *cache, uint64_t now_ns);

void symbol_file_cache_release_memory(struct symbol_file_cache *cache);

// Enforces the limits. Must be called after an entry has grown, and may evict that entry.
void symbol_file_cache_trim(struct symbol_file_cache *cache, struct symbol_file_cache_entry *grown);
