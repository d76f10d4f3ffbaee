#include "uploader/import/runtimes/ruby.h"

#include "format/runtimes/ruby.h"

static struct cursor take_string(struct cursor *code)
{
	uint16_t size = cursor_le16(code);
	return cursor_split(code, size & RUBY_STRING_UNREAD ? 0 : size);
}

// Recovers a static label that BPF could not read from its size, which is unique among them.
static struct cursor take_label(struct cursor *code)
{
	static const char *const labels[] = { "<main>", "<compiled>", "singleton class",
					      "<top (required)>" };
	struct cursor lookahead = *code, text = take_string(code);
	uint16_t size = cursor_le16(&lookahead);
	for (size_t i = 0; i < ARRAY_SIZE(labels); i++)
		if (size == (strlen(labels[i]) | RUBY_STRING_UNREAD))
			return cursor_of(labels[i], strlen(labels[i]));
	return text;
}

static void append_string(struct buffer *out, struct cursor text)
{
	buffer_append(out, text.pos, MIN(text.left, (size_t)RUBY_STRING_BYTES_MAX));
	if (text.left > RUBY_STRING_BYTES_MAX)
		buffer_printf(out, "…");
}

static bool ends_with(struct cursor text, struct cursor suffix)
{
	return suffix.left && suffix.left <= text.left &&
	       !memcmp(text.pos + text.left - suffix.left, suffix.pos, suffix.left);
}

int ruby_decode(struct cursor code, uint32_t position, struct code_frames *out)
{
	struct cursor path = take_string(&code);
	uint32_t first_line = cursor_le32(&code);
	struct cursor label = path.left ? take_label(&code) : take_string(&code),
		      method = take_string(&code);
	bool is_singleton = cursor_u8(&code);
	struct cursor owner = take_string(&code);
	if (code.failed || !label.left)
		return -EBADMSG;

	// `block in total` becomes `block in Shop#total`.
	_cleanup_(buffer_deinit) struct buffer name = {}, file = {};
	if (owner.left && ends_with(label, method)) {
		append_string(&name, cursor_split(&label, label.left - method.left));
		append_string(&name, owner);
		buffer_append(&name, is_singleton ? "." : "#", 1);
	}
	append_string(&name, label);
	append_string(&file, path);
	if (name.failed || file.failed)
		return -ENOMEM;
	code_frames_add(out, &(struct code_frame){ buffer_cursor(&name), buffer_cursor(&file),
						   first_line, position });
	return 0;
}
