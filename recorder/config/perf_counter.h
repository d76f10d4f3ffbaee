// The values of --event: the generic perf events, under the names that perf gives them.
#pragma once

#include "bpf/abi/settings.h"
#include "common/options.h"

#define PERF_COUNTER_NAME_BYTES 32

struct perf_counters {
	struct perf_counter items[PERF_COUNTERS_MAX];
	char names[PERF_COUNTERS_MAX][PERF_COUNTER_NAME_BYTES];
	size_t count;
};

// Parses each NAME[:PERIOD] of `values`. Returns 0, or logs the error and returns an exit status.
int perf_counters_parse(const struct command_spec *spec, const struct string_list *values,
			struct perf_counters *ret);
