#include "uploader/symbolizer/file_cache.h"

#include <sys/resource.h>

#include "common/clock.h"

#define ENTRIES_MAX 2048
#define OPEN_WEIGHT_MIN 48
#define OPEN_WEIGHT_MAX 144
#define DWARF_WEIGHT 3 // each of its sections can take a descriptor; other files weigh 1
#define DESCRIPTORS_PER_WEIGHT 7
#define OPEN_MEMORY_MAX (40 * MIB)
#define STORE_MEMORY_MAX (20 * MIB)
#define AGE_MAX_NS (600 * NS_PER_S)

static void evict_entry(struct symbol_file_cache *cache, struct symbol_file_cache_entry *e)
{
	object_free(e->object);
	result_store_deinit(&e->store);
	*e = cache->entries.items[--cache->entries.count];
}

void symbol_file_cache_deinit(struct symbol_file_cache *cache)
{
	while (cache->entries.count)
		evict_entry(cache, cache->entries.items);
	vec_deinit(&cache->entries);
}

struct symbol_file_cache_entry *symbol_file_cache_get(struct symbol_file_cache *cache,
						      const struct cache_key *key)
{
	struct symbol_file_cache_entry *e = cache->entries.items;
	uint64_t now_ns = clock_ns(CLOCK_MONOTONIC);
	size_t index = 0;
	while (index < cache->entries.count && memcmp(&e[index].key, key, sizeof(*key)) != 0)
		index++;
	if (index == cache->entries.count &&
	    vec_push(&cache->entries, (struct symbol_file_cache_entry){ *key, now_ns }) < 0)
		return NULL;
	cache->entries.items[index].used_ns = now_ns;
	return &cache->entries.items[index];
}

void symbol_file_cache_expire(struct symbol_file_cache *cache, uint64_t now_ns)
{
	for (size_t i = cache->entries.count; i-- > 0;) {
		struct symbol_file_cache_entry *e = &cache->entries.items[i];
		bool is_final = e->object && object_is_complete(e->object);
		if (now_ns - (is_final ? e->used_ns : e->created_ns) > AGE_MAX_NS)
			evict_entry(cache, e);
	}
}

void symbol_file_cache_release_memory(struct symbol_file_cache *cache)
{
	vec_foreach(e, &cache->entries) {
		if (e->object && object_release_memory(e->object))
			e->object_memory = object_get_memory_usage(e->object);
	}
}

// A host can have more active files than can stay open, so files that are cheap to reopen (no DWARF
// loaded) are closed first.
static struct symbol_file_cache_entry *choose_entry_to_close(struct symbol_file_cache_entry *a,
							     struct symbol_file_cache_entry *b)
{
	if (a && object_has_dwarf(a->object) != object_has_dwarf(b->object))
		return object_has_dwarf(a->object) ? b : a;
	return a && a->used_ns < b->used_ns ? a : b;
}

// Returns whether a file was closed or an entry evicted.
static bool evict_one(struct symbol_file_cache *cache)
{
	struct symbol_file_cache_entry *oldest = NULL, *to_close = NULL;
	size_t open_weight = 0, open_memory = 0, store_memory = 0;
	vec_foreach(e, &cache->entries) {
		store_memory += e->store.memory;
		oldest = oldest && oldest->used_ns < e->used_ns ? oldest : e;
		if (!e->object)
			continue;
		open_weight += object_has_dwarf(e->object) ? DWARF_WEIGHT : 1;
		open_memory += e->object_memory;
		to_close = choose_entry_to_close(to_close, e);
	}
	if (open_weight > cache->open_weight_max || open_memory > OPEN_MEMORY_MAX)
		object_free(take_ptr(&to_close->object));
	else if (cache->entries.count > ENTRIES_MAX || store_memory > STORE_MEMORY_MAX)
		evict_entry(cache, oldest);
	else
		return false;
	return true;
}

static size_t compute_open_weight_max(void)
{
	struct rlimit limit = {};
	getrlimit(RLIMIT_NOFILE, &limit);
	return MAX(MIN(limit.rlim_cur / DESCRIPTORS_PER_WEIGHT, OPEN_WEIGHT_MAX), OPEN_WEIGHT_MIN);
}

void symbol_file_cache_trim(struct symbol_file_cache *cache, struct symbol_file_cache_entry *grown)
{
	cache->open_weight_max = cache->open_weight_max ?: compute_open_weight_max();
	grown->object_memory = grown->object ? object_get_memory_usage(grown->object) : 0;
	while (evict_one(cache))
		;
}
