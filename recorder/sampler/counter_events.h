// The perf events other than the CPU timer: the page faults of --memory, and each --event.
#pragma once

#include "recorder/config/config.h"
#include "recorder/sampler/perf_events.h"

#define FAULT_EVENT_COUNT 3

struct sampler_bpf;

struct counter_events {
	struct perf_events items[FAULT_EVENT_COUNT + PERF_COUNTERS_MAX];
	size_t count;
};

// Selects the programs and maps that `config` needs, before `bpf` is loaded.
void counter_events_configure(struct sampler_bpf *bpf, const struct config *config);

// Opens the events, disabled. These functions log their own errors.
int counter_events_init(struct counter_events *events, struct sampler_bpf *bpf,
			struct shared *shared, const struct config *config);
int counter_events_enable(struct counter_events *events);
int counter_events_reopen(struct counter_events *events, int cpu);
void counter_events_deinit(struct counter_events *events);
