// The unwind table pool, with memfds in place of BPF maps.
#include <bpf/bpf.h>
#include <fcntl.h>
#include <sys/mman.h>

#include "common/io.h"
#include "common/log.h"
#include "recorder/sampler/unwind_table_pool.h"
#include "tests/unit/recorder/fake_clock.h"
#include "tests/unit/recorder/fake_sampler.h"

#define SLAB_BYTES (4 * (uint64_t)SLAB_WORDS)
#define HALF_SLAB_WORDS (SLAB_WORDS / 2)
#define EVICTION_MIN_IDLE_S 10

// File ids of generation 0, which equal their slot indexes.
enum {
	FILE_A = FILE_FIRST_SLOT,
	FILE_B,
	FILE_C,
	FILE_D,
};

static struct unwind_table_pool *pool;
static size_t warning_count;

static struct {
	int slab_fds[128]; // the map of maps
	size_t create_count, batch_update_count;
	int create_error, update_error;
} fake_bpf;

DECLARE_WRAPPED(bpf_map_create);
int FAKE(bpf_map_create)(enum bpf_map_type type, const char *name, __u32 key_size, __u32 value_size,
			 __u32 max_entries, const struct bpf_map_create_opts *options)
{
	if (fake_bpf.create_error)
		return fake_bpf.create_error;
	int fd = memfd_create(name, MFD_CLOEXEC);
	assert_int_equal(ftruncate(fd, (off_t)value_size * max_entries), 0);
	fake_bpf.create_count++;
	return fd;
}

DECLARE_WRAPPED(bpf_map_update_elem);
int FAKE(bpf_map_update_elem)(int fd, const void *key, const void *value, __u64 flags)
{
	assert_int_equal(fd, FAKE_SLABS_FD);
	if (!fake_bpf.update_error)
		fake_bpf.slab_fds[*(const uint32_t *)key] = *(const int *)value;
	return fake_bpf.update_error;
}

DECLARE_WRAPPED(bpf_map_update_batch);
int FAKE(bpf_map_update_batch)(int fd, const void *keys, const void *values, __u32 *count,
			       const struct bpf_map_batch_opts *options)
{
	for (size_t i = 0; i < *count; i++)
		FAKE(bpf_map_update_elem)(fd, (const uint32_t *)keys + i, (const int *)values + i,
					  0);
	fake_bpf.batch_update_count++;
	return fake_bpf.update_error;
}

DECLARE_WRAPPED(log_line);
void FAKE(log_line)(const char *level, const char *format, ...)
{
	warning_count++;
}

static void create_pool(uint64_t budget_bytes)
{
	// A pool has no destructor. Keeping each one reachable satisfies LeakSanitizer.
	static struct unwind_table_pool *pools[32];
	static size_t pool_count;
	assert_int_equal(unwind_table_pool_new(NULL, budget_bytes, &pools[pool_count]), 0);
	pool = pools[pool_count++];
	memset(&fake_shared, 0, sizeof(fake_shared));
	memset(&fake_bpf, 0, sizeof(fake_bpf));
}

static struct file_slot *get_slot(uint32_t file_id)
{
	return &fake_shared.files[file_id % FILE_SLOTS];
}

static uint32_t generate_word(uint32_t file_id, uint32_t index)
{
	return file_id << 24 | index;
}

