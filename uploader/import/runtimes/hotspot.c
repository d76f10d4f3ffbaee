#include "uploader/import/runtimes/hotspot.h"

#include "common/text.h"
#include "format/runtimes/hotspot.h"

#define SURROGATE_LEAD_BYTE 0xed

// Modified UTF-8 encodes a code point above U+FFFF as a surrogate pair.
static void character_append(struct cursor *c, struct buffer *out)
{
	struct cursor lookahead = *c;
	uint64_t bytes = cursor_le(&lookahead, MIN(c->left, (size_t)6));
	if ((bytes & 0xc0f0ffc0f0ff) == 0x80b0ed80a0ed) {
		uint32_t high = (bytes >> 8 & 0xf) << 6 | (bytes >> 16 & 0x3f);
		uint32_t low = (bytes >> 32 & 0xf) << 6 | (bytes >> 40 & 0x3f);
		text_append_character(out, 0x10000 + (high << 10 | low));
		*c = lookahead;
	} else {
		buffer_le(out, cursor_u8(c), 1);
	}
}

static void name_append(struct cursor *c, struct buffer *out)
{
	uint16_t size = cursor_le16(c);
	struct cursor name = cursor_split(c, MIN(size, (uint16_t)HOTSPOT_NAME_MAX));
	while (name.left && memchr(name.pos, SURROGATE_LEAD_BYTE, name.left))
		character_append(&name, out);
	buffer_append(out, name.pos, name.left);
	if (size > HOTSPOT_NAME_MAX)
		buffer_printf(out, "…");
}

static void replace_package_separators(struct buffer *name)
{
	for (size_t i = 0; i < name->size; i++)
		if (name->data[i] == '/')
			name->data[i] = '.';
}

// An array's name is a field descriptor (Java Virtual Machine Specification, section 4.3.2).
void hotspot_append_class_name(struct buffer *out, const char *name)
{
	static const char codes[] = "BCDFIJSZ";
	static const char *const primitives[] = { "byte", "char", "double", "float",
						  "int",  "long", "short",  "boolean" };
	size_t dimension_count = strspn(name, "[");
	name += dimension_count;
	const char *code = dimension_count && *name ? strchr(codes, *name) : NULL;
	if (code)
		name = primitives[code - codes];
	else if (dimension_count)
		name = skip_prefix(name, "L") ?: name;
	for (struct cursor c = cursor_of(name, strcspn(name, ";")); c.left;)
		character_append(&c, out);
	replace_package_separators(out);
	while (dimension_count--)
		buffer_printf(out, "[]");
}

static uint32_t read_signed5(struct cursor *c, bool biased)
{
	uint32_t value = 0;
	for (int i = 0; i < HOTSPOT_UNSIGNED5_BYTES_MAX; i++) {
		uint32_t byte = cursor_u8(c);
		value += (byte - biased) << 6 * i;
		if (byte < HOTSPOT_UNSIGNED5_CONTINUATION)
			break;
	}
	return value >> 1 ^ -(value & 1);
}

// Selects the entry as Method::line_number_from_bci() does: the first at `bytecode`, or else the
// last of the nearest ones before it. Entries are unordered, so a truncated table without an exact
// match yields 0.
static uint32_t find_line(struct cursor table, bool biased, uint32_t bytecode)
{
	uint32_t index = 0, line = 0, best_index = 0, best_line = 0;
	for (uint8_t deltas; (deltas = cursor_u8(&table));) {
		index += deltas == HOTSPOT_LINE_ESCAPE ? read_signed5(&table, biased) : deltas >> 3;
		line += deltas == HOTSPOT_LINE_ESCAPE ? read_signed5(&table, biased) : deltas & 7;
		if (index == bytecode && !table.failed)
			return line;
		if (index < bytecode && index >= best_index) {
			best_index = index;
			best_line = line;
		}
	}
	return table.failed ? 0 : best_line;
}

int hotspot_decode(struct cursor code, uint32_t position, struct code_frames *out)
{
	_cleanup_(buffer_deinit) struct buffer name = {}, file = {};
	struct code_frame frame = {};
	uint8_t flags = cursor_u8(&code);
	name_append(&code, &name);
	if (!(flags & HOTSPOT_STUB)) {
		replace_package_separators(&name);
		buffer_le(&name, '.', 1);
		name_append(&code, &name);
		if (flags & HOTSPOT_INEXACT)
			buffer_printf(&name, HOTSPOT_INEXACT_SUFFIX);
		name_append(&code, &file);

		uint32_t biased_index = position & ~HOTSPOT_INLINED;
		frame.start_line = find_line(code, flags & HOTSPOT_BIASED, 0);
		frame.line = biased_index
				     ? find_line(code, flags & HOTSPOT_BIASED, biased_index - 1)
				     : 0;
	}
	if (code.failed || name.failed || file.failed)
		return code.failed ? -EBADMSG : -ENOMEM;

	frame.name = buffer_cursor(&name);
	frame.file = buffer_cursor(&file);
	code_frames_add(out, &frame);
	out->inlined = position & HOTSPOT_INLINED;
	return 0;
}
