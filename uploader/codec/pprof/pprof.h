// Reads and writes pprof files.
#pragma once

#include "uploader/profile/profile.h"
#include "uploader/profile/time_range.h"

// Appends all of `p`, compressed with gzip.
int pprof_write(const struct profile *p, struct buffer *out);

// Adds the samples of an uncompressed file, unless its time range is outside `range`, which may be
// NULL. Its mappings become ADDRESS_FOREIGN, and its symbols are preserved. Returns -EMEDIUMTYPE,
// without logging or modifying `p`, if `bytes` is not pprof. Other errors are logged with `name`.
int pprof_read(struct profile *p, const void *bytes, size_t size, const struct time_range *range,
	       const char *name);
