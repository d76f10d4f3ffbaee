// State shared by all files of one symbolizer.
#pragma once

#include "common/interner.h"
#include "uploader/input/input.h"
#include "uploader/symbolizer/cache/directory.h"
#include "uploader/symbolizer/core/options.h"

struct symbol_context {
	struct symbolizer_options options;
	struct input *const *inputs; // packs among them may contain debug files
	size_t input_count;
	struct interner warnings;
	struct cache_directory cache;
	uint64_t server_backoff_until_ns[16]; // for each debuginfod server
};

void symbol_context_deinit(struct symbol_context *c);

// Logs an error and fails if an option or an environment variable is invalid.
int symbol_context_check(struct symbol_context *c);

// Logs a warning, unless the same one was logged before.
_printf_(2, 3) void symbol_context_warn(struct symbol_context *c, const char *format, ...);