// Loads a table from a response with `header` and `sent_word_count` words, as the analysis does.
static int load_response(uint32_t file_id, struct table_header header, uint32_t sent_word_count,
			 bool is_preload)
{
	_cleanup_free_ uint32_t *words = calloc(sent_word_count + 1, sizeof(*words));
	for (uint32_t i = 0; i < sent_word_count; i++)
		words[i] = generate_word(file_id, i);
	_cleanup_(job_response_deinit) struct job_response response = { memfd_create("response",
										     MFD_CLOEXEC) };
	assert_int_equal(write_all(response.fd, &header, sizeof(header)), 0);
	assert_int_equal(write_all(response.fd, words, sent_word_count * sizeof(*words)), 0);
	assert_int_equal(lseek(response.fd, 0, SEEK_SET), 0);

	assert_true(unwind_table_pool_begin_load(pool, file_id));
	int r = unwind_table_pool_read_table(pool, file_id, &response, is_preload);
	enum table_state failed_state = r == -ENOSPC ? TABLE_OVER_BUDGET : TABLE_UNKNOWN;
	unwind_table_pool_end_load(pool, file_id, r == 0 ? TABLE_READY : failed_state);
	return r;
}

static int load_table(uint32_t file_id, uint32_t word_count)
{
	return load_response(file_id, (struct table_header){ .word_count = word_count }, word_count,
			     false);
}

static int preload_table(uint32_t file_id, uint32_t word_count)
{
	return load_response(file_id, (struct table_header){ .word_count = word_count }, word_count,
			     true);
}

// Reads the table as BPF would, through its slot and the map of maps.
static void check_table(uint32_t file_id, uint32_t word_count)
{
	static uint32_t slab[SLAB_WORDS];
	assert_int_equal(get_slot(file_id)->state, TABLE_READY);
	for (uint32_t i = 0, offset = get_slot(file_id)->table_offset; i < word_count;
	     i++, offset++) {
		if (i == 0 || offset % SLAB_WORDS == 0)
			assert_int_equal(
				pread(fake_bpf.slab_fds[offset / SLAB_WORDS], slab, SLAB_BYTES, 0),
				SLAB_BYTES);
		if (slab[offset % SLAB_WORDS] != generate_word(file_id, i))
			fail_msg("file %u: word %u is wrong", file_id, i);
	}
}

static void test_tables_are_aligned_and_may_span_slabs(void **state)
{
	create_pool(8 * SLAB_BYTES);
	struct table_header header = { .descriptor.bucket_count = 7, .word_count = 100 };
	assert_int_equal(load_response(FILE_A, header, 100, false), 0);
	assert_int_equal(get_slot(FILE_A)->descriptor.bucket_count, 7);
	assert_int_equal(fake_bpf.create_count, 1);

	assert_int_equal(load_table(FILE_B, 2 * SLAB_WORDS), 0);
	assert_int_equal(get_slot(FILE_B)->table_offset, roundup(100, RUNTIME_LAYOUT_WORDS));
	assert_int_equal(fake_bpf.create_count, 3);
	check_table(FILE_A, 100);
	check_table(FILE_B, 2 * SLAB_WORDS);
}

static void test_table_larger_than_one_batch_of_slabs_is_loaded(void **state)
{
	create_pool(70 * SLAB_BYTES);
	assert_int_equal(load_table(FILE_A, 65 * SLAB_WORDS), 0);
	assert_int_equal(fake_bpf.batch_update_count, 2);
	check_table(FILE_A, 65 * SLAB_WORDS);
}

static void test_load_begins_once_and_only_for_the_current_generation(void **state)
{
	create_pool(SLAB_BYTES);
	assert_true(unwind_table_pool_begin_load(pool, FILE_A));
	assert_int_equal(get_slot(FILE_A)->state, TABLE_LOADING);
	assert_false(unwind_table_pool_begin_load(pool, FILE_A));
	assert_false(unwind_table_pool_free_slot(pool, FILE_A));
	unwind_table_pool_end_load(pool, FILE_A, TABLE_ABSENT);
	assert_false(unwind_table_pool_begin_load(pool, FILE_A));

	get_slot(FILE_A)->tag = 1;
	assert_true(unwind_table_pool_free_slot(pool, FILE_A));
	assert_int_equal(get_slot(FILE_A)->tag, 0);
	assert_false(unwind_table_pool_begin_load(pool, FILE_A));
	assert_true(unwind_table_pool_begin_load(pool, make_file_id(1, FILE_A)));
}

