// A batch: segments that are symbolized and sent together.
//
// The profile is reused across batches, so that recurring frames are symbolized once. It is reset
// when it reaches its memory limit, and when the sender becomes idle.
#pragma once

#include "format/claim.h"
#include "uploader/codec/otlp/writer.h"

// One segment, or one pprof or OTLP file. Its points are sent in order, so the index `done`
// describes its progress, and is persisted in the segment's file name.
struct batch_entry {
	struct claim claim; // zeroed unless the entry is in a spool's queue
	char name[256];
	struct otlp_window window; // owns the points
	size_t done;
	size_t in_flight_count; // points in the request in flight
	bool is_finished;	// delivered or rejected
};

// Initialize by zeroing the struct and calling batch_clear().
struct batch {
	struct profile *profile;
	VEC(struct batch_entry) entries;
	size_t point_count;
};

void batch_deinit(struct batch *b);

// Removes all entries and releases their claims. With `reset_profile`, also replaces the profile
// with an empty one.
int batch_clear(struct batch *b, bool reset_profile);

bool batch_is_full(const struct batch *b);

// On success the batch owns `claim`. Both `claim` and `range` may be NULL.
int batch_add_segment(struct batch *b, const char *name, const struct claim *claim,
		      const struct segment *segment, const struct time_range *range);

// Loads a pprof or OTLP file into a batch whose profile has just been reset. Logs its errors.
int batch_add_file(struct batch *b, const char *path, const struct time_range *range);

// Returns the number of samples in the points [first, end) of `entry`.
uint64_t batch_entry_count_samples(const struct batch_entry *entry, size_t first, size_t end);
