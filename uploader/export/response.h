// Classifies a receiver's response according to the OTLP specification.
//
// The specification would also drop the data after an authentication or URL error. Here that is a
// separate outcome, OUTCOME_MISCONFIGURED, because the data can be sent once the setting is fixed.
// Likewise, an error message that names a rate limit overrides a permanent status, and a server
// error is permanent only if its message blames the data.
#pragma once

#include "format/frame_type.h"
#include "uploader/http/client.h"

#define OUTCOMES(X)                                  \
	X(OUTCOME_ACCEPTED, 0, "accepted")           \
	X(OUTCOME_PARTIAL, 1, "partly_refused")      \
	X(OUTCOME_REFUSED, 2, "refused")             \
	X(OUTCOME_TOO_LARGE, 3, "too_large")         \
	X(OUTCOME_UNAVAILABLE, 4, "unavailable")     \
	X(OUTCOME_MISCONFIGURED, 5, "misconfigured") \
	X(OUTCOME_THROTTLED, 6, "throttled")

enum outcome {
	OUTCOMES(LIST_CONSTANT) OUTCOME_COUNT
};
DEFINE_NAMES(outcome_name, OUTCOMES)

// Returns whether the same request may succeed later.
static inline bool outcome_is_transient(enum outcome outcome)
{
	return outcome == OUTCOME_UNAVAILABLE || outcome == OUTCOME_MISCONFIGURED ||
	       outcome == OUTCOME_THROTTLED;
}

struct export_result {
	enum outcome outcome;
	uint64_t retry_after_ns;
	uint64_t throttled_profile_count; // with OUTCOME_PARTIAL: those that a rate limit refused
	bool may_be_too_large;		  // the transfer was aborted, as some size limits do
	// With OUTCOME_UNAVAILABLE: the cause may be an outage, a rate limit or the request's data.
	bool is_unexplained;
	char reason[1024]; // arbitrary bytes; with OUTCOME_ACCEPTED, a warning or empty
	const char *hint;  // or NULL
};

// `error` is what http_send() returned.
void response_classify_http(int error, const struct http_reply *reply, struct export_result *ret);
void response_classify_grpc(int error, const struct http_reply *reply, struct export_result *ret);
