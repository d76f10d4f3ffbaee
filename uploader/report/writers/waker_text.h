// The part of `--format top` that pairs each waiting function with the function that woke it.
#pragma once

#include "uploader/report/model/report.h"

// Writes nothing if no sample has a waker. Returns 0 or -ENOMEM.
int report_write_wakers(const struct report *r, struct output *out);
