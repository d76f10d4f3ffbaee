// Opens a process's perf map or jitdump file, and queries it through an examiner.
//
// These functions block, so they run on worker threads.
#pragma once

#include "common/buffer.h"
#include "recorder/ipc/examiner_client.h"

// The file is kept open, so that it can be read after the process has exited.
struct jit_source {
	int fd, index_fd; // -1: none
};

#define JIT_SOURCE_NONE ((struct jit_source){ -1, -1 })

void jit_source_deinit(struct jit_source *source);

// Searches for the file of thread `tid`, unless one is already open and has not been unlinked.
// Leaves `source` unchanged if none is found.
void jit_source_open(struct jit_source *source, uint32_t tid, uint64_t start_boot_ns);

// `queries` is an array of struct jit_query. For each query, appends a 4-byte size and a code
// record to `out`.
int jit_source_query(const struct jit_source *source, struct examiner_client *examiner,
		     uint64_t index_limit, const struct buffer *queries, struct buffer *out);
