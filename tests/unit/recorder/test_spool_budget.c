// The spool's disk budget, and eviction while an uploader claims and moves segments.
#include "format/block.h"
#include "format/eviction.h"
#include "tests/unit/recorder/spool_fixture.h"

#define BUDGET (256 * KIB)

static uint64_t footprint;

static int add_footprint(const char *path, const struct stat *st, int type, struct FTW *position)
{
	if (type == FTW_F && position->level > 1)
		footprint += roundup(st->st_size, 4 * KIB);
	return 0;
}

static uint64_t measure_spool_bytes(void)
{
	footprint = 0;
	assert_int_equal(nftw(fixture.path, add_footprint, 8, FTW_PHYS), 0);
	return footprint;
}

static void run_within_budget(int seconds)
{
	while (seconds--) {
		run_for_seconds(1, 20);
		assert_true(measure_spool_bytes() <= BUDGET);
	}
}

static struct spool *open_spool(void)
{
	struct spool *spool = NULL;
	assert_int_equal(spool_open(fixture.path, &spool), 0);
	return spool;
}

static struct claim claim_ready_segment(const struct spool *spool, size_t index)
{
	_cleanup_vec_ struct spool_entries list = {};
	struct claim claim = {};
	assert_int_equal(spool_list(spool, SPOOL_READY, &list), 0);
	assert_true(index < list.count && claim_take(spool, &list.items[index], &claim) == 0);
	return claim;
}

static int add_bundle(uint8_t tag, enum bundle_state kind, size_t size)
{
	struct spool_bundle bundle;
	int r = spool_bundle_begin(fixture.writer, kind, size, &bundle);
	if (r < 0)
		return r;
	assert_int_equal(ftruncate(bundle.fd, size), 0);
	return spool_bundle_end(fixture.writer, &bundle, kind, &(struct content_id){ { tag } });
}

static bool has_bundle(const struct spool *spool, uint8_t tag)
{
	struct spool_name name = spool_bundle_name(&(struct content_id){ { tag } });
	return faccessat(spool->area_fds[SPOOL_OBJECTS], name.text, F_OK, 0) == 0;
}

static void test_oldest_segments_are_evicted_and_counted(void **state)
{
	for (int run = 0; run < 3; run++) {
		start_writer(write_without_sync, BUDGET);
		run_within_budget(400);
		struct read_totals totals = finish_and_read_spool();
		assert_true(totals.lost[LOST_EVICTED] > 0 && !totals.lost[LOST_DISK_FULL]);
		assert_true(measure_spool_bytes() > BUDGET * 3 / 4);

		// The remaining samples are the newest ones, without a gap.
		_cleanup_(segment_freep) struct segment *oldest = read_segment(0);
		uint64_t first_serial = UINT64_MAX;
		vec_foreach(sample, &oldest->samples)
			first_serial = MIN(first_serial, sample->value);
		assert_int_equal(first_serial,
				 fixture.submitted - totals.samples - totals.lost[LOST_RING_FULL]);
	}
}

static bool io_hangs, io_writes_while_hung;

// While `io_hangs` is set, no request completes, although its write may take effect.
static int write_without_completion(const struct async_io_request *request)
{
	int result = !io_hangs || io_writes_while_hung ? write_without_sync(request) : 0;
	return io_hangs ? -EINPROGRESS : result;
}

static void test_eviction_count_survives_a_crash(void **state)
{
	enum {
		BEFORE_BLOCK,
		BLOCK_SUBMITTED,
		BLOCK_WRITTEN,
		BLOCK_COMPLETED,
		CRASH_POINT_COUNT
	};
	for (int i = 0; i < 2 * CRASH_POINT_COUNT; i++) {
		int crash_point = i / 2;
		fixture_reset();
		io_hangs = false;
		start_writer(write_without_completion, BUDGET);
		run_within_budget(402);
		size_t segments = count_segments(SPOOL_READY);
		assert_int_equal(add_bundle(1, BUNDLE_NAMES, BUDGET / 2), 0);
		assert_true(count_segments(SPOOL_READY) + 2 < segments &&
			    measure_spool_bytes() <= BUDGET);

		io_hangs = crash_point != BLOCK_COMPLETED;
		io_writes_while_hung = crash_point == BLOCK_WRITTEN;
		if (crash_point != BEFORE_BLOCK)
			run_for_seconds(1, 0);
		stop_writer();

		_cleanup_(spool_freep) struct spool *spool = open_spool();
		if (i % 2)
			assert_int_equal(spool_recover(spool), 0);
		assert_true(i % 2 == 0 || read_spool().accounted == fixture.submitted);
		start_writer(write_without_sync, BUDGET);
		assert_int_equal(finish_and_read_spool().damaged_bytes, 0);
		_cleanup_vec_ struct eviction_list markers = {};
		assert_true(evictions_list(spool, &markers) == 0 && !markers.count);
	}
}

