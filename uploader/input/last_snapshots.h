// Selects the last snapshot of each process and kind, from segments that arrive in any order.
//
// A segment stays in memory while it has a non-empty snapshot that is the last one so far.
#pragma once

#include "common/interner.h"
#include "format/segment.h"
#include "uploader/profile/time_range.h"

// The processes that the OOM killer ended.
struct oom_kills {
	uint32_t count;
	// Of the most recent one.
	uint32_t pid;
	char name[32];
	uint64_t time_unix_ns, resident_bytes;
};

// The caller sets `range`, and zeroes the other members.
struct last_snapshots {
	struct time_range range;
	struct oom_kills oom_kills;

	struct interner keys;
	VEC(struct last_snapshot) snapshots; // by id in `keys`
	VEC(struct retained_segment *) segments;
};

void last_snapshots_deinit(struct last_snapshots *l);

// Removes the snapshots from `segment`. Returns 0 or -ENOMEM. After a success, pass the segment to
// last_snapshots_adopt() before the next call.
int last_snapshots_extract(struct last_snapshots *l, struct segment *segment);

// Takes ownership of `*segment` if a snapshot needs it.
void last_snapshots_adopt(struct last_snapshots *l, struct segment **segment);

// Returns the bit mask of the sample kinds that have last snapshots, but only empty ones.
unsigned last_snapshots_get_empty_kinds(const struct last_snapshots *l);

// Returns the retained segment at `index`, with only its last snapshots and without counters, or
// NULL after the last. Call it once for each index, after all segments have been added.
const struct segment *last_snapshots_get_segment(struct last_snapshots *l, size_t index);
