#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "tests/unit/recorder/spool_fixture.h"

static void test_every_sample_round_trips(void **state)
{
	async_io_backend *const io_backends[] = { NULL, write_without_sync };
	for (size_t i = 0; i < ARRAY_SIZE(io_backends); i++) {
		fixture_reset();
		start_writer(io_backends[i], 0);
		run_for_seconds(25, 300);
		struct read_totals totals = finish_and_read_spool();
		assert_int_equal(totals.samples, 25 * 300);
		assert_int_equal(totals.lost[LOST_RING_FULL], 25);
		assert_int_equal(totals.damaged_bytes, 0);
		assert_int_equal(count_segments(SPOOL_READY), 3);
		assert_int_equal(count_segments(SPOOL_OPEN), 0);
	}
}

static void test_time_ranges_are_contiguous_and_idle_time_creates_no_file(void **state)
{
	start_writer(write_without_sync, 0);
	run_for_seconds(1, 5);
	run_for_seconds(3599, 0);
	run_for_seconds(15, 5);
	assert_int_equal(finish_and_read_spool().segments, 3);

	static const uint64_t windows[][2] = { { 50, 60 }, { 3650, 3660 }, { 3660, 3665 } };
	for (size_t i = 0; i < ARRAY_SIZE(windows); i++) {
		_cleanup_(segment_freep) struct segment *s = read_segment(i);
		assert_int_equal(s->start_unix_ns, FIXTURE_EPOCH_NS + windows[i][0] * NS_PER_S);
		assert_int_equal(s->end_unix_ns, FIXTURE_EPOCH_NS + windows[i][1] * NS_PER_S);
		assert_int_equal(s->period_ns, FIXTURE_PERIOD_NS);
		assert_string_equal(s->host.name, "host");
		assert_true(s->finished);
	}
}

static void test_wall_clock_step_rotates_the_segment(void **state)
{
	static const int64_t steps_s[] = { 3600, -3600, -1700000000 };
	for (size_t i = 0; i < ARRAY_SIZE(steps_s); i++) {
		fixture_reset();
		start_writer(write_without_sync, 0);
		run_for_seconds(3, 10);
		fixture.boot_to_unix_ns += steps_s[i] * NS_PER_S;
		run_for_seconds(4, 10);
		assert_int_equal(finish_and_read_spool().segments, 2);

		// Segment order is preserved, no time range spans the step, and later samples use
		// the new offset.
		_cleanup_(segment_freep) struct segment *before = read_segment(0);
		_cleanup_(segment_freep) struct segment *after = read_segment(1);
		assert_int_equal(before->end_unix_ns - before->start_unix_ns, 4 * NS_PER_S);
		assert_int_equal(after->end_unix_ns - after->start_unix_ns, 3 * NS_PER_S);
		assert_int_equal(after->samples.items[0].time_unix_ns,
				 fixture.boot_to_unix_ns + 54 * NS_PER_S);
	}
}

static void test_sealing_waits_for_unresolved_files_until_a_timeout(void **state)
{
	start_writer(write_without_sync, 0);
	fixture.files[0].resolved = fixture.files[1].resolved = false;
	run_for_seconds(1, 50);

	// A resolved file's identity is flushed without a tick.
	fixture.files[0].resolved = true;
	spool_writer_resolve_file(fixture.writer, &fixture.files[0]);
	_cleanup_(segment_freep) struct segment *s = read_segment(0);
	vec_foreach(file, &s->files)
		assert_int_equal(content_id_known(&file->content_id),
				 !streq(file->path, fixture_paths[1]));

	run_for_seconds(30, 50);
	assert_int_equal(count_segments(SPOOL_READY), 0);
	fixture.files[1].resolved = true;
	spool_writer_resolve_file(fixture.writer, &fixture.files[1]);
	assert_int_equal(count_segments(SPOOL_READY), 3);

	// The wait is bounded.
	fixture.files[1].resolved = false;
	run_for_seconds(300, 50);
	assert_in_range(count_segments(SPOOL_OPEN), 1, 7);
	assert_int_equal(finish_and_read_spool().samples, 331 * 50);
}

static void test_full_segment_is_rotated_early(void **state)
{
	start_writer(write_without_sync, 0);
	fixture.files[0].resolved = false;
	run_for_seconds(1, 210000);
	struct read_totals totals = finish_and_read_spool();
	assert_int_equal(totals.samples, 210000);
	assert_true(totals.segments > 1);
}

