#include "tests/unit/unit.h"
#include "uploader/codec/otlp/otlp.h"
#include "uploader/codec/otlp/writer.h"
#include "uploader/codec/protobuf/gzip.h"
#include "uploader/export/backoff.h"
#include "uploader/export/pairs.h"

#define BYTES(literal) literal, sizeof(literal) - 1
#define GRPC "content-type: application/grpc\0"

static void test_grpc_reply_classification(void **state)
{
	static const struct {
		const char *name;
		int error, status;
		const char *headers;
		size_t headers_size;
		const char *body;
		size_t body_size;
		enum outcome expected_outcome;
		uint64_t expected_delay_ms;
	} cases[] = {
		{ "ok", 0, 200, BYTES(GRPC "grpc-status: 0"), BYTES("\0\0\0\0\0"),
		  OUTCOME_ACCEPTED },
		{ "partial", 0, 200, BYTES(GRPC "grpc-status: 0"), BYTES("\0\0\0\0\4\12\2\10\3"),
		  OUTCOME_PARTIAL },
		{ "no status", 0, 200, BYTES(GRPC), BYTES("\0\0\0\0\0"), OUTCOME_UNAVAILABLE },
		{ "reset", -ECONNRESET, 0, BYTES(""), BYTES(""), OUTCOME_UNAVAILABLE },
		{ "status, then reset", -ECONNRESET, 200, BYTES(GRPC "grpc-status: 8"), BYTES(""),
		  OUTCOME_THROTTLED },
		{ "size limit", 0, 200,
		  BYTES(GRPC "grpc-status: 8\0grpc-message: message larger than max"), BYTES(""),
		  OUTCOME_TOO_LARGE },
		{ "unknown code", 0, 200, BYTES(GRPC "Grpc-Status: 99"), BYTES(""),
		  OUTCOME_REFUSED },
		{ "retry in 2 s, unpadded", 0, 200,
		  BYTES(GRPC "grpc-status: 8\0grpc-status-details-bin: "
			     "Gh0KFS9nb29nbGUucnBjLlJldHJ5SW5mbxIECgIIAg"),
		  BYTES(""), OUTCOME_THROTTLED, 2000 },
		{ "a web server", 0, 200, BYTES(""), BYTES("hello"), OUTCOME_MISCONFIGURED },
		{ "a proxy's refusal", 0, 400, BYTES(""), BYTES(""), OUTCOME_MISCONFIGURED },
		{ "a proxy's outage", 0, 503, BYTES(""), BYTES(""), OUTCOME_UNAVAILABLE },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		_cleanup_(http_reply_deinit) struct http_reply reply = { cases[i].status };
		buffer_append(&reply.headers, cases[i].headers, cases[i].headers_size + 1);
		buffer_append(&reply.body, cases[i].body, cases[i].body_size);
		struct export_result result;
		response_classify_grpc(cases[i].error, &reply, &result);
		if (result.outcome != cases[i].expected_outcome ||
		    result.retry_after_ns != cases[i].expected_delay_ms * NS_PER_MS)
			fail_msg("%s: %s, %s", cases[i].name, outcome_name(result.outcome),
				 result.reason);
	}
}

static void test_retry_delay_grows_exponentially_to_its_maximum(void **state)
{
	struct backoff backoff = backoff_init(MIB);
	for (unsigned i = 0; i < 100; i++) {
		backoff_update(&backoff, &(struct export_result){ OUTCOME_UNAVAILABLE }, MIB, 0);
		uint64_t max_delay_ns = i < 7 ? (250 * NS_PER_MS) << i : 32 * NS_PER_S;
		assert_in_range(backoff.not_before_ns, max_delay_ns / 2, max_delay_ns);
	}
	assert_int_equal(backoff.size_limit, MIB);
	backoff_update(&backoff, &(struct export_result){ OUTCOME_ACCEPTED }, MIB, 0);
	backoff_update(&backoff, &(struct export_result){ OUTCOME_UNAVAILABLE }, MIB, 0);
	assert_in_range(backoff.not_before_ns, 1, 250 * NS_PER_MS);
}

static void test_rate_limits_do_not_count_as_unexplained_errors(void **state)
{
	struct backoff backoff = backoff_init(MIB);
	struct export_result unexplained = { OUTCOME_UNAVAILABLE, .is_unexplained = true };
	backoff_update(&backoff, &unexplained, MIB, 0);
	for (int i = 0; i < 20; i++)
		backoff_update(&backoff, &(struct export_result){ OUTCOME_THROTTLED }, MIB, 0);
	backoff_update(&backoff, &unexplained, MIB, 0);
	assert_int_equal(backoff.unexplained_error_count, 2);
	backoff_update(&backoff, &(struct export_result){ OUTCOME_ACCEPTED }, MIB, 0);
	assert_int_equal(backoff.unexplained_error_count, 0);
}

