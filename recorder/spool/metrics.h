// The recorder's Prometheus text file.
#pragma once

#include "recorder/spool/writer.h"

int spool_metrics_publish(const struct spool_totals *totals, uint64_t max_bytes, int dir_fd,
			  const char *path, mode_t mode);
