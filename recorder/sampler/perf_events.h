// One perf event per online CPU, with a program attached: the cpu-clock timer, or a counter.
#pragma once

#include "bpf/abi/settings.h"
#include "recorder/sampler/timer_schedule.h"

struct perf_events {
	int *fds; // indexed by CPU; -1 for an offline CPU
	int cpu_count;
	int program_fd;
	uint64_t tag; // see bpf/events/timer_losses.h
	struct timer_schedule schedule;
	uint64_t epoch_start_ns, epoch_end_ns; // CLOCK_MONOTONIC
	bool enabled;
	struct perf_counter counter;
	const char *counter_name; // NULL for the timer
};

// These log their own errors. `tag` is a random number.
int perf_events_init(struct perf_events *events, int program_fd, uint64_t period_ns, uint64_t tag);
int perf_events_init_counter(struct perf_events *events, int program_fd,
			     struct perf_counter counter, const char *name);
int perf_events_enable(struct perf_events *events);

// Begins the next epoch of the schedule. Call it as soon as possible after `epoch_end_ns`.
void perf_events_reschedule(struct perf_events *events);

// Reopens the event of `cpu` after it has gone offline, come online, or both.
int perf_events_reopen(struct perf_events *events, int cpu);

// The sampling program does not run after this returns.
void perf_events_deinit(struct perf_events *events);
