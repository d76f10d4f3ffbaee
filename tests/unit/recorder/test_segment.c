// Decoding of truncated, corrupt and reordered segments.
#include "format/block.h"
#include "tests/unit/recorder/spool_fixture.h"

enum {
	BLOCKS = 4,
	BLOCK_SAMPLES = 8,
	ACCOUNTED = BLOCKS * (BLOCK_SAMPLES + 1),
};

struct encoded_segment {
	struct buffer bytes;
	size_t block_offsets[BLOCKS + 1];
};

static void encoded_segment_deinit(struct encoded_segment *s)
{
	buffer_deinit(&s->bytes);
}

static struct encoded_segment encode_segment(void)
{
	start_writer(write_without_sync, 0);
	run_for_seconds(BLOCKS - 1, BLOCK_SAMPLES);
	add_samples(BLOCK_SAMPLES);
	spool_writer_count_lost(fixture.writer, LOST_RING_FULL, 1);
	fixture.submitted++;
	finish_and_read_spool();

	struct encoded_segment encoded = {};
	_cleanup_(spool_reader_deinit) struct spool_reader reader = spool_reader_open();
	_cleanup_(segment_freep) struct segment *s = spool_reader_next(&reader);
	assert_non_null(s);
	assert_int_equal(spool_read_bytes(&reader.file, &encoded.bytes), 0);

	struct cursor remaining = buffer_cursor(&encoded.bytes);
	struct block block;
	for (size_t i = 0; i < BLOCKS && block_next(&remaining, &block); i++)
		encoded.block_offsets[i + 1] = encoded.block_offsets[i] + block.size;
	assert_int_equal(encoded.block_offsets[BLOCKS], encoded.bytes.size);
	return encoded;
}

static struct read_totals decode_and_count(const void *bytes, size_t size, uint64_t count_in_name)
{
	struct read_totals totals = {};
	_cleanup_(segment_freep) struct segment *s = NULL;
	assert_int_equal(segment_decode(bytes, size, count_in_name, &s), 0);
	check_and_count_segment(s, &totals);
	if (s->samples.count)
		assert_string_equal(s->host.name, "host");
	return totals;
}

static size_t find_block_index(const struct encoded_segment *s, size_t offset)
{
	size_t i = 0;
	while (s->block_offsets[i + 1] <= offset)
		i++;
	return i;
}

static void test_truncation_at_every_offset_is_accounted_for(void **state)
{
	_cleanup_(encoded_segment_deinit) struct encoded_segment s = encode_segment();
	for (size_t size = 0; size < s.bytes.size; size++) {
		if (size < BLOCK_HEADER_SIZE) {
			assert_int_equal(segment_decode(s.bytes.data, size, ACCOUNTED, NULL),
					 -EBADMSG);
			continue;
		}
		size_t complete_blocks = find_block_index(&s, size),
		       tail_bytes = size - s.block_offsets[complete_blocks];
		struct read_totals totals = decode_and_count(s.bytes.data, size, ACCOUNTED);
		assert_int_equal(totals.samples, complete_blocks * BLOCK_SAMPLES);
		assert_int_equal(totals.accounted, ACCOUNTED);
		assert_int_equal(totals.damaged_bytes, tail_bytes);

		// Without a count from the file name, the last complete block header provides it.
		assert_int_equal(decode_and_count(s.bytes.data, size, 0).accounted,
				 (complete_blocks + (tail_bytes >= BLOCK_HEADER_SIZE)) *
					 (BLOCK_SAMPLES + 1));
	}
}