static void test_invalid_response_is_rejected_and_allocates_nothing(void **state)
{
	static const struct {
		const char *name;
		uint32_t word_count, bucket_count, sent_word_count;
	} cases[] = {
		{ "no words", 0, 0, 0 },
		{ "only a layout", RUNTIME_LAYOUT_WORDS, 0, RUNTIME_LAYOUT_WORDS },
		{ "index past the end", 1000, 1000 - RUNTIME_LAYOUT_WORDS, 1000 },
		{ "too many words", TABLE_WORDS_MAX + 1, 0, 0 },
		{ "truncated", 1000, 0, 999 },
	};
	create_pool(SLAB_BYTES);
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct table_header header = { .descriptor.bucket_count = cases[i].bucket_count,
					       .word_count = cases[i].word_count };
		int r = load_response(FILE_A, header, cases[i].sent_word_count, false);
		if (r != -ECHILD)
			fail_msg("%s: returned %d", cases[i].name, r);
	}
	assert_int_equal(load_table(FILE_B, SLAB_WORDS), 0);
}

static void test_freed_extent_is_reused_after_a_grace_period(void **state)
{
	create_pool(SLAB_BYTES);
	assert_int_equal(load_table(FILE_A, 1024) ?: load_table(FILE_B, 1024), 0);
	assert_int_equal(fake_bpf.batch_update_count, 1);
	assert_true(unwind_table_pool_free_slot(pool, FILE_A));

	assert_int_equal(load_table(FILE_C, 1024), 0);
	assert_int_equal(get_slot(FILE_C)->table_offset, 0);
	assert_int_equal(fake_bpf.batch_update_count, 2);
	check_table(FILE_B, 1024);
	check_table(FILE_C, 1024);
}

static void test_only_idle_tables_are_evicted(void **state)
{
	create_pool(0); // rounded up to one slab
	assert_int_equal(load_table(FILE_A, SLAB_WORDS), 0);
	get_slot(FILE_A)->reported = true;
	fake_time_s += EVICTION_MIN_IDLE_S;
	assert_int_equal(load_table(FILE_B, 1024), -ENOSPC);
	unwind_table_pool_retry(pool, FILE_B);
	assert_int_equal(get_slot(FILE_B)->state, TABLE_OVER_BUDGET);
	assert_int_equal(unwind_table_pool_take_evictions(pool), 0);
	check_table(FILE_A, SLAB_WORDS);

	fake_time_s++;
	unwind_table_pool_retry(pool, FILE_B);
	assert_int_equal(load_table(FILE_B, 1024), 0);
	assert_int_equal(get_slot(FILE_A)->state, TABLE_UNKNOWN);
	assert_false(get_slot(FILE_A)->reported);
	assert_int_equal(unwind_table_pool_take_evictions(pool), 1);
	assert_int_equal(unwind_table_pool_take_evictions(pool), 0);
	assert_int_equal(fake_bpf.create_count, 1);
}

static void test_longest_idle_table_is_evicted_first(void **state)
{
	create_pool(SLAB_BYTES);
	assert_int_equal(load_table(FILE_A, HALF_SLAB_WORDS) ?: load_table(FILE_B, HALF_SLAB_WORDS),
			 0);
	fake_time_s += 1000;
	unwind_table_pool_get_use_times(pool)[FILE_A] = fake_time_s - 2 * EVICTION_MIN_IDLE_S;
	assert_int_equal(load_table(FILE_C, HALF_SLAB_WORDS), 0);
	assert_int_equal(get_slot(FILE_B)->state, TABLE_UNKNOWN);
	check_table(FILE_A, HALF_SLAB_WORDS);
	check_table(FILE_C, HALF_SLAB_WORDS);
}

static void test_table_over_the_budget_evicts_nothing(void **state)
{
	create_pool(SLAB_BYTES);
	assert_int_equal(load_table(FILE_A, 1024), 0);
	fake_time_s += 1000;
	assert_int_equal(load_table(FILE_B, SLAB_WORDS + 1), -ENOSPC);
	check_table(FILE_A, 1024);
}

