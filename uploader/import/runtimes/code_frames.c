#include "uploader/import/runtimes/code_frames.h"

void code_frames_add(struct code_frames *out, const struct code_frame *frame)
{
	struct profile *p = out->profile;
	struct function function = { .start_line = frame->start_line };
	function.script_position = p->keep_script_positions ? frame->script_position : 0;
	function.name = profile_add_bytes(p, frame->name.pos, frame->name.left);
	function.system_name = function.name;
	function.file = profile_add_bytes(p, frame->file.pos, frame->file.left);
	if (out->count < CODE_FRAMES_MAX)
		out->lines[out->count++] = (struct line){ profile_add_function(p, &function),
							  frame->line, frame->column };
}
