// The destination of a command's result: standard output, or a file with mode 0600 that is created
// atomically. Only one file may be open at a time.
#pragma once

#include "common/buffer.h"

struct output {
	struct buffer pending; // append here, and call output_drain() periodically
	int fd;		       // may also be written directly
	int error;
	const char *name;
	char *path, *temporary_path; // NULL unless output_finish() must rename the file
};

// A `path` of NULL or "-" selects standard output. Logs its errors. Call output_deinit() even after
// a failure.
int output_open(struct output *out, const char *path);

// Writes `pending` if it has reached the flush threshold. Returns false after any write error.
bool output_drain(struct output *out);

// Flushes `pending` and renames the temporary file. Logs the first error since output_open().
int output_finish(struct output *out);

// Removes an unfinished temporary file, as the handler of fatal signals does. Accepts a zeroed
// output.
void output_deinit(struct output *out);
