#include "format/block.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

enum {
	COMPATIBLE_LAST = 1,
	HEADER_CHECK_SIZE = 4,
	COMPRESSION_LEVEL = 1,
};

// Returns the header's size, or 0 if no valid header starts at `c`.
static size_t check_header(struct cursor c)
{
	if (c.left < BLOCK_HEADER_SIZE || memcmp(c.pos, BLOCK_MAGIC, BLOCK_MAGIC_SIZE) != 0)
		return 0;
	size_t size = c.pos[BLOCK_MAGIC_SIZE];
	if (size < BLOCK_HEADER_SIZE || size > c.left)
		return 0;
	const uint8_t *checked = cursor_take(&c, size - HEADER_CHECK_SIZE);
	return cursor_le32(&c) == (uint32_t)XXH3_64bits(checked, size - HEADER_CHECK_SIZE) ? size
											   : 0;
}

static size_t get_garbage_size(struct cursor c)
{
	for (size_t at = 1;; at++) {
		const uint8_t *found =
			memmem(c.pos + at, c.left - at, BLOCK_MAGIC, BLOCK_MAGIC_SIZE);
		if (!found)
			return c.left;
		at = found - c.pos;
		if (check_header(cursor_at(c, at)))
			return at;
	}
}

bool block_next(struct cursor *remainder, struct block *ret)
{
	if (!remainder->left)
		return false;
	size_t header_size = check_header(*remainder);
	if (!header_size) {
		*ret = (struct block){ .state = BLOCK_GARBAGE,
				       .size = get_garbage_size(*remainder) };
		cursor_take(remainder, ret->size);
		return true;
	}

	struct cursor header =
		cursor_at(cursor_split(remainder, header_size), BLOCK_MAGIC_SIZE + 1);
	uint8_t version = cursor_u8(&header);
	*ret = (struct block){ .last = cursor_u8(&header) & COMPATIBLE_LAST };
	uint8_t incompatible = cursor_u8(&header);
	ret->sequence = cursor_le64(&header);
	uint64_t lost = cursor_le64(&header);
	ret->lost = MIN(lost, SEGMENT_LOST_MAX);
	ret->samples = cursor_le32(&header);
	uint32_t stored_size = cursor_le32(&header);
	ret->raw_size = cursor_le32(&header);
	uint64_t checksum = cursor_le64(&header);

	ret->payload = cursor_split(remainder, MIN(stored_size, remainder->left));
	ret->size = header_size + ret->payload.left;
	if (version != BLOCK_VERSION || incompatible)
		ret->state = BLOCK_NEWER_VERSION;
	else if (ret->payload.left < stored_size ||
		 XXH3_64bits(ret->payload.pos, stored_size) != checksum)
		ret->state = BLOCK_CORRUPT;
	return true;
}

int block_append(struct buffer *out, const struct block *header, const struct buffer *raw,
		 ZSTD_CCtx *zstd)
{
	size_t bound = ZSTD_compressBound(raw->size);
	uint8_t *start = buffer_reserve(out, BLOCK_HEADER_SIZE + bound);
	if (!start || raw->failed)
		return -ENOMEM;
	uint8_t *payload = start + BLOCK_HEADER_SIZE;
	size_t stored_size =
		ZSTD_compressCCtx(zstd, payload, bound, raw->data, raw->size, COMPRESSION_LEVEL);
	if (ZSTD_isError(stored_size))
		return -ENOMEM;

	buffer_append(out, BLOCK_MAGIC, BLOCK_MAGIC_SIZE);
	buffer_le(out, BLOCK_HEADER_SIZE, 1);
	buffer_le(out, BLOCK_VERSION, 1);
	buffer_le(out, header->last ? COMPATIBLE_LAST : 0, 1);
	buffer_le(out, 0, 1);
	buffer_le(out, header->sequence, 8);
	buffer_le(out, header->lost, 8);
	buffer_le(out, header->samples, 4);
	buffer_le(out, stored_size, 4);
	buffer_le(out, raw->size, 4);
	buffer_le(out, XXH3_64bits(payload, stored_size), 8);
	buffer_le(out, XXH3_64bits(start, BLOCK_HEADER_SIZE - HEADER_CHECK_SIZE),
		  HEADER_CHECK_SIZE);
	out->size += stored_size;
	return 0;
}
