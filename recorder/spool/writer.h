// Spool writer: writes samples to segment files, and keeps the spool within its budget.
//
// A segment is appended to under open/ and flushed every second. After 10 s, once all its files are
// resolved, it is synced and renamed into ready/. A crash loses at most the samples since the last
// flush.
//
// Sampling never blocks on the disk: samples that cannot be written are dropped and counted. Not
// thread-safe; the event loop owns it.
#pragma once

#include <sys/types.h>

#include "format/segment.h"

struct async_io_request;
struct spool_writer;

// A file that frames reference. The caller owns it, and keeps it alive while `reference_count` is
// not 0.
struct spool_file {
	struct segment_file metadata;

	// The caller sets this, then calls spool_writer_resolve_file(). While it is false, segments
	// that reference the file stay in open/, up to a timeout.
	bool resolved;

	// Managed by the writer; must be zero-initialized.
	uint32_t reference_count; // from unsealed segments, deferred samples and saved stacks
	uint32_t index;
	uint64_t sequence;
};

// A sampled thread. The writer retains no pointer to it.
struct spool_thread {
	struct segment_process process;
	uint32_t tid;
	const char *name;

	// Managed by the writer; must be zero-initialized.
	uint32_t index;
	uint64_t sequence;
};

// A runtime's code record. The writer retains no pointer to it.
struct spool_code {
	const uint8_t *bytes;
	uint32_t size;

	// Managed by the writer; must be zero-initialized.
	uint32_t index;
	uint64_t sequence;
};

struct spool_frame {
	struct spool_file *file;
	uint32_t file_off;
	uint16_t type; // enum frame_type

	// For a runtime frame, whose `file_off` is a position in `code`. Code records that reuse a
	// `code` pointer within one segment must have different generations.
	uint16_t code_generation;
	struct spool_code *code;
};

struct spool_sample {
	enum sample_kind kind;
	enum truncation truncated;
	uint64_t time_boot_ns; // CLOCK_BOOTTIME
	uint64_t value;	       // see struct segment_sample
	struct spool_thread *thread;
	const struct spool_frame *frames; // leaf first
	size_t frame_count;
	const struct segment_label *labels;
	size_t label_count;
	uint32_t extra_count; // see struct segment_sample

	// Of an off-CPU sample, or NULL. Only its frames, `truncated` and `waker_type` are used.
	const struct spool_sample *waker;
	enum waker_type waker_type;
};

struct spool_options {
	const char *path;   // created if missing
	uint64_t max_bytes; // 0: the default
	uint64_t period_ns;
	uid_t owner; // of all created files; -1: the recorder's user
	gid_t group; // -1: the recorder's group
	struct segment_host host;
	const char *metrics_path; // NULL: recorder.prom in the spool

	// Replacements for tests; NULL selects the real clock and I/O. See async_io.h.
	uint64_t (*clock)(clockid_t clock);
	int (*io_backend)(const struct async_io_request *request);
};

struct spool_totals {
	uint64_t samples; // written
	uint64_t lost[LOSS_COUNT];
	uint64_t incidents[INCIDENT_COUNT];
	uint64_t truncated[TRUNCATION_COUNT];
	uint64_t segment_bytes, object_bytes;
	uint64_t failed_syncs;
	uint64_t earlier_segments; // that the spool held at the start
};

// The strings in `options` must outlive the writer, and only the creating thread may use it. Locks
// the spool, seals segments that an earlier run left in open/, and sets up the restricted io_uring.
// Starts no thread and submits no I/O, so capabilities can be dropped afterwards. Logs its own
// errors, with hints.
int spool_writer_new(const struct spool_options *options, struct spool_writer **ret);
void spool_writer_free(struct spool_writer *w);
DEFINE_CLEANUP(struct spool_writer *, spool_writer_free)

// Call it when sampling starts. Until spool_writer_finish(), the spool then shows the recording as
// interrupted if the process ends.
void spool_writer_mark_running(struct spool_writer *w);

// Cannot fail: a sample that is not written is counted as lost. Clears `resolved` in any frame's
// file whose bundle has been evicted.
void spool_writer_add_sample(struct spool_writer *w, const struct spool_sample *sample);

// Like spool_writer_add_sample(), but all `count` samples go into one block, as a snapshot's must.
void spool_writer_add_samples(struct spool_writer *w, const struct spool_sample *samples,
			      size_t count);

void spool_writer_count_lost(struct spool_writer *w, enum loss reason, uint64_t samples);
void spool_writer_count_incident(struct spool_writer *w, enum incident incident, uint64_t count);
void spool_writer_resolve_file(struct spool_writer *w, struct spool_file *file);

// Segments cover only the time between these two calls, and not the recorder's startup or shutdown.
// Samples that were taken in that time may be added later.
void spool_writer_mark_start(struct spool_writer *w);
void spool_writer_mark_end(struct spool_writer *w);

// Flushes, seals and evicts segments. Call it once per second, after draining the ring. With
// io_uring, it never blocks on a write or sync.
void spool_writer_tick(struct spool_writer *w);

// Seals all segments and waits for their I/O. Unresolved files are written as BUNDLE_UNFINISHED.
int spool_writer_finish(struct spool_writer *w);

// Returns the sequence number of the newest segment.
uint64_t spool_writer_get_sequence(const struct spool_writer *w);

const struct spool_totals *spool_writer_get_totals(const struct spool_writer *w);

// The spool_bundle_*() functions are thread-safe, and may block.
struct spool_bundle {
	int fd; // empty and writable, for an examiner
	uint64_t reserved_bytes;
	char name[64];
};

// Returns BUNDLE_FULL or BUNDLE_NAMES if the spool has bundle `id`, and retains it at least until
// the next segment is sealed. Otherwise returns BUNDLE_UNFINISHED.
enum bundle_state spool_bundle_find(struct spool_writer *w, const struct content_id *id);

// Like spool_bundle_find(), but also reads the bundle. Returns whether it is present and intact.
bool spool_bundle_is_intact(struct spool_writer *w, const struct content_id *id);

// Reserves `bytes` and creates a temporary file. -ENOSPC: over budget. The limit is lower for
// BUNDLE_FULL, so that debug data never displaces symbol names or samples.
int spool_bundle_begin(struct spool_writer *w, enum bundle_state kind, uint64_t bytes,
		       struct spool_bundle *ret);

// Publishes `bundle` as objects/<id>, replacing an existing one unless that has more debug data, or
// discards it if `id` is NULL.
int spool_bundle_end(struct spool_writer *w, struct spool_bundle *bundle, enum bundle_state kind,
		     const struct content_id *id);
