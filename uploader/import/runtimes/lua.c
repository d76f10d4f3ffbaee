#include "uploader/import/runtimes/lua.h"

#include "format/runtimes/lua.h"

int lua_decode(struct cursor code, uint32_t position, struct code_frames *out)
{
	uint32_t first_line = cursor_le32(&code);
	const char *name = cursor_string(&code);
	if (code.failed || (first_line == LUA_C_FUNCTION && !*name))
		return -EBADMSG;
	const char *source = cursor_string(&code);
	const char *file = lua_is_chunk_name_prefix(*source) ? source + 1 : "[string]";
	if (first_line == LUA_C_FUNCTION) {
		file = "[C]";
		first_line = 0;
	}

	// The names of the main chunk and of an unnamed function are those of debug.traceback().
	_cleanup_(buffer_deinit) struct buffer text = {};
	if (*name)
		buffer_printf(&text, "%s", name);
	else if (first_line)
		buffer_printf(&text, "function <%s:%u>", *source == '@' ? basename(file) : file,
			      first_line);
	else
		buffer_printf(&text, "main chunk");
	if (text.failed)
		return -ENOMEM;
	code_frames_add(out,
			&(struct code_frame){ buffer_cursor(&text), cursor_of(file, strlen(file)),
					      first_line, position });
	return 0;
}
