// A growable byte buffer for output, the counterpart of the cursor. A zeroed buffer is empty.
//
// An allocation failure sets the sticky flag `failed`, so a writer checks once, at the end.
#pragma once

#include "common/cursor.h"

struct buffer {
	uint8_t *data;
	size_t size, capacity;
	bool failed;
};

void buffer_deinit(struct buffer *b);
bool buffer_grow(struct buffer *b, size_t extra_bytes);

// Reserves `n` bytes past the end and returns their address, or NULL. The caller adds the number of
// bytes that it wrote to `size`.
static inline uint8_t *buffer_reserve(struct buffer *b, size_t n)
{
	if (__builtin_expect(b->capacity - b->size <= n, 0) && !buffer_grow(b, n))
		return NULL;
	return b->data + b->size;
}

static inline void buffer_append(struct buffer *b, const void *bytes, size_t n)
{
	uint8_t *destination = buffer_reserve(b, n);
	if (destination && n) {
		memcpy(destination, bytes, n);
		b->size += n;
	}
}

// Appends the low `n` bytes of `value`, little-endian.
static inline void buffer_le(struct buffer *b, uint64_t value, size_t n)
{
	uint64_t raw = htole64(value);
	buffer_append(b, &raw, n);
}

static inline void buffer_uleb(struct buffer *b, uint64_t value)
{
	uint8_t *p = buffer_reserve(b, 10);
	if (!p)
		return;
	for (; value >= 0x80; value >>= 7)
		*p++ = value | 0x80;
	*p++ = value;
	b->size = p - b->data;
}

// Appends formatted text, and a terminating NUL that `size` does not include.
_printf_(2, 3) void buffer_printf(struct buffer *b, const char *format, ...);

static inline struct cursor buffer_cursor(const struct buffer *b)
{
	return cursor_of(b->data, b->size);
}
