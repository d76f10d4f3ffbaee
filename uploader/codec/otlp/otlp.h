// OTLP files: one export request of profiles, schema 1.10 and later.
#pragma once

#include "uploader/profile/profile.h"

// Appends all of `p` as one uncompressed request, with process and thread IDs. Load `p` with
// `keep_events`: samples without events are written as untimed totals, which some receivers ignore.
// Events of samples with a count of 0 are omitted. -ENODATA: no samples. -EFBIG: over protobuf's
// limit of 2 GiB.
int otlp_write(const struct profile *p, struct buffer *out);

// Adds the samples of an uncompressed request that are in `range`, which may be NULL. Returns
// -EMEDIUMTYPE, without logging or modifying `p`, if `bytes` is not OTLP. Other errors are logged
// with `name`.
int otlp_read(struct profile *p, const void *bytes, size_t size, const struct time_range *range,
	      const char *name);
