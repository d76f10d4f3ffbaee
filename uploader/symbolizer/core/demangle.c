#include "uploader/symbolizer/core/demangle.h"

#include <libiberty/demangle.h>
#include <setjmp.h>

// libiberty's stack usage is proportional to the length of the name: about 80 bytes per character.
#define MANGLED_MAX (16 * KIB)
#define DEMANGLED_MAX (64 * KIB)

struct demangle_output {
	struct buffer *text;
	jmp_buf on_overflow;
};

// Substitutions let a short name expand exponentially, and libiberty has no cancellation. Its
// callback interfaces allocate nothing that longjmp() would leak, except for Punycode.
static void append_output(const char *text, size_t size, void *context)
{
	struct demangle_output *out = context;
	if (out->text->size + size > DEMANGLED_MAX)
		longjmp(out->on_overflow, 1);
	buffer_append(out->text, text, size);
}

// Rust's legacy mangling is a subset of Itanium C++ mangling, with a last component of "h" and a
// 16-digit hash.
static bool may_be_rust(const char *name)
{
	return name[1] == 'R' || (name[2] == 'N' && strstr(name, "17h"));
}

static bool demangle_without_suffix(const char *name, struct buffer *text)
{
	struct demangle_output out;
	out.text = text;
	if (setjmp(out.on_overflow))
		return false;
	text->size = 0;
	if (may_be_rust(name) && rust_demangle_callback(name, 0, append_output, &out))
		return true;
	text->size = 0;
	return cplus_demangle_v3_callback(name, DMGL_PARAMS | DMGL_ANSI | DMGL_NO_RECURSE_LIMIT,
					  append_output, &out);
}

bool demangle(const char *name, struct buffer *out)
{
	if (!is_mangled(name) || strlen(name) > MANGLED_MAX)
		return false;
	const char *suffix = strpbrk(name, "@ "); // @plt, or ICF_SUFFIX
	if (!suffix)
		return demangle_without_suffix(name, out) && !out->failed;

	_cleanup_free_ char *base_name = strndup(name, suffix - name);
	if (!base_name || !demangle_without_suffix(base_name, out))
		return false;
	buffer_append(out, suffix, strlen(suffix));
	return !out->failed;
}

// Returns the position after the bracket that matches the one at `open`, or NULL.
static const char *skip_brackets(const char *open)
{
	size_t depth = 0;
	for (const char *p = open; *p; p++) {
		depth += (*p == '[') - (*p == ']');
		if (!depth)
			return p + 1;
	}
	return NULL;
}

bool go_append_display_name(struct buffer *out, const char *name)
{
	const char *remainder = name, *open, *after;
	while ((open = strchr(remainder, '[')) && (after = skip_brackets(open))) {
		buffer_append(out, remainder, open - remainder);
		buffer_append(out, "[...]", 5);
		remainder = after;
	}
	if (remainder != name)
		buffer_append(out, remainder, strlen(remainder));
	return remainder != name;
}
