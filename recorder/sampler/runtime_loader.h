// Loads the BPF code of language runtimes on demand.
//
// Verifying all runtimes would take most of a second at each start, and most hosts run only a few.
// The sandboxed recorder cannot load programs, so a child process does. Its only input is a runtime
// id, for which it reloads the sampling programs with that runtime included
// (bpf/events/tail_calls.h).
#pragma once

#include <pthread.h>

#include "recorder/config/config.h"

struct sampler_bpf;

struct loader {
	pthread_mutex_t lock;
	uint32_t loaded, failed; // bit masks, by runtime id
	uint32_t sequence;	 // incremented when a load starts and when it ends
	int socket_fd, pidfd;	 // -1 with --check, which loads all runtimes at once
};

// Call after the initial load and before any thread is created. Logs its own errors.
int loader_start(struct loader *l, struct sampler_bpf *bpf, const struct config *config);
void loader_stop(struct loader *l);

// Loads `runtime` if necessary, and returns whether BPF can unwind it. Thread-safe; blocks.
bool loader_ensure_runtime(struct loader *l, enum runtime runtime);

// Returns whether a load was in progress at any time since the previous call. *sequence must be 0
// for the first call.
bool loader_was_busy(struct loader *l, uint32_t *sequence);