static void test_segment_renamed_to_a_marker_stays_evicted_after_a_crash(void **state)
{
	start_writer(write_without_sync, BUDGET);
	run_for_seconds(10, 20);
	stop_writer();
	_cleanup_(spool_freep) struct spool *spool = open_spool();
	_cleanup_(claim_release) struct claim claim = claim_ready_segment(spool, 0);
	struct eviction eviction = { claim.entry.sequence, fixture.submitted };
	assert_int_equal(claim_evict(&claim, eviction_marker_name(&eviction).text), 0);

	start_writer(write_without_sync, BUDGET);
	assert_int_equal(finish_and_read_spool().samples, 0);
}

static void test_corrupt_last_header_of_an_unsealed_segment_is_counted(void **state)
{
	for (int seconds = 1; seconds <= 3; seconds++) {
		fixture_reset();
		start_writer(write_without_sync, BUDGET);
		run_for_seconds(seconds, 20);
		stop_writer();

		_cleanup_(spool_freep) struct spool *spool = open_spool();
		_cleanup_vec_ struct spool_entries list = {};
		assert_true(spool_list(spool, SPOOL_OPEN, &list) == 0 && list.count == 1);
		_cleanup_close_ int fd = openat(spool->area_fds[SPOOL_OPEN],
						spool_entry_name(list.items).text, O_RDWR);
		_cleanup_(buffer_deinit) struct buffer bytes = {};
		assert_int_equal(read_to_end(fd, MIB, &bytes), 0);
		struct cursor remaining = buffer_cursor(&bytes);
		struct block last = {};
		while (block_next(&remaining, &last))
			continue;
		uint8_t zeros[BLOCK_HEADER_SIZE] = {};
		assert_int_equal(pwrite(fd, zeros, sizeof(zeros), bytes.size - last.size),
				 sizeof(zeros));

		assert_int_equal(read_spool().lost[LOST_DAMAGED], 21);
		start_writer(write_without_sync, BUDGET);
		assert_int_equal(finish_and_read_spool().lost[LOST_DAMAGED], 21);
	}
}

static void test_eviction_count_excludes_delivered_samples(void **state)
{
	start_writer(write_without_sync, BUDGET);
	run_within_budget(50);
	_cleanup_(spool_freep) struct spool *spool = open_spool();
	_cleanup_(claim_release) struct claim claimed = claim_ready_segment(spool, 0);
	struct claim rejected = claim_ready_segment(spool, 1),
		     partial = claim_ready_segment(spool, 2), sent = claim_ready_segment(spool, 4);
	assert_int_equal(claim_take(spool, &claimed.entry, &(struct claim){}), -EWOULDBLOCK);
	assert_int_equal(claim_reject(&rejected, "too old"), 0);
	assert_int_equal(claim_record_progress(&partial, 150, 1), 0);
	assert_int_equal(claim_move(&sent, SPOOL_SENT), 0);
	claim_release(&rejected);
	claim_release(&partial);
	claim_release(&sent);
	// A segment's losses are delivered with its first sample.
	uint64_t delivered = 150 + partial.entry.lost + sent.entry.samples + sent.entry.lost;

	// The reason file is not charged to the budget until the first directory scan.
	while (count_segments(SPOOL_SENT))
		run_for_seconds(1, 20);
	run_within_budget(600);
	assert_int_equal(count_segments(SPOOL_REJECTED), 0);
	assert_int_equal(faccessat(spool->area_fds[SPOOL_REJECTED],
				   spool_reason_name(&rejected.entry).text, F_OK, 0),
			 -1);

	fixture.submitted -= delivered;
	finish_and_read_spool();
	_cleanup_(segment_freep) struct segment *oldest = read_segment(0);
	assert_int_equal(oldest->sequence, claimed.entry.sequence);
}

