// Clips a segment to a time range.
#pragma once

#include "format/spool.h"
#include "uploader/profile/time_range.h"

// Encodes the samples in `range`, the entries that they reference, and all the segment's counters,
// which have no timestamps. Updates `entry` to describe the result.
int trim_segment(const struct segment *s, const struct time_range *range, struct spool_entry *entry,
		 struct buffer *out);
