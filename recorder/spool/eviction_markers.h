// The recorder's side of format/eviction.h: tracks each marker from the eviction until a written
// block includes its count.
#pragma once

#include "format/claim.h"
#include "format/eviction.h"

struct pending_marker {
	struct eviction eviction;
	uint64_t writer_sequence; // the segment whose in-flight block includes the count, or 0
};

struct eviction_markers {
	struct pending_marker *items;
	size_t count, capacity;
};

// Replaces the claimed segment with a marker for `sample_count` samples, or deletes it if that is
// 0.
int eviction_markers_add(struct eviction_markers *markers, struct claim *claim,
			 uint64_t sample_count);

// On allocation failure, the remaining markers stay in `from`.
void eviction_markers_move(struct eviction_markers *from, struct eviction_markers *to);

// Assigns all unassigned markers to the block that is about to extend segment `sequence` to
// `segment_size` bytes.
void eviction_markers_begin_block(struct eviction_markers *markers, const struct spool *spool,
				  uint64_t sequence, uint64_t segment_size);

// Deletes the markers of segment `sequence` if its block was `written`, and otherwise unassigns
// them. A `sequence` of 0 selects the unassigned markers.
void eviction_markers_end_block(struct eviction_markers *markers, const struct spool *spool,
				uint64_t sequence, bool written);
