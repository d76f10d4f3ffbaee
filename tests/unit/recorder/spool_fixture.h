// A spool writer in a temporary directory, with an injectable clock and I/O backend. Samples are
// generated from a serial number, so each can be verified on its own.
#pragma once

#include <fcntl.h>
#include <ftw.h>
#include <sys/stat.h>

#include "common/clock.h"
#include "format/claim.h"
#include "recorder/spool/async_io.h"
#include "recorder/spool/writer.h"
#include "tests/unit/unit.h"

#define FIXTURE_EPOCH_NS (UINT64_C(1700000000) * NS_PER_S)
#define FIXTURE_PERIOD_NS UINT64_C(10101010)

enum {
	FIXTURE_FILE_COUNT = 3,
	FIXTURE_THREAD_COUNT = 4,
	FIXTURE_DEPTH_MAX = 24,
};

static struct {
	char path[64];
	struct spool_writer *writer;
	uint64_t boot_ns, boot_to_unix_ns;
	uint64_t submitted; // samples and losses passed to the writer
	struct spool_file files[FIXTURE_FILE_COUNT];
	struct spool_thread threads[FIXTURE_THREAD_COUNT];
} fixture;

static const char *const fixture_paths[FIXTURE_FILE_COUNT] = { "/srv/shop", "/lib/libc.so.6",
							       "/odd\xff name" };
static const char *const fixture_thread_names[FIXTURE_THREAD_COUNT] = { "main", "worker", "",
									"\xc3" };

static inline uint64_t read_fake_clock(clockid_t clock)
{
	return fixture.boot_ns + (clock == CLOCK_REALTIME ? fixture.boot_to_unix_ns : 0);
}

static inline int write_without_sync(const struct async_io_request *request)
{
	return request->bytes ? pwrite(request->fd, request->bytes, request->size, request->offset)
			      : 0;
}

static inline int remove_entry(const char *path, const struct stat *st, int type,
			       struct FTW *position)
{
	return remove(path);
}

static inline void stop_writer(void)
{
	spool_writer_free(take_ptr(&fixture.writer));
	for (int i = 0; i < FIXTURE_FILE_COUNT; i++)
		assert_int_equal(fixture.files[i].reference_count, 0);
}

static inline int fixture_teardown(void **state)
{
	stop_writer();
	return *fixture.path ? nftw(fixture.path, remove_entry, 8, FTW_DEPTH | FTW_PHYS) : 0;
}

static inline int fixture_setup(void **state)
{
	fixture = (typeof(fixture)){ "/dev/shm/bobbin-test-XXXXXX", NULL, 50 * NS_PER_S,
				     FIXTURE_EPOCH_NS };
	return mkdtemp(fixture.path) ? 0 : -1;
}

static inline void fixture_reset(void)
{
	assert_int_equal(fixture_teardown(NULL) ?: fixture_setup(NULL), 0);
}

#define SPOOL_TEST(function) \
	cmocka_unit_test_setup_teardown(function, fixture_setup, fixture_teardown)

// A NULL `io_backend` selects real I/O, through io_uring if the kernel allows it.
static inline void start_writer(async_io_backend *io_backend, uint64_t max_bytes)
{
	for (uint32_t i = 0; i < FIXTURE_FILE_COUNT; i++)
		fixture.files[i] = (struct spool_file){
			.metadata = { fixture_paths[i], BUNDLE_NOT_ELF, { { i + 1 } } },
			.resolved = true,
		};
	for (uint32_t i = 0; i < FIXTURE_THREAD_COUNT; i++)
		fixture.threads[i] =
			(struct spool_thread){ { 100 + i / 2, 1, 7, "shop", "/srv/shop", "/", "",
						 "", "", "", "" },
					       100 + i,
					       fixture_thread_names[i] };
	struct spool_options options = {
		.path = fixture.path,
		.max_bytes = max_bytes,
		.period_ns = FIXTURE_PERIOD_NS,
		.owner = -1,
		.group = -1,
		.host = { "id", "host", "amd64", "6.1.0", "boot", "0.1.0" },
		.clock = read_fake_clock,
		.io_backend = io_backend,
	};
	assert_int_equal(spool_writer_new(&options, &fixture.writer), 0);
}

// Generates the stack of sample `serial`, leaf first, and returns its depth. The serial number is
// stored as the sample's weight, and determines all its other fields.
static inline size_t generate_stack(uint64_t serial, struct spool_frame ret[FIXTURE_DEPTH_MAX])
{
	uint64_t state = serial % 3 ? serial : serial % 5,
		 depth = random_next(&state) % FIXTURE_DEPTH_MAX;
	for (size_t level = 0; level < depth; level++) {
		uint64_t choice = random_next(&state) % (1 + level * level / 4);
		ret[depth - 1 - level] =
			(struct spool_frame){ &fixture.files[(level + choice) % FIXTURE_FILE_COUNT],
					      4096 * level + choice, 1 + choice % 3 };
	}
	return depth;
}

static inline void add_samples(size_t count)
{
	static const struct segment_label label = { "route", "/pay", true };
	for (struct spool_frame frames[FIXTURE_DEPTH_MAX]; count; count--) {
		uint64_t serial = fixture.submitted++;
		struct spool_sample sample = {
			.kind = serial % SAMPLE_KIND_COUNT,
			.truncated = serial % 7 ? TRUNCATED_NOT : TRUNCATED_DEPTH,
			.time_boot_ns = fixture.boot_ns,
			.value = serial,
			.thread = &fixture.threads[serial % FIXTURE_THREAD_COUNT],
			.frames = frames,
			.frame_count = generate_stack(serial, frames),
			.labels = &label,
			.label_count = serial % 2,
		};
		spool_writer_add_sample(fixture.writer, &sample);
	}
}