static void test_request_size_limit_shrinks_and_recovers(void **state)
{
	struct backoff backoff = backoff_init(MIB);
	struct export_result aborted = { OUTCOME_UNAVAILABLE, .may_be_too_large = true };
	for (int i = 0; i < 20; i++)
		backoff_update(&backoff, &aborted, backoff.size_limit, 0);
	assert_int_equal(backoff.size_limit, 32 * KIB);
	for (int i = 0; i < 1000; i++)
		backoff_update(&backoff, &(struct export_result){ OUTCOME_ACCEPTED },
			       backoff.size_limit, 0);
	assert_int_equal(backoff.size_limit, MIB);
}

// Simulates a token bucket, which refuses a request unless it has a token for each byte.
static void test_send_rate_converges_on_a_rate_limit(void **state)
{
	const uint64_t bytes_per_s = 200 * KIB, burst = 300 * KIB, duration_s = 600;
	struct backoff backoff = backoff_init(MIB);
	uint64_t now_ns = 0, tokens = burst, sent_bytes = 0, counts[OUTCOME_COUNT] = {};
	while (now_ns < duration_s * NS_PER_S) {
		size_t size = MIN(backoff_get_size_limit(&backoff), 400 * KIB);
		struct export_result result = { size <= tokens ? OUTCOME_ACCEPTED
							       : OUTCOME_THROTTLED };
		counts[result.outcome]++;
		if (result.outcome == OUTCOME_ACCEPTED) {
			tokens -= size;
			sent_bytes += size;
		}
		backoff_update(&backoff, &result, size, now_ns);
		uint64_t next_ns = MAX(MAX(backoff.not_before_ns, backoff.paused_until_ns),
				       now_ns + NS_PER_MS);
		tokens = MIN(tokens + (next_ns - now_ns) * bytes_per_s / NS_PER_S, burst);
		now_ns = next_ns;
	}
	assert_true(sent_bytes > bytes_per_s * duration_s / 2);
	assert_true(counts[OUTCOME_THROTTLED] < counts[OUTCOME_ACCEPTED]);

	for (int i = 0; i < 100; i++)
		backoff_update(&backoff, &(struct export_result){ OUTCOME_ACCEPTED }, MIB, 0);
	assert_int_equal(backoff.pause_ns, 0);
	assert_int_equal(backoff_get_size_limit(&backoff), MIB);
}

static void test_shifted_data_stays_in_the_window_during_a_slow_upload(void **state)
{
	const uint64_t hour_ns = 3600 * NS_PER_S, start_ns = 1000 * hour_ns;
	const uint64_t end_ns = start_ns + 24 * hour_ns;
	uint64_t now_ns = end_ns + 48 * hour_ns;
	struct otlp_time_shift shift;
	time_shift_init(&shift, start_ns, end_ns, hour_ns, now_ns);
	assert_int_equal(otlp_shift_time(&shift, end_ns), now_ns);
	for (uint64_t time_ns = start_ns; time_ns < end_ns; time_ns += hour_ns) {
		time_shift_keep_in_window(&shift, time_ns, hour_ns, now_ns);
		assert_true(otlp_shift_time(&shift, time_ns) >= now_ns - hour_ns / 4 * 3);
		assert_true(otlp_shift_time(&shift, end_ns) <= now_ns);
		now_ns += hour_ns / 6;
	}
}

static void test_header_file_accepts_bom_and_any_line_ending(void **state)
{
	static const char *const texts[] = {
		"a: 1\nb: x y",
		"\357\273\277a:1\r\n\r\nb = x y \r\n",
		"# note\ra=1\r\tb:\tx y\r",
	};
	for (size_t i = 0; i < ARRAY_SIZE(texts); i++) {
		_cleanup_(pairs_deinit) struct string_list pairs = {};
		size_t line;
		assert_int_equal(pairs_add_lines(&pairs, texts[i], &line), 0);
		assert_int_equal(pairs.count, 4);
		for (size_t n = 0; n < pairs.count; n++)
			assert_string_equal(pairs.items[n],
					    ((char *[]){ "a", "1", "b", "x y" })[n]);
		assert_int_equal(pairs_add_lines(&pairs, "a: 1\r\n\r\nb", &line), -EINVAL);
		assert_int_equal(line, 3);
	}
}

