// Writes off-CPU samples with their wait labels and their wakers.
//
// A thread that polls a lock, as one waiter of a HotSpot monitor does, is woken by timers until the
// holder unlocks. So a futex wait that has timed out is delayed, and added to the wait that retries
// it with the same stack and futex. The waker of the last retry is then that of the entire wait.
#pragma once

#include "recorder/consumer/wait_labels.h"
#include "recorder/consumer/waker_cache.h"
#include "recorder/files/registry.h"

#define LABELS_MAX 64 // of a sample record

// The caller sets `registry`, and zeroes the other members.
struct off_cpu_writer {
	struct file_registry *registry;
	struct waker_cache wakers;
	size_t delayed_count;
	struct delayed_wait {
		struct saved_stack *stack; // in `wakers.stacks`; NULL in a free entry
		struct spool_thread *thread;
		struct wait_details details;
		uint64_t time_boot_ns, duration_ns;
	} delayed[THREAD_CACHE_SIZE]; // indexed like the consumer's threads
};

// `sample` is the converted `record`, and `details` its trailer. `sample.thread` must stay valid
// until off_cpu_writer_flush_thread().
void off_cpu_writer_add_sample(struct off_cpu_writer *w, const struct sample_record *record,
			       const struct wait_details *details, struct spool_sample sample);

// Writes the delayed wait, if any, of the threads whose cache index is that of `thread_serial`.
void off_cpu_writer_flush_thread(struct off_cpu_writer *w, uint32_t thread_serial);

// Writes the delayed waits that no longer expect a retry at `now_boot_ns`. UINT64_MAX writes all.
void off_cpu_writer_flush_expired(struct off_cpu_writer *w, uint64_t now_boot_ns);