static struct {
	int countdown, duration; // requests before the fault, and requests that it affects
	int result;		 // 1: a short write
	bool on_syncs, triggered;
} fault;

static int write_with_fault(const struct async_io_request *request)
{
	if (!request->bytes != fault.on_syncs || fault.countdown-- > 0 || fault.duration-- <= 0)
		return write_without_sync(request);
	fault.triggered = true;
	if (!request->bytes)
		// The failed sync also loses data.
		return ftruncate(request->fd, 700) < 0 ? -EIO : fault.result;

	// A failed write may still have written some bytes.
	int written = pwrite(request->fd, request->bytes, (request->size + 1) / 2, request->offset);
	return fault.result == 1 ? written : fault.result;
}

static void test_io_failure_at_any_request_is_accounted_for(void **state)
{
	static const struct {
		int result, duration;
		bool on_syncs;
		int loss;
	} cases[] = {
		{ 1, 1, false, -1 },
		{ 1, 1000, false, -1 },
		{ 0, 1, false, LOST_WRITE_FAILED },
		{ -EIO, 1, false, LOST_WRITE_FAILED },
		{ -EIO, 5, false, LOST_WRITE_FAILED },
		{ -ENOSPC, 1, false, LOST_DISK_FULL },
		{ -ENOSPC, 1000, false, LOST_DISK_FULL },
		{ -EIO, 2, true, LOST_DAMAGED },
	};
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		for (int n = 0; n < (cases[i].on_syncs ? 3 : 17); n++) {
			fixture_reset();
			fault = (typeof(fault)){ n, cases[i].duration, cases[i].result,
						 cases[i].on_syncs };
			start_writer(write_with_fault, 0);
			run_for_seconds(22, 20);
			struct read_totals totals = finish_and_read_spool();
			assert_true(fault.triggered);
			if (cases[i].loss < 0)
				assert_int_equal(totals.samples, 22 * 20);
			else
				assert_true(totals.lost[cases[i].loss] > 0);
			if (!cases[i].on_syncs) {
				assert_int_equal(totals.damaged_bytes, 0);
				assert_true(22 * 20 - totals.samples <=
					    20 * (size_t)cases[i].duration);
			}
		}
	}
}

static bool hung;

static int write_unless_hung(const struct async_io_request *request)
{
	return hung ? -EINPROGRESS : write_without_sync(request);
}

static void test_samples_are_dropped_and_counted_while_io_hangs(void **state)
{
	start_writer(write_unless_hung, 0);
	run_for_seconds(5, 10);
	hung = true;
	run_for_seconds(200, 10);
	hung = false;
	run_for_seconds(5, 10);
	assert_in_range(finish_and_read_spool().lost[LOST_DISK_SLOW], 1000, 1100);
}

// Simulates a power loss, which preserves, zeroes or corrupts each unsynced write.
static struct {
	uint64_t seed;
	bool last_write_corrupted;
} power_loss;

static int write_with_power_loss(const struct async_io_request *request)
{
	if (!request->bytes)
		return 0;
	int r = write_without_sync(request);
	uint64_t random_bits = random_next(&power_loss.seed);
	bool unsynced = fixture.boot_ns > 60 * NS_PER_S;
	power_loss.last_write_corrupted = unsynced && random_bits % 3;
	if (power_loss.last_write_corrupted) {
		uint8_t garbage[512];
		for (size_t i = 0; i < sizeof(garbage); i++)
			garbage[i] = random_bits % 3 == 1 ? 0 : random_next(&power_loss.seed);
		size_t offset = random_bits & 64 ? 0 : (random_bits >> 8) % request->size;
		assert_true(pwrite(request->fd, garbage,
				   MIN(sizeof(garbage), request->size - offset),
				   request->offset + offset) > 0);
	}
	return r;
}

static void test_power_loss_affects_only_unsynced_writes(void **state)
{
	for (uint64_t seed = 0; seed < 100; seed++) {
		fixture_reset();
		power_loss.seed = seed;
		start_writer(write_with_power_loss, 0);
		run_for_seconds(17, 20);
		stop_writer();

		// All samples before an intact block are accounted for, and synced data is
		// complete.
		struct read_totals totals = read_spool();
		assert_true(totals.samples >= 10 * 20 && totals.accounted <= fixture.submitted);
		assert_true(totals.accounted == fixture.submitted ||
			    (power_loss.last_write_corrupted && totals.damaged_bytes));

		start_writer(write_without_sync, 0);
		assert_int_equal(count_segments(SPOOL_OPEN), 0);
		assert_int_equal(read_spool().accounted, totals.accounted);
	}
}