static void test_sent_segments_are_evicted_first(void **state)
{
	start_writer(write_without_sync, BUDGET);
	run_within_budget(150);
	_cleanup_(spool_freep) struct spool *spool = open_spool();
	while (count_segments(SPOOL_READY) > 1) {
		_cleanup_(claim_release) struct claim claim = claim_ready_segment(spool, 1);
		assert_int_equal(claim_move(&claim, SPOOL_SENT), 0);
	}
	while (count_segments(SPOOL_SENT) > 4)
		run_within_budget(1);
	assert_int_equal(spool_writer_get_totals(fixture.writer)->lost[LOST_EVICTED], 0);
}

static void test_nothing_is_evicted_when_segments_are_deleted_in_time(void **state)
{
	start_writer(write_without_sync, BUDGET);
	_cleanup_(spool_freep) struct spool *spool = open_spool();
	for (int i = 0; i < 200; i++) {
		run_for_seconds(10, 20);
		_cleanup_(claim_release) struct claim claim = claim_ready_segment(spool, 0);
		assert_int_equal(claim_delete(&claim), 0);
	}
	assert_int_equal(spool_writer_get_totals(fixture.writer)->samples, 2000 * 20);
	assert_int_equal(spool_writer_get_totals(fixture.writer)->lost[LOST_EVICTED], 0);
}

static void test_debug_data_never_evicts_samples(void **state)
{
	start_writer(write_without_sync, BUDGET);
	assert_int_equal(add_bundle(1, BUNDLE_FULL, BUDGET / 2 + 1), -ENOSPC);
	assert_int_equal(add_bundle(1, BUNDLE_NAMES, BUDGET / 4 * 3 + 1), -ENOSPC);
	assert_int_equal(add_bundle(1, BUNDLE_NAMES, SIZE_MAX), -ENOSPC);
	run_within_budget(400);

	size_t segments = count_segments(SPOOL_READY);
	assert_int_equal(add_bundle(1, BUNDLE_FULL, BUDGET / 4), -ENOSPC);
	assert_int_equal(count_segments(SPOOL_READY), segments);
	assert_int_equal(add_bundle(1, BUNDLE_NAMES, BUDGET / 4), 0);
	assert_true(count_segments(SPOOL_READY) < segments && measure_spool_bytes() <= BUDGET);
	finish_and_read_spool();
}

static void test_full_bundle_is_never_replaced_by_a_names_bundle(void **state)
{
	const struct content_id names_id = { { 1 } }, full_id = { { 2 } };
	start_writer(write_without_sync, BUDGET);
	assert_int_equal(spool_bundle_find(fixture.writer, &names_id), BUNDLE_UNFINISHED);
	assert_int_equal(add_bundle(1, BUNDLE_NAMES, 4 * KIB), 0);
	assert_int_equal(add_bundle(2, BUNDLE_NAMES, 4 * KIB), 0);
	assert_int_equal(add_bundle(2, BUNDLE_FULL, 16 * KIB), 0);
	assert_int_equal(add_bundle(2, BUNDLE_NAMES, 4 * KIB), 0);
	assert_int_equal(measure_spool_bytes(), 20 * KIB);

	// The next run recovers each bundle's kind, and deletes the unfinished one.
	struct spool_bundle unfinished;
	assert_int_equal(spool_bundle_begin(fixture.writer, BUNDLE_FULL, KIB, &unfinished), 0);
	assert_int_equal(ftruncate(unfinished.fd, KIB) ?: close(unfinished.fd), 0);
	stop_writer();
	start_writer(write_without_sync, BUDGET);
	assert_int_equal(spool_bundle_find(fixture.writer, &names_id), BUNDLE_NAMES);
	assert_int_equal(spool_bundle_find(fixture.writer, &full_id), BUNDLE_FULL);
	assert_int_equal(measure_spool_bytes(), 20 * KIB);
}

