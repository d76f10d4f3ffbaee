#include "tests/unit/unit.h"

#include "common/interner.h"
#include "common/text.h"
#include "common/units.h"

static void test_leb128_round_trips(void **state)
{
	uint64_t seed = 1;
	for (int i = 0; i < 1000; i++) {
		uint64_t value = random_next(&seed) >> (i % 64);
		_cleanup_(buffer_deinit) struct buffer b = {};
		buffer_uleb(&b, value);
		struct cursor complete = buffer_cursor(&b),
			      truncated = cursor_of(b.data, b.size - 1);
		assert_int_equal(cursor_uleb(&complete), value);
		assert_false(complete.failed || complete.left);
		assert_int_equal(cursor_uleb(&truncated), 0);
		assert_true(truncated.failed);
	}

	// DWARF 5, table 7.8.
	struct cursor c = cursor_of("\x7e\xff\x00\x81\x7f\x80\x7f", 7);
	assert_int_equal(cursor_sleb(&c), -2);
	assert_int_equal(cursor_sleb(&c), 127);
	assert_int_equal(cursor_sleb(&c), -127);
	assert_int_equal(cursor_sleb(&c), -128);
}

static void test_interner_assigns_ids_in_insertion_order(void **state)
{
	_cleanup_(interner_deinit) struct interner t = {};
	for (int round = 0; round < 2; round++) {
		for (uint32_t i = 0; i < 5000; i++) {
			char key[16];
			uint32_t id;
			int n = snprintf(key, sizeof(key), "%.0u", i);
			assert_int_equal(interner_add(&t, key, n, &id), round == 0);
			assert_int_equal(id, i);
			assert_string_equal(interner_key(&t, id), key);
		}
	}
	uint32_t id;
	assert_false(interner_find(&t, "5000", 4, &id));
	interner_clear(&t);
	assert_false(interner_find(&t, "1", 1, &id));
}

static void test_invalid_and_control_bytes_are_escaped(void **state)
{
	static const struct {
		const char *bytes, *utf8, *printable;
	} cases[] = {
		{ "", "", "" },
		{ "é😀", "é😀", "é😀" },
		{ "é\xc3", "é\uFFFD", "é\\xc3" },
		{ "\xc0\x80", "\uFFFD\uFFFD", "\\xc0\\x80" },
		{ "\xed\xa0\x80", "\uFFFD\uFFFD\uFFFD", "\\xed\\xa0\\x80" },
		{ "\033[2J\n", "\033[2J\n", "\\x1b[2J\\x0a" },
		{ "\xc2\x9b", "\xc2\x9b", "\\xc2\\x9b" },
	};
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		_cleanup_(buffer_deinit) struct buffer a = {}, b = {};
		text_append_utf8(&a, cases[i].bytes, strlen(cases[i].bytes));
		text_append_printable(&b, cases[i].bytes, strlen(cases[i].bytes));
		assert_string_equal((char *)a.data, cases[i].utf8);
		assert_string_equal((char *)b.data, cases[i].printable);
	}
}

static void test_parse_counts_sizes_and_durations(void **state)
{
	static const struct {
		int (*parse)(const char *, uint64_t *);
		const char *text;
		int64_t expected;
	} cases[] = {
		{ parse_size, "64M", 64 * MIB },
		{ parse_size, " 1.5 gib\r\n", 1536 * MIB },
		{ parse_size, "4096", 4096 },
		{ parse_size, "-1", -EINVAL },
		{ parse_size, "1,5G", -EINVAL },
		{ parse_size, "99999999999T", -ERANGE },
		{ parse_duration, "500ms", 500 * NS_PER_MS },
		{ parse_duration, "1H30m", 5400 * NS_PER_S },
		{ parse_duration, ".5", 500 * NS_PER_MS },
		{ parse_duration, "1h30", -EINVAL },
		{ parse_duration, "", -EINVAL },
		{ parse_count, "99", 99 },
		{ parse_count, "9.9", -EINVAL },
		{ parse_count, "9x", -EINVAL },
	};
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		uint64_t value = 0;
		int r = cases[i].parse(cases[i].text, &value);
		if ((r < 0 ? r : (int64_t)value) != cases[i].expected)
			fail_msg("'%s': r=%d value=%ju", cases[i].text, r, (uintmax_t)value);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_leb128_round_trips),
		cmocka_unit_test(test_interner_assigns_ids_in_insertion_order),
		cmocka_unit_test(test_invalid_and_control_bytes_are_escaped),
		cmocka_unit_test(test_parse_counts_sizes_and_durations),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
