// Schedules the scans of parked goroutines, which run on a worker thread because copying a stack
// can block.
//
// The interval after a scan is proportional to its CPU time, which bounds the overhead for any
// number of processes. It is also randomized, so that it cannot alias with a program's timers.
#pragma once

#include "recorder/sampler/sampler.h"
#include "recorder/system/workers.h"

struct goroutine_scan {
	struct task task;
	struct sampler *sampler; // NULL without --goroutines
	struct workers *workers;
	struct goroutine_scan_request request;
	uint64_t previous_ns, next_ns; // CLOCK_MONOTONIC
	uint64_t cpu_ns;	       // of the last scan
	bool is_running;
};

// Call it when sampling starts.
void goroutine_scan_init(struct goroutine_scan *scan, struct sampler *sampler,
			 struct workers *workers);

// Returns the time at which the next scan is due, or UINT64_MAX.
static inline uint64_t goroutine_scan_get_due_time(const struct goroutine_scan *scan)
{
	return scan->sampler && !scan->is_running ? scan->next_ns : UINT64_MAX;
}

// Starts a scan, unless one is running or --goroutines is off.
void goroutine_scan_start(struct goroutine_scan *scan);