// Adds `samples` samples per second, and one loss per second unless `samples` is 0.
static inline void run_for_seconds(int seconds, size_t samples)
{
	for (; seconds; seconds--) {
		add_samples(samples);
		spool_writer_count_lost(fixture.writer, LOST_RING_FULL, samples > 0);
		fixture.submitted += samples > 0;
		fixture.boot_ns += NS_PER_S;
		spool_writer_tick(fixture.writer);
	}
}

// A damaged sample may be incomplete, but the fields that it has must be correct.
static inline void check_sample(const struct segment *s, const struct segment_sample *sample)
{
	uint64_t serial = sample->nanoseconds;
	bool damaged = sample->truncated == TRUNCATED_DAMAGED;
	struct spool_frame frames[FIXTURE_DEPTH_MAX];
	size_t depth = generate_stack(serial, frames), i = 0;
	for (uint32_t node = sample->stack; node; node = s->nodes.items[node].parent, i++) {
		const struct segment_frame *frame = &s->frames.items[s->nodes.items[node].frame];
		assert_true(i < depth && frame->file_off == frames[i].file_off &&
			    frame->type == frames[i].type &&
			    streq(s->files.items[frame->file].path,
				  fixture_paths[frames[i].file - fixture.files]));
	}
	const struct segment_thread *thread = &s->threads.items[sample->thread];
	assert_int_equal(sample->kind, serial % SAMPLE_KIND_COUNT);
	if (!damaged || thread->tid) {
		assert_string_equal(thread->name,
				    fixture_thread_names[serial % FIXTURE_THREAD_COUNT]);
		assert_int_equal(s->processes.items[thread->process].pid,
				 100 + serial % FIXTURE_THREAD_COUNT / 2);
	}
	if (!damaged) {
		assert_int_equal(i, depth);
		assert_int_equal(sample->truncated, serial % 7 ? TRUNCATED_NOT : TRUNCATED_DEPTH);
		assert_int_equal(s->label_sets.items[sample->labels].count, serial % 2);
	}
}

struct read_totals {
	uint64_t segments, samples, damaged_bytes;
	uint64_t lost[LOSS_COUNT];
	uint64_t accounted; // samples and losses
};

static inline void check_and_count_segment(const struct segment *s, struct read_totals *totals)
{
	vec_foreach(sample, &s->samples)
		check_sample(s, sample);
	totals->segments++;
	totals->samples += s->samples.count;
	totals->accounted += s->samples.count;
	totals->damaged_bytes += s->damaged_bytes;
	for (int reason = 0; reason < LOSS_COUNT; reason++) {
		totals->lost[reason] += s->lost[reason];
		totals->accounted += s->lost[reason];
	}
}

// Iterates over the segments in all areas of the spool, oldest first.
struct spool_reader {
	struct spool *spool;
	struct spool_entries entries;
	size_t next_index;
	struct file_range file; // of the last segment returned
};

static inline struct spool_reader spool_reader_open(void)
{
	struct spool_reader reader = { .file.fd = -1 };
	assert_int_equal(spool_open(fixture.path, &reader.spool), 0);
	for (int area = SPOOL_OPEN; area < SPOOL_OBJECTS; area++)
		assert_int_equal(spool_list(reader.spool, area, &reader.entries), 0);
	return reader;
}

static inline void spool_reader_deinit(struct spool_reader *reader)
{
	closep(&reader->file.fd);
	vec_deinit(&reader->entries);
	spool_free(reader->spool);
}

// Returns the next segment, which the caller frees, or NULL at the end. Skips non-regular files.
static inline struct segment *spool_reader_next(struct spool_reader *reader)
{
	struct segment *segment = NULL;
	while (!segment && reader->next_index < reader->entries.count) {
		const struct spool_entry *entry = &reader->entries.items[reader->next_index++];
		closep(&reader->file.fd);
		int r = spool_open_file(reader->spool, entry->area, spool_entry_name(entry).text,
					&reader->file);
		if (r != -EBADMSG)
			assert_int_equal(r ?: spool_entry_decode(entry, &reader->file, &segment),
					 0);
	}
	return segment;
}

static inline struct read_totals read_spool(void)
{
	struct read_totals totals = {};
	_cleanup_(spool_reader_deinit) struct spool_reader reader = spool_reader_open();
	for (struct segment *s; (s = spool_reader_next(&reader)); segment_free(s))
		check_and_count_segment(s, &totals);
	return totals;
}

// Finishes the writer, and checks that every submitted sample is stored or counted as lost.
static inline struct read_totals finish_and_read_spool(void)
{
	spool_writer_finish(fixture.writer);
	stop_writer();
	struct read_totals totals = read_spool();
	assert_int_equal(totals.accounted, fixture.submitted);
	return totals;
}

static inline size_t count_segments(enum spool_area area)
{
	_cleanup_(spool_freep) struct spool *spool = NULL;
	_cleanup_vec_ struct spool_entries list = {};
	assert_int_equal(spool_open(fixture.path, &spool) ?: spool_list(spool, area, &list), 0);
	return list.count;
}

// Decodes the segment at `index`, counting from the oldest.
static inline struct segment *read_segment(size_t index)
{
	_cleanup_(spool_reader_deinit) struct spool_reader reader = spool_reader_open();
	struct segment *s = NULL;
	do {
		segment_free(s);
		s = spool_reader_next(&reader);
		assert_non_null(s);
	} while (index--);
	return s;
}
