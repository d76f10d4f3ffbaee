// Resolves an address to its frames: the containing function and the calls inlined at that address.
#pragma once

#include "common/binary/go/values.h"

#define GO_FRAMES_MAX 256

struct go_frame {
	const char *function, *file;
	uint32_t line, start_line;
	uint8_t kind; // the runtime's FuncID
};

// Caches the last function, so ascending addresses are fastest. Zero-initialize it and set `table`.
struct go_resolver {
	struct go_table *table;
	struct go_function function;
	struct go_values files, lines, inlines;
};

void go_resolver_deinit(struct go_resolver *r);

// Writes the frames to `ret`, innermost first, and returns their count. 0: `elf_vaddr` is not in Go
// code, or its part of the table is corrupt.
size_t go_resolve(struct go_resolver *r, uint64_t elf_vaddr,
		  struct go_frame ret[static GO_FRAMES_MAX]);

// Returns the FuncID of wrappers, which the runtime elides from tracebacks, or -1.
int go_find_wrapper_kind(struct go_table *t);
