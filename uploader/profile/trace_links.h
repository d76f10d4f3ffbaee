// Links from samples to traces.
//
// A link is stored as two labels with these keys and lower-case hex values, so it is merged,
// filtered and grouped like any label. Only OTLP and JSON output have dedicated fields for it.
#pragma once

#include "uploader/profile/profile.h"

#define LABEL_TRACE_ID "trace_id"
#define LABEL_SPAN_ID "span_id"

// An unknown ID is all zeros.
struct trace_link {
	uint8_t trace_id[16], span_id[8];
};

// Parses 32 hex digits, the 16 of a 64-bit ID, or a W3C traceparent. Ignores letter case, dashes,
// whitespace and "0x".
bool trace_id_parse(const char *text, struct trace_link *ret);

// Like profile_add_labels(), but first normalizes trace and span IDs that use other keys or
// encodings. The IDs of `link`, which may be NULL, override them.
uint32_t profile_add_linked_labels(struct profile *p, label_vec *labels,
				   const struct trace_link *link);

// Returns whether the label set `labels` has a trace ID or a span ID.
bool profile_get_link(const struct profile *p, uint32_t labels, struct trace_link *ret);

// Returns whether `label` identifies a trace or a span, and so has a distinct value for nearly
// every request.
bool label_is_link(const struct profile *p, struct label label);