// The child kills itself before, halfway through or after the I/O request that `countdown` selects.
static struct {
	int countdown;
	uint64_t flushed, submitted;
} *crash;

static int write_then_kill(const struct async_io_request *request)
{
	crash->submitted = fixture.submitted;
	int phase = crash->countdown % 3;
	if ((crash->countdown -= 3) >= 0)
		return write_without_sync(request);
	struct async_io_request partial_request = *request;
	partial_request.size = request->size * phase / 2;
	write_without_sync(&partial_request);
	return raise(SIGKILL);
}

static void test_sigkill_at_200_points_preserves_flushed_samples(void **state)
{
	crash = mmap(NULL, sizeof(*crash), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
		     0);
	for (int point = 0; point < 200; point++) {
		fixture_reset();
		*crash = (typeof(*crash)){ .countdown = point };
		pid_t child = fork();
		if (child == 0)
			for (start_writer(write_then_kill, 0);; crash->flushed = fixture.submitted)
				run_for_seconds(1, 10);
		int status;
		assert_int_equal(waitpid(child, &status, 0), child);
		assert_int_equal(WTERMSIG(status), SIGKILL);

		struct read_totals totals = read_spool();
		assert_in_range(totals.accounted, crash->flushed, crash->submitted);
		assert_true(totals.samples >= crash->flushed / 11 * 10);

		// The next run continues in the same spool.
		fixture.submitted = totals.accounted;
		start_writer(write_without_sync, 0);
		run_for_seconds(1, 10);
		assert_int_equal(finish_and_read_spool().samples, totals.samples + 10);
		assert_int_equal(count_segments(SPOOL_OPEN), 0);
	}
}

static void test_io_uring_rejects_operations_outside_its_allow_list(void **state)
{
	_cleanup_(async_io_deinit) struct async_io io;
	async_io_init(&io, NULL);
	if (io.backend)
		skip(); // io_uring is disabled
	_cleanup_close_ int fd = memfd_create("file", MFD_CLOEXEC);
	assert_int_equal(async_io_set_file(&io, 0, fd), 0);

	static const struct {
		int opcode, flags, expected;
	} cases[] = {
		{ IORING_OP_WRITE, IOSQE_FIXED_FILE, 1 },
		{ IORING_OP_WRITE, 0, -EACCES },
		{ IORING_OP_READ, IOSQE_FIXED_FILE, -EACCES },
		{ IORING_OP_NOP, IOSQE_FIXED_FILE, -EACCES },
	};
	char byte = 'x';
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct io_uring_sqe *sqe = io_uring_get_sqe(&io.ring);
		io_uring_prep_rw(cases[i].opcode, sqe, cases[i].flags ? 0 : fd, &byte, 1, 0);
		sqe->flags = cases[i].flags;
		struct io_uring_cqe *cqe;
		assert_int_equal(io_uring_submit(&io.ring), 1);
		assert_int_equal(io_uring_wait_cqe(&io.ring, &cqe), 0);
		assert_int_equal(cqe->res, cases[i].expected);
		io_uring_cqe_seen(&io.ring, cqe);
	}
	assert_int_equal(io_uring_unregister_files(&io.ring), -EACCES);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		SPOOL_TEST(test_every_sample_round_trips),
		SPOOL_TEST(test_time_ranges_are_contiguous_and_idle_time_creates_no_file),
		SPOOL_TEST(test_wall_clock_step_rotates_the_segment),
		SPOOL_TEST(test_sealing_waits_for_unresolved_files_until_a_timeout),
		SPOOL_TEST(test_full_segment_is_rotated_early),
		SPOOL_TEST(test_io_failure_at_any_request_is_accounted_for),
		SPOOL_TEST(test_samples_are_dropped_and_counted_while_io_hangs),
		SPOOL_TEST(test_power_loss_affects_only_unsynced_writes),
		SPOOL_TEST(test_sigkill_at_200_points_preserves_flushed_samples),
		cmocka_unit_test(test_io_uring_rejects_operations_outside_its_allow_list),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
