// A small direct-mapped cache of file chunks, for data that is decoded only once. Reusing a few
// pages is much cheaper than faulting in new ones.
#pragma once

#include "common/io.h"

#define GO_CACHE_CHUNK (8 * KIB)
#define GO_CACHE_SLOTS 64
#define GO_CACHE_OVERLAP 64 // bytes by which a slot overlaps the next chunk

// A cache whose `ends` are zero is empty.
struct go_cache {
	uint64_t ends[GO_CACHE_SLOTS]; // the end offset of each slot's contents
	uint8_t slots[GO_CACHE_SLOTS][GO_CACHE_CHUNK + GO_CACHE_OVERLAP];
};

// Returns a cursor at `file_off` with at least GO_CACHE_OVERLAP bytes, clipped to `limit` and to
// the end of the file. It is valid until the next call.
static inline struct cursor go_cache_read(struct go_cache *cache, const struct file_range *file,
					  uint64_t file_off, uint64_t limit)
{
	limit = MIN(limit, file->size);
	if (file_off >= limit)
		return (struct cursor){ .failed = true };

	uint64_t chunk = file_off / GO_CACHE_CHUNK, slot = chunk % GO_CACHE_SLOTS;
	uint64_t start = chunk * GO_CACHE_CHUNK, end = start + sizeof(cache->slots[slot]);
	if (cache->ends[slot] != end) {
		size_t size = MIN(end, file->size) - start;
		cache->ends[slot] =
			file_range_read(file, start, size, cache->slots[slot]) ? 0 : end;
		if (!cache->ends[slot])
			return (struct cursor){ .failed = true };
	}
	return cursor_of(cache->slots[slot] + (file_off - start), MIN(end, limit) - file_off);
}