static void check_referenced_bundles_exist(const struct spool *spool)
{
	_cleanup_(spool_reader_deinit) struct spool_reader reader = spool_reader_open();
	for (struct segment *s; (s = spool_reader_next(&reader)); segment_free(s))
		vec_foreach(file, &s->files)
			if (bundle_was_written(file->bundle))
				assert_true(has_bundle(spool, file->content_id.bytes[0]));
}

// Simulates the file registry: stores a bundle for `file` unless it exists, and resolves the file.
static void resolve_with_bundle(struct spool_file *file, uint8_t tag)
{
	file->metadata.content_id = (struct content_id){ { tag } };
	bool exists = spool_bundle_find(fixture.writer, &file->metadata.content_id) ||
		      add_bundle(tag, BUNDLE_NAMES, 24 * KIB) == 0;
	file->metadata.bundle = exists ? BUNDLE_NAMES : BUNDLE_NO_SPACE;
	file->resolved = true;
	spool_writer_resolve_file(fixture.writer, file);
}

static void test_bundles_are_retained_while_segments_reference_them(void **state)
{
	uint64_t seed = 1;
	uint8_t tag = 10;
	for (int run = 0; run < 6; run++) {
		start_writer(write_without_sync, BUDGET);
		_cleanup_(spool_freep) struct spool *spool = open_spool();
		for (int i = 0; i < 30; i++) {
			// Between segments, simulate a new deployment or a rollback of the
			// executable.
			uint64_t random_bits = random_next(&seed);
			tag += random_bits % 4 == 0;
			resolve_with_bundle(&fixture.files[0], tag - random_bits / 4 % 3);
			run_within_budget(10);
			check_referenced_bundles_exist(spool);
			if (random_bits / 16 % 4 == 0 && count_segments(SPOOL_READY) > 1) {
				_cleanup_(claim_release) struct claim claim =
					claim_ready_segment(spool, 1);
				assert_int_equal(claim_move(&claim, SPOOL_REJECTED), 0);
			}
		}
		if (run % 2)
			spool_writer_finish(fixture.writer);
		stop_writer();
		assert_true(run < 5 || !has_bundle(spool, 10));
	}
}

static void move_ready_segments(const struct spool *spool, enum spool_area area)
{
	while (count_segments(SPOOL_READY)) {
		_cleanup_(claim_release) struct claim claim = claim_ready_segment(spool, 0);
		assert_int_equal(area == SPOOL_AREA_COUNT ? claim_delete(&claim)
							  : claim_move(&claim, area),
				 0);
	}
}

static void deploy_executable(uint8_t tag)
{
	assert_int_equal(add_bundle(tag, BUNDLE_FULL, 24 * KIB), 0);
	resolve_with_bundle(&fixture.files[0], tag);
	run_within_budget(10);
}

static void test_new_bundles_displace_sent_and_rejected_segments(void **state)
{
	for (int i = 0; i < 4; i++) {
		enum spool_area area = i % 2 ? SPOOL_SENT : SPOOL_REJECTED;
		bool restarts = i / 2;
		fixture_reset();
		start_writer(write_without_sync, BUDGET);
		_cleanup_(spool_freep) struct spool *spool = open_spool();
		for (uint8_t tag = 10; tag < 30; tag++) {
			deploy_executable(tag);
			move_ready_segments(spool, area);
			check_referenced_bundles_exist(spool);
			if (restarts) {
				stop_writer();
				start_writer(write_without_sync, BUDGET);
			}
		}
		assert_true(count_segments(area) > 0);
		if (area == SPOOL_REJECTED)
			assert_true(finish_and_read_spool().lost[LOST_REJECTED] > 0);
	}
}

static void test_old_segment_does_not_pin_later_bundles(void **state)
{
	start_writer(write_without_sync, BUDGET);
	_cleanup_(spool_freep) struct spool *spool = open_spool();
	for (uint8_t tag = 10; tag < 30; tag++) {
		deploy_executable(tag);
		move_ready_segments(spool, tag == 10 ? SPOOL_REJECTED : SPOOL_AREA_COUNT);
	}
	assert_int_equal(count_segments(SPOOL_REJECTED), 1);
	check_referenced_bundles_exist(spool);
}

