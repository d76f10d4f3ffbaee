// Tests of the HotSpot code record decoder, for cases that the Java workloads do not cover.
#include "format/runtimes/hotspot.h"
#include "tests/unit/unit.h"
#include "uploader/import/runtimes/hotspot.h"

#define NAMES "\3\0a/B\1\0c\6\0B.java"
#define BYTES(text) text, sizeof(text) - 1

static void test_line_table_lookup(void **state)
{
	// Line 300 at bytecode 0, 302 at 4, and back to 299 at 6.
	static const struct {
		const char *name, *bytes;
		size_t size;
		uint32_t position, expected_line;
	} cases[] = {
		{ "at an entry", BYTES("\0" NAMES "\377\0\330\6\42\377\4\5\0"), 5, 302 },
		{ "between entries", BYTES("\0" NAMES "\377\0\330\6\42\377\4\5\0"), 4, 300 },
		{ "negative line delta", BYTES("\0" NAMES "\377\0\330\6\42\377\4\5\0"), 9, 299 },
		{ "biased", BYTES("\2" NAMES "\377\1\331\7\42\377\5\6\0"), 9, 299 },
		{ "no position", BYTES("\0" NAMES "\377\0\330\6\0"), 0, 0 },
		{ "no table", BYTES("\0" NAMES), 5, 0 },
		{ "truncated table", BYTES("\0" NAMES "\377\0\330\6\42"), 9, 0 },
	};

	_cleanup_(profile_freep) struct profile *p = NULL;
	assert_int_equal(profile_new(&p), 0);
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct code_frames out = { .profile = p };
		struct cursor code = cursor_of(cases[i].bytes, cases[i].size);
		assert_int_equal(hotspot_decode(code, cases[i].position, &out), 0);
		if (out.count != 1 || out.lines[0].line != cases[i].expected_line)
			fail_msg("%s: line %u", cases[i].name, out.lines[0].line);
	}
}

static void test_record_truncated_in_names_is_rejected(void **state)
{
	for (size_t size = 0; size < sizeof(NAMES); size++) {
		struct code_frames out = {};
		assert_int_equal(hotspot_decode(cursor_of("\0" NAMES, size), 1, &out), -EBADMSG);
	}
}

static void test_long_name_is_truncated_with_ellipsis(void **state)
{
	uint8_t code[3 + HOTSPOT_NAME_MAX] = { HOTSPOT_STUB, 0xff, 0xff };
	memset(code + 3, 'x', HOTSPOT_NAME_MAX);
	_cleanup_(profile_freep) struct profile *p = NULL;
	assert_int_equal(profile_new(&p), 0);
	struct code_frames out = { .profile = p };
	assert_int_equal(hotspot_decode(cursor_of(code, sizeof(code)), 0, &out), 0);
	const char *name = profile_get_string(p, p->functions.items[out.lines[0].function].name);
	assert_string_equal(name + HOTSPOT_NAME_MAX - 1, "x…");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_line_table_lookup),
		cmocka_unit_test(test_record_truncated_in_names_is_rejected),
		cmocka_unit_test(test_long_name_is_truncated_with_ellipsis),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
