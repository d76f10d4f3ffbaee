// Consumes the BPF ring buffer: converts its records to samples for the spool writer.
#pragma once

#include "recorder/allocations/tracker.h"
#include "recorder/consumer/code_record_cache.h"
#include "recorder/consumer/jit_symbolizer.h"
#include "recorder/consumer/kernel_frames.h"
#include "recorder/consumer/kubelet_logs.h"
#include "recorder/consumer/off_cpu_writer.h"
#include "recorder/consumer/resident_memory.h"

struct ring_consumer {
	struct file_registry *registry;
	struct kernel_frames *kernel;
	struct spool_writer *spool;
	const char *const *probe_names;
	uint32_t records_left;				  // in this event loop iteration
	struct cached_thread *threads[THREAD_CACHE_SIZE]; // indexed by serial number
	struct code_record_cache code_cache;
	struct jit_symbolizer jit_symbolizer;
	struct kubelet_logs kubelet_logs;
	struct off_cpu_writer off_cpu;
	struct live_sets live_sets;
	struct resident_memory resident;
	const struct perf_counters *counters;
	struct allocation_tracker *allocations;
	struct buffer deferred; // scratch buffer for a sample being deferred
	struct spool_frame frames[KERNEL_FRAMES_MAX + USER_FRAMES_MAX];
};

void ring_consumer_init(struct ring_consumer *consumer, struct file_registry *registry,
			struct kernel_frames *kernel);

// A record_handler; `context` is the consumer. Returns -EAGAIN, which stops the drain, when
// `records_left` reaches 0.
int ring_consumer_handle_record(void *context, void *record, size_t size);

// Moves the loss and incident counters of BPF and the workers to the spool writer.
void ring_consumer_flush_counters(struct ring_consumer *consumer);
