// Flow control: retry backoff, the send rate and the request size limit. Times are on
// CLOCK_MONOTONIC.
#pragma once

#include "uploader/export/response.h"

struct backoff {
	size_t size_limit;	    // before compression; lowered by a receiver's size limit
	size_t accepted_size_limit; // `size_limit` at the last success
	size_t max_size_limit;	    // --max-request-size
	size_t burst_limit;	    // like `size_limit`, but lowered by a rate limit
	unsigned consecutive_successes;
	unsigned consecutive_failures;
	unsigned consecutive_throttles;	  // including unexplained errors, which may be a rate limit
	unsigned unexplained_error_count; // among those
	uint64_t not_before_ns;		  // of the retry after a failure

	// The pause after an accepted request. A rate limit doubles it, and a success shortens it.
	uint64_t pause_ns, paused_until_ns;
};

struct backoff backoff_init(size_t max_size_limit);

// Updates the limits and the times from the result of a request of `size` bytes.
void backoff_update(struct backoff *b, const struct export_result *result, size_t size,
		    uint64_t now_ns);

static inline size_t backoff_get_size_limit(const struct backoff *b)
{
	return MIN(b->size_limit, b->burst_limit);
}
