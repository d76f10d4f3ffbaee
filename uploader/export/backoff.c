#include "uploader/export/backoff.h"

#include <sys/random.h>

#define FIRST_DELAY_NS (250 * NS_PER_MS)
#define EXPONENT_MAX 7 // to 32 s
#define RETRY_AFTER_MAX_NS (3600 * NS_PER_S)
#define GROWTH_INTERVAL 64 // consecutive accepted requests after which the size limit doubles

// A failure that only suggests an oversized request does not lower the limit below this.
#define SPECULATIVE_LIMIT_MIN (32 * KIB)

// A rate limit passes within seconds, and a long delay would leave its capacity unused.
#define THROTTLED_EXPONENT_MAX 4 // to 4 s
#define PAUSE_MIN_NS (20 * NS_PER_MS)
#define PAUSE_MAX_NS (4 * NS_PER_S)

// A token bucket never admits a request that exceeds its burst size. So from this many consecutive
// rate limit errors on, each halves the request.
#define THROTTLES_BEFORE_SHRINKING 3
#define BURST_LIMIT_MIN (4 * KIB)

struct backoff backoff_init(size_t max_size_limit)
{
	return (struct backoff){ .size_limit = max_size_limit,
				 .accepted_size_limit = max_size_limit,
				 .max_size_limit = max_size_limit,
				 .burst_limit = max_size_limit };
}

// Exponential backoff with jitter: 50% to 100% of the nominal delay, so that many uploaders do not
// retry simultaneously.
static uint64_t compute_delay_ns(unsigned exponent)
{
	uint64_t half = (FIRST_DELAY_NS / 2) << exponent, jitter = 0;
	if (getrandom(&jitter, sizeof(jitter), GRND_NONBLOCK) < 0)
		return half;
	return half + jitter % half;
}

static void record_failure(struct backoff *b, const struct export_result *result, uint64_t now_ns)
{
	uint64_t retry_after_ns = MIN(result->retry_after_ns, RETRY_AFTER_MAX_NS);
	unsigned exponent_max =
		result->outcome == OUTCOME_THROTTLED ? THROTTLED_EXPONENT_MAX : EXPONENT_MAX;
	uint64_t delay_ns = compute_delay_ns(MIN(b->consecutive_failures, exponent_max));
	b->consecutive_failures++;
	b->not_before_ns = now_ns + MAX(retry_after_ns, delay_ns);
}

static void decrease_rate(struct backoff *b, const struct export_result *result, size_t size)
{
	if (b->consecutive_throttles == 1)
		b->pause_ns = MIN(MAX(2 * b->pause_ns, PAUSE_MIN_NS), PAUSE_MAX_NS);
	// With a retry delay, the receiver has stated that waiting is sufficient.
	if (b->consecutive_throttles >= THROTTLES_BEFORE_SHRINKING && !result->retry_after_ns)
		b->burst_limit = MAX(MIN(size, b->burst_limit) / 2, BURST_LIMIT_MIN);
}

static void increase_rate(struct backoff *b, uint64_t now_ns)
{
	b->paused_until_ns = now_ns + b->pause_ns;
	b->pause_ns = b->pause_ns < NS_PER_MS ? 0 : b->pause_ns - b->pause_ns / 6;
	b->burst_limit = MIN(b->burst_limit + b->burst_limit / 16, b->max_size_limit);
}

void backoff_update(struct backoff *b, const struct export_result *result, size_t size,
		    uint64_t now_ns)
{
	b->consecutive_successes =
		result->outcome == OUTCOME_ACCEPTED ? b->consecutive_successes + 1 : 0;
	b->consecutive_throttles = result->outcome == OUTCOME_THROTTLED || result->is_unexplained
					   ? b->consecutive_throttles + 1
					   : 0;
	b->unexplained_error_count =
		b->consecutive_throttles ? b->unexplained_error_count + result->is_unexplained : 0;
	if (b->consecutive_throttles)
		decrease_rate(b, result, size);
	switch (result->outcome) {
	case OUTCOME_THROTTLED:
	case OUTCOME_UNAVAILABLE:
	case OUTCOME_MISCONFIGURED:
		if (result->may_be_too_large && size / 2 >= SPECULATIVE_LIMIT_MIN)
			b->size_limit = size / 2;
		record_failure(b, result, now_ns);
		return;
	case OUTCOME_TOO_LARGE:
		b->size_limit = size / 2;
		break;
	case OUTCOME_ACCEPTED:
		increase_rate(b, now_ns);
		b->accepted_size_limit = b->size_limit;
		// The receiver's limit may have been raised, or the failures were an outage.
		if (b->consecutive_successes % GROWTH_INTERVAL == 0)
			b->size_limit = MIN(2 * b->size_limit, b->max_size_limit);
		break;
	default:
		b->size_limit = b->accepted_size_limit;
	}
	b->consecutive_failures = 0;
}
