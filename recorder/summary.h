// The summary line that is printed at the end of a recording.
#pragma once

#include "recorder/spool/writer.h"

void summary_print(const struct spool_totals *totals, const char *spool, uint64_t elapsed_ns);
