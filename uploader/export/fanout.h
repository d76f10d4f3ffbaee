// Delivers one request as concurrent parts, with one profile in each.
//
// Pyroscope stores or refuses each profile of a request separately, and returns one error for all.
// Resending such a request would duplicate the stored profiles, whereas a part is atomic. The parts
// are concurrent because each response waits for a flush, which takes 0.5 s by default.
#pragma once

#include "uploader/export/batch.h"
#include "uploader/export/exporter.h"
#include "uploader/export/metrics.h"

// The state of the parts of one batch entry.
struct fanout_entry {
	size_t pending_part_count;
	bool has_accepted_part, has_refused_part;
	struct export_result refusal;
};

struct fanout {
	const struct batch *batch;
	struct otlp_writer *writer;
	otlp_part_vec parts;
	struct fanout_entry *entries;	 // parallel to batch->entries
	bool refuses_unexplained_errors; // for the parts of an entry that has an accepted part
};

// The results of the parts that were in flight together.
struct fanout_round {
	bool has_accepted_part, has_failed_part; // A failed part is still pending.
	struct export_result success, failure;
	size_t failed_size; // before compression
};

// Splits the request that has been added to `writer` from the entries of `batch`. `f` must be
// zero-initialized.
int fanout_init(struct fanout *f, const struct batch *batch, struct otlp_writer *writer);
void fanout_deinit(struct fanout *f);

// Sends up to `size_limit` bytes of each of the first HTTP_CONCURRENCY_MAX pending parts, and adds
// the requests to `counters`.
int fanout_send_round(struct fanout *f, struct exporter *exporter, size_t size_limit,
		      struct upload_counters *counters, struct fanout_round *ret);

bool fanout_has_pending_parts(const struct fanout *f);

// Returns whether an entry has both accepted and pending parts. Its progress cannot be persisted,
// so stopping now would duplicate the accepted parts later.
bool fanout_is_partly_accepted(const struct fanout *f);
