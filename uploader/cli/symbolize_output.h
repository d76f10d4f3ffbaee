// Writes symbolization results to standard output, as text or as JSON Lines with the frame schema
// of reports.
#pragma once

#include "uploader/symbolizer/cache/result_store.h"
#include "uploader/symbolizer/core/symbol_file.h"

// Sentinel for an input token that is not an address. No code has this address.
#define SYMBOLIZE_INVALID_ADDRESS UINT64_MAX

struct symbolize_output {
	bool json;
	struct buffer out;
	struct buffer file_members; // JSON members common to all frames of the file
};

void symbolize_output_init(struct symbolize_output *p, const struct symbol_file *file, bool json);
void symbolize_output_deinit(struct symbolize_output *p);

// Flushes all output before it returns.
int symbolize_output_print(struct symbolize_output *p, const struct query_result *results,
			   size_t count);
