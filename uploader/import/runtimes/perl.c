#include "uploader/import/runtimes/perl.h"

#include "common/text.h"
#include "format/runtimes/perl.h"

#define NAME_IS_UTF8 1

struct name {
	struct cursor text;
	bool is_utf8; // otherwise Latin-1
};

static struct name take_name(struct cursor *code)
{
	struct cursor text = cursor_split(code, cursor_le16(code));
	cursor_u8(code); // NUL terminator
	return (struct name){ text, cursor_u8(code) & NAME_IS_UTF8 };
}

static void append_name(struct buffer *out, struct name name)
{
	if (name.is_utf8)
		buffer_append(out, name.text.pos, name.text.left);
	else
		while (name.text.left)
			text_append_character(out, cursor_u8(&name.text));
}

int perl_decode(struct cursor code, uint32_t position, struct code_frames *out)
{
	_cleanup_(buffer_deinit) struct buffer text = {};
	uint8_t kind = cursor_u8(&code);
	if (kind == PERL_CODE_MAIN || kind == PERL_CODE_EVAL) {
		buffer_printf(&text, kind == PERL_CODE_MAIN ? "(main)" : "(eval)");
	} else {
		struct name sub = take_name(&code), package = take_name(&code);
		if (kind == PERL_CODE_SUB) {
			append_name(&text, package);
			buffer_printf(&text, package.text.left ? "::" : "__ANON__::");
		}
		append_name(&text, sub);
	}
	if (code.failed || text.failed || kind > PERL_CODE_LEXICAL_SUB)
		return -EBADMSG;

	const char *file = cursor_string(&code);
	code_frames_add(out,
			&(struct code_frame){ buffer_cursor(&text), cursor_of(file, strlen(file)),
					      .line = position });
	return 0;
}
