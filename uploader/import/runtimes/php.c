#include "uploader/import/runtimes/php.h"

#include "format/runtimes/php.h"

static const char *const kind_names[] = {
	[PHP_EVAL] = "eval",
	[PHP_INCLUDE] = "include",
	[PHP_INCLUDE_ONCE] = "include_once",
	[PHP_REQUIRE] = "require",
	[PHP_REQUIRE_ONCE] = "require_once",
	[PHP_MAIN] = "{main}",
	[PHP_REGEX] = "{regular expression}",
};

static bool is_truncated(const char *text)
{
	return strlen(text) >= CODE_STRING_BYTES_MAX - 1;
}

int php_decode(struct cursor code, uint32_t position, struct code_frames *out)
{
	uint8_t kind = cursor_u8(&code);
	struct code_frame frame = { .start_line = cursor_le32(&code), .line = position };
	const char *class = cursor_string(&code), *function = cursor_string(&code);
	const char *file = cursor_string(&code);
	if (kind != PHP_FUNCTION)
		function = kind < ARRAY_SIZE(kind_names) ? kind_names[kind] : NULL;
	if (code.failed || !function || !*function || is_truncated(class) || is_truncated(function))
		return -EBADMSG;

	_cleanup_(buffer_deinit) struct buffer name = {};
	buffer_printf(&name, "%s%s%s", class, *class ? "::" : "", function);
	if (name.failed)
		return -ENOMEM;
	frame.name = buffer_cursor(&name);
	frame.file = cursor_of(file, is_truncated(file) ? 0 : strlen(file));
	code_frames_add(out, &frame);
	return 0;
}
