// Counts the samples of blocks whose headers are destroyed, when no later header has the total.
#pragma once

#include "format/block.h"

// Returns the number of samples and losses in those payloads in `garbage` that continue a segment
// after its first `samples_before` samples. `start_unix_ns` is the segment's start time, or 0 if
// unknown. Only counts are recovered, because the payloads' checksums were in the headers.
uint64_t salvage_count(struct cursor garbage, uint64_t start_unix_ns, uint64_t samples_before);
