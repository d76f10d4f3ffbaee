#include "uploader/import/runtimes/beam.h"

#include "common/text.h"

#define SCHEDULER_NAME "process_main"
#define ELIXIR_PREFIX "Elixir."

// Appends a name such as `lists:map/2`, or `Enum.map/2` for an Elixir module, to `out`.
static void read_function_name(struct cursor *code, struct buffer *out)
{
	unsigned arity = cursor_u8(code);
	struct cursor module = cursor_split(code, cursor_le16(code));
	struct cursor function = cursor_split(code, cursor_le16(code));
	bool is_elixir = module.left > strlen(ELIXIR_PREFIX) &&
			 !memcmp(module.pos, ELIXIR_PREFIX, strlen(ELIXIR_PREFIX));
	if (is_elixir)
		cursor_take(&module, strlen(ELIXIR_PREFIX));
	buffer_append(out, module.pos, module.left);
	buffer_append(out, is_elixir ? "." : ":", 1);
	buffer_append(out, function.pos, function.left);
	buffer_printf(out, "/%u", arity);
}

int beam_decode(struct cursor code, uint32_t position, struct code_frames *out)
{
	if (code.left == 1) {
		code_frames_add(out, &(struct code_frame){
					     cursor_of(SCHEDULER_NAME, strlen(SCHEDULER_NAME)) });
		return 0;
	}

	_cleanup_(buffer_deinit) struct buffer name = {}, file = {};
	struct code_frame frame = { .start_line = cursor_le32(&code), .line = position };
	read_function_name(&code, &name);
	while (code.left)
		text_append_character(&file, cursor_uleb(&code));
	if (code.failed)
		return -EBADMSG;
	if (name.failed || file.failed)
		return -ENOMEM;
	frame.name = buffer_cursor(&name);
	frame.file = buffer_cursor(&file);
	code_frames_add(out, &frame);
	return 0;
}
