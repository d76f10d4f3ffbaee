// Symbolizes JIT code from a perf map or jitdump file, for runtimes without dedicated support.
#pragma once

#include "common/buffer.h"
#include "recorder/ipc/examiner_protocol.h"

// Appends the result of JOB_JIT_SYMBOLS to `out`.
int jit_files_symbolize(const int fds[static JOB_FDS], uint64_t index_limit, struct buffer *out);
