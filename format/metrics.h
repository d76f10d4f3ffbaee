// Counters as a Prometheus text file, which node_exporter's textfile collector can serve.
//
//	metrics_declare(&text, "bobbin_x_total", "counter", "What it counts.");
//	metrics_value(&text, "bobbin_x_total", "reason", "evicted", 3);
//
// Names, labels and help text are compile-time constants, so nothing is escaped.
#pragma once

#include <sys/types.h>

#include "common/buffer.h"

void metrics_declare(struct buffer *text, const char *name, const char *type, const char *help);

// `label` may be NULL.
void metrics_value(struct buffer *text, const char *name, const char *label,
		   const char *label_value, uint64_t value);

// Declares a metric without labels, and writes its value.
void metrics_single(struct buffer *text, const char *name, const char *type, const char *help,
		    uint64_t value);

// Replaces the file atomically, so that a reader never sees a partial one.
int metrics_publish(const struct buffer *text, int dir_fd, const char *path, mode_t mode);