static void test_preload_uses_half_the_budget_and_evicts_nothing(void **state)
{
	create_pool(SLAB_BYTES);
	assert_int_equal(preload_table(FILE_A, HALF_SLAB_WORDS), 0);
	fake_time_s += 1000;
	assert_int_equal(preload_table(FILE_B, 1024), -ENOSPC);
	assert_int_equal(load_table(FILE_C, HALF_SLAB_WORDS), 0);
	check_table(FILE_A, HALF_SLAB_WORDS);
}

static void test_bpf_failure_returns_enospc_and_leaves_the_pool_usable(void **state)
{
	create_pool(SLAB_BYTES);
	fake_bpf.create_error = -ENOMEM;
	assert_int_equal(load_table(FILE_A, 1024), -ENOSPC);
	fake_bpf.create_error = 0;
	fake_bpf.update_error = -EPERM;
	assert_int_equal(load_table(FILE_B, 1024), -ENOSPC);
	fake_bpf.update_error = 0;
	assert_int_equal(load_table(FILE_C, SLAB_WORDS), 0);
	check_table(FILE_C, SLAB_WORDS);
}

static void test_trim_frees_only_slabs_after_the_last_table(void **state)
{
	create_pool(4 * SLAB_BYTES);
	assert_int_equal(load_table(FILE_A, SLAB_WORDS + 1) ?: load_table(FILE_B, SLAB_WORDS), 0);
	assert_false(unwind_table_pool_can_trim(pool));
	assert_true(unwind_table_pool_free_slot(pool, FILE_B));
	assert_true(unwind_table_pool_can_trim(pool));

	int last_slab_fd = fake_bpf.slab_fds[2];
	unwind_table_pool_trim(pool);
	assert_false(unwind_table_pool_can_trim(pool));
	assert_int_equal(fcntl(last_slab_fd, F_GETFD), -1);
	assert_int_equal(fake_bpf.slab_fds[2], fake_bpf.slab_fds[0]);

	assert_int_equal(load_table(FILE_D, SLAB_WORDS), 0);
	check_table(FILE_A, SLAB_WORDS + 1);
	check_table(FILE_D, SLAB_WORDS);
}

static void test_unsupported_runtime_warnings_are_deduplicated_and_limited(void **state)
{
	create_pool(SLAB_BYTES);
	warning_count = 0;
	for (uint32_t i = 0; i < 80; i++) {
		struct table_header header = { .word_count = 128 };
		snprintf(header.unsupported.name, UNSUPPORTED_BYTES, "Runtime %u", i / 2);
		assert_int_equal(load_response(FILE_A + i, header, 128, false), 0);
		assert_int_equal(warning_count, MIN(i / 2 + 1, 32));
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_tables_are_aligned_and_may_span_slabs),
		cmocka_unit_test(test_table_larger_than_one_batch_of_slabs_is_loaded),
		cmocka_unit_test(test_load_begins_once_and_only_for_the_current_generation),
		cmocka_unit_test(test_invalid_response_is_rejected_and_allocates_nothing),
		cmocka_unit_test(test_freed_extent_is_reused_after_a_grace_period),
		cmocka_unit_test(test_only_idle_tables_are_evicted),
		cmocka_unit_test(test_longest_idle_table_is_evicted_first),
		cmocka_unit_test(test_table_over_the_budget_evicts_nothing),
		cmocka_unit_test(test_preload_uses_half_the_budget_and_evicts_nothing),
		cmocka_unit_test(test_bpf_failure_returns_enospc_and_leaves_the_pool_usable),
		cmocka_unit_test(test_trim_frees_only_slabs_after_the_last_table),
		cmocka_unit_test(test_unsupported_runtime_warnings_are_deduplicated_and_limited),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