static void test_any_bit_flip_loses_exactly_one_block(void **state)
{
	_cleanup_(encoded_segment_deinit) struct encoded_segment s = encode_segment();
	for (size_t bit = 0; bit < 8 * s.bytes.size; bit++) {
		size_t offset = bit / 8, corrupt_block = find_block_index(&s, offset);
		s.bytes.data[offset] ^= 1 << bit % 8;
		struct read_totals totals = decode_and_count(s.bytes.data, s.bytes.size, ACCOUNTED);
		assert_int_equal(totals.samples, (BLOCKS - 1) * BLOCK_SAMPLES);
		assert_int_equal(totals.lost[LOST_DAMAGED], BLOCK_SAMPLES + 1);
		assert_int_equal(totals.accounted, ACCOUNTED);
		assert_int_equal(totals.damaged_bytes, s.block_offsets[corrupt_block + 1] -
							       s.block_offsets[corrupt_block]);

		bool in_last_header = offset - s.block_offsets[BLOCKS - 1] < BLOCK_HEADER_SIZE;
		if (bit % 8 == 0 && !in_last_header)
			assert_int_equal(decode_and_count(s.bytes.data, s.bytes.size, 0).accounted,
					 ACCOUNTED);
		s.bytes.data[offset] ^= 1 << bit % 8;
	}
}

static void test_reordered_duplicate_and_foreign_blocks_are_skipped(void **state)
{
	// In `layout`, a digit is a block of the original segment, a letter is a block of another
	// segment, and a dot is 100 zero bytes.
	static const struct {
		const char *layout;
		size_t blocks_read;
	} cases[] = {
		{ "0123", 4 }, { "01123", 4 },	  { "01230123", 4 },  { "0213", 3 },
		{ "0b23", 3 }, { "0123abcd", 4 }, { ".0.1.2.3.", 4 }, { "123", 3 },
	};
	_cleanup_(encoded_segment_deinit) struct encoded_segment original = encode_segment();
	fixture_reset();
	fixture.boot_ns += 1000 * NS_PER_S;
	_cleanup_(encoded_segment_deinit) struct encoded_segment other = encode_segment();

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		_cleanup_(buffer_deinit) struct buffer bytes = {};
		for (const char *c = cases[i].layout; *c; c++) {
			const struct encoded_segment *from = *c >= 'a' ? &other : &original;
			size_t n = *c - (*c >= 'a' ? 'a' : '0');
			if (*c == '.')
				buffer_append(&bytes, (uint8_t[100]){}, 100);
			else
				buffer_append(&bytes, from->bytes.data + from->block_offsets[n],
					      from->block_offsets[n + 1] - from->block_offsets[n]);
		}
		struct read_totals totals = decode_and_count(bytes.data, bytes.size, 0);
		if (totals.samples != cases[i].blocks_read * BLOCK_SAMPLES ||
		    totals.accounted != ACCOUNTED)
			fail_msg("%s: %zu samples", cases[i].layout, (size_t)totals.samples);
	}
}

static void test_segment_file_names_are_validated(void **state)
{
	static const struct {
		const char *name;
		bool valid;
	} cases[] = {
		{ "000000000007.seg", true },
		{ "000000000007-990-3.seg", true },
		{ "000000000007-990-3-500-2.seg", true },
		{ "18446744073709551615-4294967295-0.seg", true },
		{ "000000000007-990.seg", false },
		{ "000000000007-990-3-0-0.seg", false },
		{ "000000000007-4294967296-0.seg", false },
		{ "000000000007-1-18446744073709551615.seg", false },
		{ "000000000007--1-0.seg", false },
		{ "000000000007-990-3.seg.tmp", false },
		{ "000000000007-1-2-3-4-5.seg", false },
		{ "7-990-3.seg", false },
		{ "-", false },
		{ "", false },
	};
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		if (spool_entry_parse(cases[i].name, &(struct spool_entry){}) != cases[i].valid)
			fail_msg("%s", cases[i].name);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		SPOOL_TEST(test_truncation_at_every_offset_is_accounted_for),
		SPOOL_TEST(test_any_bit_flip_loses_exactly_one_block),
		SPOOL_TEST(test_reordered_duplicate_and_foreign_blocks_are_skipped),
		cmocka_unit_test(test_segment_file_names_are_validated),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