static void test_rejected_segments_are_evicted_before_older_unsent_ones(void **state)
{
	start_writer(write_without_sync, BUDGET);
	run_within_budget(150);
	_cleanup_(spool_freep) struct spool *spool = open_spool();
	while (count_segments(SPOOL_READY) > 1) {
		_cleanup_(claim_release) struct claim claim = claim_ready_segment(spool, 1);
		assert_int_equal(claim_move(&claim, SPOOL_REJECTED), 0);
	}
	while (count_segments(SPOOL_REJECTED) > 4)
		run_within_budget(1);
	assert_int_equal(spool_writer_get_totals(fixture.writer)->lost[LOST_EVICTED], 0);
	finish_and_read_spool();
}

static void test_file_becomes_unresolved_when_its_bundle_is_evicted(void **state)
{
	start_writer(write_without_sync, BUDGET);
	_cleanup_(spool_freep) struct spool *spool = open_spool();
	struct spool_file rare = { .metadata.path = fixture_paths[0] };
	resolve_with_bundle(&rare, 9);
	run_within_budget(800);
	assert_false(has_bundle(spool, 9));

	struct spool_frame frame = { &rare, 0, FRAME_NATIVE };
	spool_writer_add_sample(fixture.writer, &(struct spool_sample){ .thread = fixture.threads,
									.frames = &frame,
									.frame_count = 1 });
	assert_false(rare.resolved);
	stop_writer();
}

static void test_eviction_skips_non_regular_files(void **state)
{
	start_writer(write_without_sync, BUDGET);
	_cleanup_(spool_freep) struct spool *spool = open_spool();
	int ready = spool->area_fds[SPOOL_READY];
	assert_int_equal(symlinkat("../" SPOOL_LOCK_NAME, ready, "000000000001-5-0.seg"), 0);
	assert_int_equal(mkfifoat(ready, "000000000002-5-0.seg", 0600), 0);
	assert_int_equal(mkdirat(ready, "000000000003-5-0.seg", 0700), 0);
	assert_int_equal(mkfifoat(ready, "18446744073709551615-0-0.seg", 0600), 0);
	stop_writer();

	start_writer(write_without_sync, BUDGET);
	run_within_budget(500);
	assert_true(finish_and_read_spool().lost[LOST_EVICTED] > 0);
	assert_int_equal(faccessat(ready, "000000000001-5-0.seg", F_OK, 0), 0);
}

static void test_recovery_seals_only_abandoned_segments(void **state)
{
	start_writer(write_without_sync, 0);
	run_for_seconds(3, 20);
	_cleanup_(spool_freep) struct spool *spool = open_spool();
	assert_int_equal(spool_recover(spool), 0);
	assert_int_equal(count_segments(SPOOL_OPEN), 1);

	stop_writer();
	assert_int_equal(spool_recover(spool), 0);
	_cleanup_(claim_release) struct claim claim = claim_ready_segment(spool, 0);
	assert_int_equal(claim.entry.samples, 60);
	assert_int_equal(claim.entry.lost, 3);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		SPOOL_TEST(test_oldest_segments_are_evicted_and_counted),
		SPOOL_TEST(test_eviction_count_survives_a_crash),
		SPOOL_TEST(test_segment_renamed_to_a_marker_stays_evicted_after_a_crash),
		SPOOL_TEST(test_corrupt_last_header_of_an_unsealed_segment_is_counted),
		SPOOL_TEST(test_eviction_count_excludes_delivered_samples),
		SPOOL_TEST(test_sent_segments_are_evicted_first),
		SPOOL_TEST(test_nothing_is_evicted_when_segments_are_deleted_in_time),
		SPOOL_TEST(test_debug_data_never_evicts_samples),
		SPOOL_TEST(test_full_bundle_is_never_replaced_by_a_names_bundle),
		SPOOL_TEST(test_bundles_are_retained_while_segments_reference_them),
		SPOOL_TEST(test_new_bundles_displace_sent_and_rejected_segments),
		SPOOL_TEST(test_old_segment_does_not_pin_later_bundles),
		SPOOL_TEST(test_rejected_segments_are_evicted_before_older_unsent_ones),
		SPOOL_TEST(test_file_becomes_unresolved_when_its_bundle_is_evicted),
		SPOOL_TEST(test_eviction_skips_non_regular_files),
		SPOOL_TEST(test_recovery_seals_only_abandoned_segments),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
