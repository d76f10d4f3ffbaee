// A file range that is loaded lazily, chunk by chunk. Returned pointers stay valid until
// go_region_deinit().
#pragma once

#include "common/io.h"

#define GO_CHUNK_SIZE (4 * KIB)

struct go_region {
	struct file_range file;
	uint8_t *bytes;
	bool *loaded; // by chunk
	size_t memory;
};

// -EBADMSG: the range is not within `file`.
int go_region_init(struct go_region *region, const struct file_range *file, uint64_t file_off,
		   uint64_t size);
void go_region_deinit(struct go_region *region);

bool go_region_load(struct go_region *region, uint64_t offset, uint64_t size);

// Returns a cursor at `offset` with at least `size` bytes, clipped to `limit` and to the end of the
// region.
static inline struct cursor go_region_read(struct go_region *region, uint64_t offset, uint64_t size,
					   uint64_t limit)
{
	limit = MIN(limit, region->file.size);
	if (offset >= limit)
		return (struct cursor){ .failed = true };

	size = MIN(size, limit - offset);
	uint64_t chunk = offset / GO_CHUNK_SIZE, end = roundup(offset + size, GO_CHUNK_SIZE);
	bool is_loaded = end == (chunk + 1) * GO_CHUNK_SIZE && region->loaded[chunk];
	if (!is_loaded && !go_region_load(region, offset, size))
		return (struct cursor){ .failed = true };
	return cursor_of(region->bytes + offset, MIN(end, limit) - offset);
}
