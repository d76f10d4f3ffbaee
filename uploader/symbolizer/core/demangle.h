#pragma once

#include "common/buffer.h"

static inline bool is_mangled(const char *name)
{
	return name[0] == '_' && (name[1] == 'Z' || name[1] == 'R');
}

// Replaces the contents of `out` with the demangled C++ or Rust `name`. False: `name` is not
// mangled, or exceeds the length limits.
bool demangle(const char *name, struct buffer *out);

// Appends `name` as the Go runtime prints it, with "[...]" for type arguments. False: `name` has no
// type arguments, and `out` is unchanged.
bool go_append_display_name(struct buffer *out, const char *name);
