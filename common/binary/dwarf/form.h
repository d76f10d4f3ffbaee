// Attribute values: how each form is encoded, and what its number means (DWARF 5, section 7.5.6).
#pragma once

#include "common/cursor.h"

// The version and operand sizes from a unit header or a line table header.
struct dwarf_format {
	uint8_t version, address_size, offset_size;
};

enum value_class {
	VALUE_NONE,
	VALUE_NUMBER, // a constant, or an offset into a section
	VALUE_ADDRESS,
	VALUE_ADDRESS_INDEX,
	VALUE_RANGES_INDEX,
	VALUE_UNIT_REFERENCE, // relative to the start of the unit
	VALUE_REFERENCE,
	VALUE_ALT_REFERENCE, // into the supplementary file
	VALUE_INLINE_STRING, // the offset of a string in the section being read
	VALUE_STRING,
	VALUE_LINE_STRING,
	VALUE_ALT_STRING,
	VALUE_STRING_INDEX,
};

// An encoding up to ENCODING_FIXED_MAX is that many bytes.
enum {
	ENCODING_FIXED_MAX = 16,
	ENCODING_ULEB,
	ENCODING_SLEB,
	ENCODING_STRING,
	ENCODING_BLOCK1,
	ENCODING_BLOCK2,
	ENCODING_BLOCK4,
	ENCODING_BLOCK,
	ENCODING_INDIRECT,
	ENCODING_UNKNOWN,
};

#define DW_FORM_implicit_const 0x21

struct form {
	uint8_t class, encoding;
};

struct value {
	uint64_t number;
	uint8_t class;
};

struct form form_lookup(uint64_t code, struct dwarf_format format);

// Reads a little-endian integer of `size` bytes. Skips one wider than 8 bytes and returns 0.
static _always_inline_ uint64_t read_sized_uint(struct cursor *c, uint8_t size)
{
	if (size > 8 || c->left < 8) {
		struct cursor bytes = cursor_split(c, size);
		return size > 8 ? 0 : cursor_le(&bytes, size);
	}
	struct cursor lookahead = *c;
	cursor_take(c, size);
	return cursor_le64(&lookahead) & ~(UINT64_MAX << 4 * size << 4 * size);
}

// `end_off` is the section offset of the end of `c`.
static _always_inline_ struct value form_read_value(struct cursor *c, struct form form,
						    struct dwarf_format format, uint64_t end_off)
{
	if (form.encoding == ENCODING_INDIRECT)
		form = form_lookup(cursor_uleb(c), format);
	struct value v = { .class = form.class };
	if (form.encoding <= ENCODING_FIXED_MAX) {
		v.number = read_sized_uint(c, form.encoding);
		return v;
	}
	switch (form.encoding) {
	case ENCODING_ULEB:
		v.number = cursor_uleb(c);
		break;
	case ENCODING_SLEB:
		v.number = cursor_sleb(c);
		break;
	case ENCODING_STRING:
		v.number = end_off - c->left;
		cursor_string(c);
		break;
	case ENCODING_BLOCK1:
	case ENCODING_BLOCK2:
	case ENCODING_BLOCK4:
		cursor_take(c, read_sized_uint(c, 1 << (form.encoding - ENCODING_BLOCK1)));
		break;
	case ENCODING_BLOCK:
		cursor_take(c, cursor_uleb(c));
		break;
	default:
		cursor_fail(c);
	}
	return v;
}

// Reads the initial length of a unit or table, which also selects 32-bit or 64-bit DWARF and so
// sets `format->offset_size`.
static inline uint64_t read_initial_length(struct cursor *c, struct dwarf_format *format)
{
	uint64_t length = cursor_le32(c);
	format->offset_size = length == UINT32_MAX ? 8 : 4;
	return length == UINT32_MAX ? cursor_le64(c) : length;
}
