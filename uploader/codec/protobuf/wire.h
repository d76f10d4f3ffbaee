// Writes protobuf's wire format directly into a buffer, for field numbers below 16.
//
// Used for the large tables. protobuf-c needs a complete tree of structs and a traversal to compute
// its size, whereas a request must stop growing at its size limit.
#pragma once

#include <protobuf-c/protobuf-c.h>

#include "common/buffer.h"

static inline size_t wire_varint_size(uint64_t value)
{
	return (size_t)(70 - __builtin_clzll(value | 1)) / 7;
}

// Omits a `value` of 0, as proto3 does.
static inline void wire_put_varint(struct buffer *b, unsigned field, uint64_t value)
{
	if (!value)
		return;
	buffer_le(b, field << 3 | PROTOBUF_C_WIRE_TYPE_VARINT, 1);
	buffer_uleb(b, value);
}

// Starts a field whose `size` bytes the caller appends.
static inline void wire_put_header(struct buffer *b, unsigned field, size_t size)
{
	buffer_le(b, field << 3 | PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED, 1);
	buffer_uleb(b, size);
}

static inline void wire_put_bytes(struct buffer *b, unsigned field, const void *bytes, size_t size)
{
	wire_put_header(b, field, size);
	buffer_append(b, bytes, size);
}

// Starts a field of unknown size. Pass the result to wire_end().
static inline size_t wire_begin(struct buffer *b, unsigned field)
{
	wire_put_header(b, field, 0);
	return b->size;
}

// Returns the offset of the field's content, which may have moved.
static inline size_t wire_end(struct buffer *b, size_t start)
{
	size_t size = b->size - start, extra = wire_varint_size(size) - 1;
	if (!buffer_reserve(b, extra + 10) || b->failed)
		return start;
	if (extra)
		memmove(b->data + start + extra, b->data + start, size);
	b->size = start - 1;
	buffer_uleb(b, size);
	b->size += size;
	return start + extra;
}

// Appends the fields of `message`, packed by protobuf-c. Field sequences can be concatenated.
static inline void wire_pack(struct buffer *b, const ProtobufCMessage *message)
{
	uint8_t *destination = buffer_reserve(b, protobuf_c_message_get_packed_size(message));
	if (destination)
		b->size += protobuf_c_message_pack(message, destination);
}

static inline void wire_put_message(struct buffer *b, unsigned field,
				    const ProtobufCMessage *message)
{
	size_t start = wire_begin(b, field);
	wire_pack(b, message);
	wire_end(b, start);
}
