// The command line of `bobbin record`.
#pragma once

#include <sys/types.h>

#include "bpf/abi/shared_state.h"
#include "common/options.h"
#include "recorder/config/perf_counter.h"

struct config {
	bool uses_default_spool; // the previous one is moved aside
	const char *spool, *metrics_file;

	// The target: exactly one of these.
	char **command;
	VEC(uint32_t) pids; // distinct, in descending order
	const char *cgroup;
	bool all;

	uint64_t frequency_hz, duration_ns, max_spool_bytes, max_memory_bytes;
	uint64_t probe_rate;
	bool names_only, no_cache, check, off_cpu, memory, process_titles;
	bool wakers, goroutines;
	struct string_list preload, probes, excluded_cgroups;
	struct perf_counters counters;
	uint32_t excluded_uids[EXCLUSIONS_MAX], excluded_uid_count;

	uid_t user;  // runs the command and owns a new spool; -1: the recorder's user
	gid_t group; // may also read the spool; -1: no group access
};

static inline uint64_t config_period_ns(const struct config *c)
{
	return NS_PER_S / c->frequency_hz;
}

// Returns whether a task iterator reads the memory of other tasks.
static inline bool config_uses_scans(const struct config *c)
{
	return c->memory || c->off_cpu || c->goroutines;
}

// Returns 0, or logs the error and returns an exit status.
int config_parse(int argc, char **argv, struct config *ret);
