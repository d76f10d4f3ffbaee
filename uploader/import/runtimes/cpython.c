// CPython specifies the line tables in Objects/lnotab_notes.txt and Objects/locations.md. Each
// lookup returns 0 for an instruction that has no line, or that is past the end of a truncated
// table.
#include "uploader/import/runtimes/cpython.h"

#include "common/text.h"

#define NO_LINE_3_10 (-128)

// Entry kinds from 3.11. Those below ENTRY_ONE_LINE keep the line, and have one byte of column
// data.
enum {
	ENTRY_ONE_LINE = 10, // 10, 11 and 12 add 0, 1 and 2 to the line
	ENTRY_NO_COLUMNS = 13,
	ENTRY_LONG = 14,
	ENTRY_NONE = 15,
};

// 3.9: pairs of an offset delta and a line delta. Each pair starts a line.
static uint32_t lookup_lnotab(struct cursor table, bool is_truncated, uint32_t line,
			      uint32_t position)
{
	for (uint64_t start = 0; table.left >= 2;) {
		start += cursor_u8(&table);
		if (start > position)
			return line;
		line += (int8_t)cursor_u8(&table);
	}
	return is_truncated ? 0 : line;
}

// 3.10: pairs of a bytecode range's size and its line delta.
static uint32_t lookup_linetable(struct cursor table, uint32_t line, uint32_t position)
{
	for (uint64_t end = 0; table.left >= 2;) {
		end += cursor_u8(&table);
		int8_t line_delta = cursor_u8(&table);
		line += line_delta == NO_LINE_3_10 ? 0 : line_delta;
		if (end > position)
			return line_delta == NO_LINE_3_10 ? 0 : line;
	}
	return 0;
}

// Reads a signed varint: six bits per byte, least significant first, with the sign in bit 0.
static int32_t take_signed_varint(struct cursor *c)
{
	uint32_t value = 0;
	for (unsigned shift = 0, byte = 64; byte & 64 && shift < 32; shift += 6) {
		byte = cursor_u8(c);
		value |= (byte & 63) << shift;
	}
	return value & 1 ? -(int32_t)(value >> 1) : (int32_t)(value >> 1);
}

// From 3.11: variable-length entries, in which only the first byte has its top bit set.
static uint32_t lookup_location_table(struct cursor table, uint32_t line, uint32_t position)
{
	for (uint64_t end = 0; table.left;) {
		uint8_t first = cursor_u8(&table), kind = first >> 3 & 15;
		if (!(first & 128))
			continue;
		if (kind == ENTRY_NO_COLUMNS || kind == ENTRY_LONG)
			line += take_signed_varint(&table);
		else if (kind >= ENTRY_ONE_LINE && kind != ENTRY_NONE)
			line += kind - ENTRY_ONE_LINE;
		end += 2 * ((first & 7) + 1);
		if (end > position)
			return kind == ENTRY_NONE || table.failed ? 0 : line;
	}
	return 0;
}

// Python represents a non-UTF-8 byte of a path as a lone surrogate (surrogateescape).
static void append_character(struct buffer *out, uint32_t c)
{
	if (c >= 0xdc80 && c <= 0xdcff)
		buffer_le(out, c, 1);
	else
		text_append_character(out, c);
}

static void take_string(struct cursor *code, struct buffer *out)
{
	uint8_t width = cursor_u8(code);
	struct cursor text = cursor_split(code, cursor_le16(code));
	if (text.left && ((width != 1 && width != 2 && width != 4) || text.left % width))
		cursor_fail(code);
	while (text.left && !code->failed)
		append_character(out, cursor_le(&text, width));
}

int cpython_decode(struct cursor code, uint32_t position, struct code_frames *out)
{
	_cleanup_(buffer_deinit) struct buffer name = {}, file = {};
	bool is_truncated = code.left >= CODE_BYTES_MAX;
	uint8_t minor = cursor_u8(&code);
	uint32_t first_line = cursor_le32(&code), line;
	take_string(&code, &name);
	take_string(&code, &file);
	if (code.failed || !name.size || name.failed || file.failed)
		return -EBADMSG;

	if (position > INT32_MAX) // the frame has not started
		line = first_line;
	else if (minor <= 9)
		line = lookup_lnotab(code, is_truncated, first_line, position);
	else if (minor == 10)
		line = lookup_linetable(code, first_line, position);
	else
		line = lookup_location_table(code, first_line, position);
	code_frames_add(out, &(struct code_frame){ buffer_cursor(&name), buffer_cursor(&file),
						   first_line, line });
	return 0;
}
