#include "recorder/spool/metrics.h"

#include "format/metrics.h"

#define PREFIX "bobbin_recorder_"

static void append_counter_by_reason(struct buffer *text, const char *name, const char *help,
				     const char *(*reason_name)(unsigned), const uint64_t *counts,
				     size_t count)
{
	metrics_declare(text, name, "counter", help);
	for (unsigned reason = 0; reason < count; reason++)
		if (*reason_name(reason))
			metrics_value(text, name, "reason", reason_name(reason), counts[reason]);
}

int spool_metrics_publish(const struct spool_totals *totals, uint64_t max_bytes, int dir_fd,
			  const char *path, mode_t mode)
{
	_cleanup_(buffer_deinit) struct buffer text = {};
	metrics_single(&text, PREFIX "samples_total", "counter", "Samples written to the spool.",
		       totals->samples);
	append_counter_by_reason(&text, PREFIX "lost_samples_total",
				 "Samples that were not written, or were deleted before delivery.",
				 loss_name, totals->lost, LOSS_COUNT);
	append_counter_by_reason(&text, PREFIX "truncated_samples_total",
				 "Samples with a truncated stack.", truncation_name,
				 totals->truncated, TRUNCATION_COUNT);
	append_counter_by_reason(&text, PREFIX "incidents_total",
				 "Failures that did not lose a sample.", incident_name,
				 totals->incidents, INCIDENT_COUNT);
	metrics_single(&text, PREFIX "segment_bytes_total", "counter", "Bytes of segments written.",
		       totals->segment_bytes);
	metrics_single(&text, PREFIX "failed_syncs_total", "counter", "Failed fdatasync requests.",
		       totals->failed_syncs);
	metrics_single(&text, PREFIX "object_bytes", "gauge", "Bytes of bundles in the spool.",
		       totals->object_bytes);
	metrics_single(&text, PREFIX "budget_bytes", "gauge", "Size limit of the spool.",
		       max_bytes);
	return metrics_publish(&text, dir_fd, path, mode);
}
