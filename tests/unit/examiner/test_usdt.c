#include "recorder/examiner/probes/usdt.h"
#include "tests/unit/unit.h"

#define NONE PT_REGS_NONE

// Registers are word indexes in the kernel's struct pt_regs.
static const struct {
	const char *arguments;
	size_t index;
	struct probe_argument expected; // a size of 0: unsupported
} CASES[] = {
#ifdef __x86_64__
	{ "8@%rdi", 0, { 0, 14, NONE, 1, 8 } },
	{ "8@%rdi -4@%r10d 1@%sil", 1, { 0, 7, NONE, 1, 4 } },
	{ "8@%rdi -4@%r10d 1@%sil", 2, { 0, 13, NONE, 1, 1 } },
	{ "8@$524288", 0, { 524288, NONE, NONE, 1, 8 } },
	{ "8@-24(%rbp)", 0, { -24, 4, NONE, 1, 8, true } },
	{ "8@(%rsp)", 0, { 0, 19, NONE, 1, 8, true } },
	{ "8@0x10(%rax,%rbx,8)", 0, { 16, 10, 5, 8, 8, true } },
	{ "4@64(,%rcx,4)", 0, { 64, NONE, 11, 4, 4, true } },
	{ "8@total(%rip)", 0 },
	{ "8@%r1", 0 },
	{ "8@(%rax", 0 },
	{ "8@$", 0 },
	{ "8@%rdi", 1 },
#else
	{ "8@x0 8@[sp, 24] -4@w19", 0, { 0, NONE, 0, 1, 8 } },
	{ "8@x0 8@[sp, 24] -4@w19", 1, { 24, 31, NONE, 1, 8, true } },
	{ "8@x0 8@[sp, 24] -4@w19", 2, { 0, NONE, 19, 1, 4 } },
	{ "8@524288", 0, { 524288, NONE, NONE, 1, 8 } },
	{ "8@[x29, #-8]", 0, { -8, 29, NONE, 1, 8, true } },
	{ "8@[x1, x2, lsl 3]", 0, { 0, 1, 2, 8, 8, true } },
	{ "8@[x1]", 0, { 0, 1, NONE, 1, 8, true } },
	{ "8@[x1, #:lo12:total]", 0 },
	{ "8@x31", 0 },
	{ "8@x0", 1 },
#endif
	{ "", 0 },
	{ "16@", 0 },
};

static void test_argument_forms_are_parsed_or_rejected(void **state)
{
	for (size_t i = 0; i < ARRAY_SIZE(CASES); i++) {
		struct probe_argument actual;
		if (!usdt_parse_argument(CASES[i].arguments, CASES[i].index, &actual))
			actual = (struct probe_argument){};
		if (memcmp(&actual, &CASES[i].expected, sizeof(actual)) != 0)
			fail_msg("argument %zu of '%s'", CASES[i].index, CASES[i].arguments);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_argument_forms_are_parsed_or_rejected),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
