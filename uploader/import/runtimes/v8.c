#include "uploader/import/runtimes/v8.h"

#include "common/text.h"
#include "format/runtimes/v8.h"

#define ANONYMOUS "<anonymous>"

// Reads a string that consists of Latin-1 or UTF-16 chunks. A surrogate pair may span two chunks.
static void take_string(struct cursor *code, struct buffer *out)
{
	uint32_t high_surrogate = 0;
	for (uint16_t header; (header = cursor_le16(code));) {
		size_t width = 1 + (header & 1);
		for (struct cursor chunk = cursor_split(code, (header >> 1) * width); chunk.left;) {
			uint32_t c = cursor_le(&chunk, width);
			if (high_surrogate && c >> 10 == 0xdc00 >> 10)
				c = 0x10000 + ((high_surrogate & 0x3ff) << 10 | (c & 0x3ff));
			else if (high_surrogate)
				text_append_character(out, high_surrogate);
			high_surrogate = c >> 10 == 0xd800 >> 10 ? c : 0;
			if (!high_surrogate)
				text_append_character(out, c);
		}
	}
	if (high_surrogate)
		text_append_character(out, high_surrogate);
}

int v8_decode(struct cursor code, uint32_t position, struct code_frames *out)
{
	_cleanup_(buffer_deinit) struct buffer name = {}, file = {};
	struct code_frame frame = { .start_line = cursor_le32(&code),
				    .line = position & ~(V8_INLINED | V8_INEXACT) };
	take_string(&code, &name);
	if (code.failed)
		return -EBADMSG;
	if (!name.size)
		buffer_printf(&name, ANONYMOUS);
	if (position & V8_INEXACT)
		buffer_printf(&name, V8_INEXACT_SUFFIX);
	take_string(&code, &file);
	if (name.failed || file.failed)
		return -ENOMEM;

	frame.name = buffer_cursor(&name);
	if (!code.failed) // otherwise BPF could read only part of the file name
		frame.file = buffer_cursor(&file);
	frame.script_position = cursor_le32(&code);
	code_frames_add(out, &frame);
	out->inlined = position & V8_INLINED;
	return 0;
}