static void test_gzip_round_trip(void **state)
{
	uint64_t seed = 1;
	for (size_t size = 0; size < 2 * MIB; size = 3 * size + 1) {
		_cleanup_(buffer_deinit) struct buffer original = {}, compressed = {}, decoded = {};
		for (size_t i = 0; i < size; i++) // Random bytes maximize the output size.
			buffer_le(&original, random_next(&seed), 1);
		assert_int_equal(gzip_compress(original.data, size, &compressed), 0);
		assert_int_equal(gzip_compress(original.data, size, &compressed), 0);
		assert_int_equal(
			gzip_decompress(compressed.data, compressed.size, 2 * size, &decoded), 0);
		assert_int_equal(decoded.size, 2 * size);
		assert_int_equal(
			gzip_decompress(compressed.data, compressed.size - 1, GIB, &decoded),
			-EBADMSG);
		if (!size)
			continue;
		assert_memory_equal(decoded.data + size, original.data, size);
		assert_int_equal(gzip_decompress(compressed.data, compressed.size, size, &decoded),
				 -EFBIG);
	}
}

// Adds samples of every kind, with stacks that share prefixes, some of them truncated.
static void fill_random_profile(struct profile *p, uint64_t seed)
{
	p->keep_events = true;
	for (uint64_t time = 1; time <= 400; time++) {
		uint32_t stack = random_next(&seed) % p->stacks.count;
		for (uint64_t extra_frames = random_next(&seed) % 4; extra_frames--;) {
			uint64_t address = 1 + random_next(&seed) % 300;
			stack = profile_add_stack(
				p, stack, profile_add_location(p, 0, address, FRAME_GO, NULL, 0));
		}
		struct sample sample = { stack, .count = 1, .value = 1000 };
		sample.process = profile_add_process(p, &(struct process){ .pid = 1 + time % 7 });
		sample.kind = random_next(&seed) % SAMPLE_KIND_COUNT;
		sample.truncated = random_next(&seed) % 2 ? 0 : random_next(&seed) % 3;
		struct event event = { time, 1000, profile_add_sample(p, &sample) };
		assert_int_equal(vec_push(&p->events, event), 0);
	}
}

static uint64_t hash_event(const struct profile *p, const struct event *event)
{
	const struct sample *s = &p->samples.items[event->sample];
	uint64_t hash = (p->processes.items[s->process].pid * 16 + s->kind) * 16 + s->truncated;
	for (uint32_t node = s->stack; node; node = p->stacks.items[node].caller)
		hash = hash * 1009 + p->locations.items[p->stacks.items[node].location].address;
	return hash;
}

static void test_split_requests_respect_size_limit_and_preserve_samples(void **state)
{
	const struct otlp_options options = { .ids = true };
	_cleanup_(otlp_writer_freep) struct otlp_writer *w = NULL;
	assert_int_equal(otlp_writer_new(&options, &w), 0);
	for (uint64_t seed = 0; seed < 40; seed++) {
		_cleanup_(profile_freep) struct profile *p = NULL, *decoded = NULL;
		_cleanup_vec_ otlp_point_vec points = {};
		assert_int_equal(profile_new(&p) ?: profile_new(&decoded), 0);
		fill_random_profile(p, seed);
		decoded->keep_events = true;
		assert_int_equal(otlp_collect_points(p, true, &points), 0);
		struct otlp_window window = otlp_make_window(p, &points);

		for (size_t done = 0, limit = 10 * seed * seed; done < points.count;) {
			_cleanup_(buffer_deinit) struct buffer request = {};
			otlp_writer_start(w, p, limit);
			size_t added = otlp_writer_add(w, &window, done, points.count);
			assert_int_equal(otlp_writer_finish(w, &request), 0);
			assert_true(added == 1 || (added && request.size <= limit));
			assert_int_equal(otlp_read(decoded, request.data, request.size, NULL, ""),
					 0);
			done += added;
		}
		assert_int_equal(decoded->events.count, p->events.count);
		vec_foreach(event, &decoded->events)
			assert_int_equal(hash_event(decoded, event),
					 hash_event(p, &p->events.items[event->time_unix_ns - 1]));
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_grpc_reply_classification),
		cmocka_unit_test(test_retry_delay_grows_exponentially_to_its_maximum),
		cmocka_unit_test(test_rate_limits_do_not_count_as_unexplained_errors),
		cmocka_unit_test(test_request_size_limit_shrinks_and_recovers),
		cmocka_unit_test(test_send_rate_converges_on_a_rate_limit),
		cmocka_unit_test(test_shifted_data_stays_in_the_window_during_a_slow_upload),
		cmocka_unit_test(test_header_file_accepts_bom_and_any_line_ending),
		cmocka_unit_test(test_gzip_round_trip),
		cmocka_unit_test(test_split_requests_respect_size_limit_and_preserve_samples),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
