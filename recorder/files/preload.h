// Loads unwind tables before a file's first sample, so that its first stacks are complete.
//
// These functions block, so they run on worker threads once sampling has started.
#pragma once

#include "recorder/files/worker_context.h"
#include "recorder/sampler/sampler.h"

int preload_path(struct worker_context *w, const char *path);

// Preloads each file that has an executable mapping in the processes of `targets`.
void preload_processes(struct worker_context *w, const struct target *targets, size_t count);
