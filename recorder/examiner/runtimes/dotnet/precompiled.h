// The functions of an assembly's ReadyToRun code, and the methods that they belong to.
#pragma once

#include "recorder/examiner/runtimes/dotnet/image.h"
#include "recorder/examiner/unwind/table.h"

struct precompiled {
	uint32_t file_off, size;
	uint32_t unwind_rva;
	uint32_t method;	   // MethodDef row; 0: ambiguous, or in another assembly
	bool is_entry, is_handler; // neither: the kind of function is unknown
};

typedef VEC(struct precompiled) precompiled_vec;

// Replaces the contents of `out` with the functions, sorted by offset. `out` is empty for an
// unsupported format version or architecture.
int precompiled_read(const struct image *image, precompiled_vec *out);

int precompiled_add_rules(struct table *t);

// Returns whether stubs follow `f`. A gap of less than 16 bytes is padding.
static inline bool precompiled_precedes_stubs(const precompiled_vec *functions,
					      const struct precompiled *f)
{
	return f + 1 == functions->items + functions->count ||
	       f[1].file_off - f->file_off - f->size >= 16;
}
