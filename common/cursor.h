// The bounds-checked reader for all untrusted bytes.
//
// The first overrun sets the sticky flag `failed`, and later reads return zero. A parser therefore
// checks `failed` once, before it uses the values. Any loop over a cursor must also stop on
// `failed`.
#pragma once

#include <endian.h>

#include "common/base.h"

struct cursor {
	const uint8_t *pos;
	size_t left;
	bool failed;
};

static inline struct cursor cursor_of(const void *bytes, size_t size)
{
	return (struct cursor){ .pos = bytes, .left = size };
}

static inline void cursor_fail(struct cursor *c)
{
	*c = (struct cursor){ .failed = true };
}

static inline const uint8_t *cursor_take(struct cursor *c, uint64_t n)
{
	if (__builtin_expect(c->failed || n > c->left, 0)) {
		cursor_fail(c);
		return NULL;
	}
	const uint8_t *start = c->pos;
	if (n) { // An empty cursor may hold NULL, on which arithmetic is undefined.
		c->pos += n;
		c->left -= n;
	}
	return start;
}

// Consumes `n` bytes and returns a cursor over those bytes.
static inline struct cursor cursor_split(struct cursor *c, uint64_t n)
{
	const uint8_t *start = cursor_take(c, n);
	return c->failed ? *c : cursor_of(start, n);
}

// Returns a cursor over the bytes of `c` from `offset` to the end.
static inline struct cursor cursor_at(struct cursor c, uint64_t offset)
{
	cursor_take(&c, offset);
	return c;
}

// Copies `n` bytes, or zeros on an overrun.
static inline void cursor_copy(struct cursor *c, void *ret, size_t n)
{
	const uint8_t *p = cursor_take(c, n);
	if (p)
		memcpy(ret, p, n);
	else
		memset(ret, 0, n);
}

// Reads a little-endian integer of `n` bytes, where `n` is at most 8.
static inline uint64_t cursor_le(struct cursor *c, size_t n)
{
	uint64_t raw = 0;
	assert(n <= sizeof(raw));
	cursor_copy(c, &raw, n);
	return le64toh(raw);
}

static inline uint8_t cursor_u8(struct cursor *c)
{
	return cursor_le(c, 1);
}

static inline uint16_t cursor_le16(struct cursor *c)
{
	return cursor_le(c, 2);
}

static inline uint32_t cursor_le32(struct cursor *c)
{
	return cursor_le(c, 4);
}

static inline uint64_t cursor_le64(struct cursor *c)
{
	return cursor_le(c, 8);
}

// Unsigned LEB128, which is also protobuf's and Go's varint. Bits past the 64th are dropped.
static inline uint64_t cursor_uleb(struct cursor *c)
{
	uint64_t value = 0;
	for (size_t i = 0; i < c->left && !c->failed; i++) {
		uint8_t byte = c->pos[i];
		if (i < 10)
			value |= (uint64_t)(byte & 0x7f) << 7 * i;
		if (!(byte & 0x80)) {
			c->pos += i + 1;
			c->left -= i + 1;
			return value;
		}
	}
	cursor_fail(c);
	return 0;
}

static inline int64_t cursor_sleb(struct cursor *c)
{
	const uint8_t *start = c->pos;
	uint64_t value = cursor_uleb(c);
	if (c->failed)
		return 0;
	size_t bits = 7 * (size_t)(c->pos - start);
	if (bits < 64 && (c->pos[-1] & 0x40))
		value |= UINT64_MAX << bits;
	return (int64_t)value;
}

// Reads a NUL-terminated string. Never returns NULL: the result of an overrun is "".
static inline const char *cursor_string(struct cursor *c)
{
	const uint8_t *end = c->left ? memchr(c->pos, 0, c->left) : NULL;
	if (!end) {
		cursor_fail(c);
		return "";
	}
	return (const char *)cursor_take(c, (size_t)(end - c->pos) + 1);
}
