// Sends batches: symbolizes them, splits them into requests, and handles each response.
//
// One request is in flight at a time, and its result is persisted in the spool before the next is
// sent. After a crash, only that request can be delivered twice. For some receivers a
// request consists of several parts (fanout.h).
#pragma once

#include "common/progress.h"
#include "uploader/export/backoff.h"
#include "uploader/export/batch.h"
#include "uploader/export/deferral.h"
#include "uploader/export/exporter.h"
#include "uploader/export/metrics.h"
#include "uploader/export/receiver.h"
#include "uploader/export/shutdown.h"
#include "uploader/symbolizer/symbolizer.h"

struct upload_settings {
	struct destination destination;
	struct receiver receiver; // without a name: identify it
	struct otlp_options otlp;
	struct symbolizer_options symbols;
	uint64_t request_size;
	uint64_t retry_timeout_ns; // how long sender_deliver() retries; 0: no retries
	uint64_t backlog_rate;	   // samples per second; 0: no limit
	const char *metrics_path;
	mode_t metrics_mode;
	bool keep, dry_run, cpu_only;
};

struct sender {
	const struct upload_settings *settings;
	struct shutdown_monitor *shutdown_monitor;
	struct batch batch;
	struct upload_counters counters, published;
	struct progress progress;
	struct backoff backoff;
	struct deferral kind_deferral;	  // of all samples but CPU samples
	struct deferral segment_deferral; // of the segments that got unexplained errors
	unsigned consecutive_deferred_segments;
	uint64_t backlog_not_before_ns; // CLOCK_MONOTONIC

	struct symbolizer *symbolizer;
	struct otlp_writer *writer;
	struct exporter exporter;
	struct buffer request;
	struct export_body body;
	struct receiver receiver;
	bool is_receiver_identified, is_receiver_unreachable;
	struct otlp_options otlp; // of `settings`, adapted to the receiver
	bool shifts_to_now;
	uint64_t input_start_unix_ns, input_end_unix_ns;
	bool one_segment_per_request; // set to find which segment caused a rejection
	unsigned consecutive_rejections;
	uint64_t failing_since_ns, last_warning_ns, last_metrics_ns;
	bool warned_index_window, metrics_failed, is_memory_released;
};

// `s` must be zero-initialized. All these functions log their errors.
int sender_init(struct sender *s, const struct upload_settings *settings,
		struct shutdown_monitor *shutdown_monitor);
void sender_deinit(struct sender *s);

// Dates all data, which lies between the two times, so that it ends now (time_shift.h).
void sender_shift_to_now(struct sender *s, uint64_t start_unix_ns, uint64_t end_unix_ns);

// Delivers or rejects every entry of s->batch, and clears the batch. Symbols come from the bundles
// of `input`, which may be NULL.
//   -EAGAIN       the receiver is unavailable
//   -EKEYREJECTED the endpoint or the credentials are wrong
//   -EINTR        shutdown was requested
// After these errors, as after a deferral, unsent entries stay in their queue.
int sender_deliver(struct sender *s, struct input *input);

// Like sender_deliver(), and sets s->backlog_not_before_ns to enforce the backlog rate.
int sender_deliver_backlog(struct sender *s, struct input *input);

// Returns -EAGAIN if --once or a replay has left deferred samples unsent.
static inline int sender_check_deferred(const struct sender *s)
{
	return MAX(s->kind_deferral.until_ns, s->segment_deferral.until_ns) == DEFERRED_FOREVER
		       ? -EAGAIN
		       : 0;
}

static inline bool sender_has_deferred_segment(const struct sender *s, uint64_t sequence)
{
	return deferral_has_segment(&s->kind_deferral, sequence) ||
	       deferral_has_segment(&s->segment_deferral, sequence);
}

bool sender_backlog_batch_is_full(const struct sender *s);

// Counts `samples` as rejected. If `claim` holds a segment, moves it to rejected/.
int sender_reject(struct sender *s, const char *name, struct claim *claim, uint64_t samples,
		  const char *reason);

// Returns the memory of past batches to the system, except for cached symbolization results.
int sender_release_memory(struct sender *s);

// Writes the metrics file if the counters have changed; without `force`, at most once per second.
void sender_publish_metrics(struct sender *s, bool force);
