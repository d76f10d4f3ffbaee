#include "uploader/import/runtimes/runtimes.h"

#include "uploader/import/runtimes/beam.h"
#include "uploader/import/runtimes/cpython.h"
#include "uploader/import/runtimes/hotspot.h"
#include "uploader/import/runtimes/lua.h"
#include "uploader/import/runtimes/perl.h"
#include "uploader/import/runtimes/php.h"
#include "uploader/import/runtimes/ruby.h"
#include "uploader/import/runtimes/v8.h"

// Decodes an entry of a perf map or jitdump file: a name, and optionally a source file and line.
static int native_decode(struct cursor code, struct code_frames *out)
{
	const char *name = cursor_string(&code), *file = cursor_string(&code);
	if (!*name)
		return -EBADMSG;
	code_frames_add(out, &(struct code_frame){ cursor_of(name, strlen(name)),
						   cursor_of(file, strlen(file)),
						   .line = cursor_le32(&code) });
	return 0;
}

static int decode_code_record(enum frame_type type, struct cursor code, uint32_t position,
			      struct code_frames *out)
{
	switch (type) {
	case FRAME_NATIVE:
	case FRAME_DOTNET:
		return native_decode(code, out);
	case FRAME_CPYTHON:
		return cpython_decode(code, position, out);
	case FRAME_JVM:
		return hotspot_decode(code, position, out);
	case FRAME_V8JS:
		return v8_decode(code, position, out);
	case FRAME_PHP:
	case FRAME_PHP_JIT:
		return php_decode(code, position, out);
	case FRAME_BEAM:
		return beam_decode(code, position, out);
	case FRAME_PERL:
		return perl_decode(code, position, out);
	case FRAME_RUBY:
		return ruby_decode(code, position, out);
	case FRAME_LUA:
	case FRAME_LUAJIT:
		return lua_decode(code, position, out);
	default:
		return -ENOTSUP;
	}
}

uint32_t code_add_location(struct profile *p, enum frame_type type, struct cursor code,
			   uint32_t position, bool *ret_inlined)
{
	struct code_frames frames;
	frames.profile = p;
	frames.count = 0;
	frames.inlined = false;
	if (decode_code_record(type, code, position, &frames) < 0 || !frames.count)
		return 0;
	*ret_inlined = frames.inlined;
	return profile_add_location(p, 0, 0, type, frames.lines, frames.count);
}

uint32_t code_add_inlined_stack(struct profile *p, uint32_t caller, uint32_t location)
{
	struct stack outer = p->stacks.items[caller];
	struct location in = p->locations.items[location], out = p->locations.items[outer.location];
	size_t count = in.line_count + out.line_count;
	// A truncated stack may lack the enclosing function.
	if (p->failed || out.type != in.type || out.mapping || !out.line_count ||
	    count > CODE_FRAMES_MAX)
		return profile_add_stack(p, caller, location);

	struct line lines[CODE_FRAMES_MAX];
	memcpy(lines, &p->lines.items[in.first_line], in.line_count * sizeof(*lines));
	memcpy(lines + in.line_count, &p->lines.items[out.first_line],
	       out.line_count * sizeof(*lines));
	return profile_add_stack(p, outer.caller,
				 profile_add_location(p, 0, 0, in.type, lines, count));
}
