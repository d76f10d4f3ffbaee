// Tests the reduction of CFI expressions to rules, and the unwind step, on the host.
#include "tests/unit/unit.h"

#include "bpf/unwind/step.h"
#include "recorder/examiner/unwind/cfi/expression.h"
#include "recorder/examiner/unwind/table_encoder.h"

#define BASE 0x7000
#define WORDS 64

// Word i of the stack holds 0x100 + i, unless a test has changed it.
struct stack_memory {
	uint64_t words[WORDS];
	int reads;
};

STEP_INLINE bool stack_read(struct stack_memory *memory, __u64 address, __u64 *ret)
{
	memory->reads++;
	if (address % 8 || address - BASE >= 8 * WORDS)
		return false;
	*ret = memory->words[(address - BASE) / 8];
	return true;
}

static void init_frame(struct frame_registers *regs, struct stack_memory *memory)
{
	*regs = (struct frame_registers){ .interrupted = true, .values[REG_SP] = BASE };
	*memory = (struct stack_memory){};
	for (int i = 0; i < WORDS; i++)
		memory->words[i] = 0x100 + i;
}

static struct unwind_rule make_cfa_rule(uint8_t reg, int32_t bytes)
{
	struct unwind_rule rule = { RULE_CFA, reg, NO_REGISTER, .cfa_off = bytes };
	rule_set_location(&rule, SAVED_RA, LOCATION_AT_CFA, -1);
	return rule;
}

static void test_saved_register_is_read_lazily(void **state)
{
	struct frame_registers regs;
	struct stack_memory memory;
	init_frame(&regs, &memory);
	memory.words[2] = BASE + 8 * 10;

	struct unwind_rule saves_fp = make_cfa_rule(REG_SP, 32),
			   preserves_fp = make_cfa_rule(REG_SP, 16);
	rule_set_location(&saves_fp, SAVED_FP, LOCATION_AT_CFA, -2);
	assert_int_equal(step_by_rule(&regs, &memory, &saves_fp), STEP_CALLER);
	assert_int_equal(step_by_rule(&regs, &memory, &preserves_fp), STEP_CALLER);
	assert_int_equal(regs.pc, 0x105);
	assert_int_equal(memory.reads, 2);

	assert_int_equal(step_by_rule(&regs, &memory, &RULE_FRAME_POINTER), STEP_CALLER);
	assert_int_equal(regs.pc, 0x10b);
	assert_int_equal(regs.values[REG_SP], BASE + 8 * 12);
}

static void test_scratch_registers_are_known_only_in_interrupted_frame(void **state)
{
	struct frame_registers regs;
	struct stack_memory memory;
	init_frame(&regs, &memory);
	regs.values[5] = 0x4242;
	regs.values[REG_FP] = 0x1234;

	struct unwind_rule vfork_like = make_cfa_rule(REG_SP, 0);
	rule_set_location(&vfork_like, SAVED_RA, LOCATION_REGISTER, 5);
	assert_int_equal(step_by_rule(&regs, &memory, &vfork_like), STEP_CALLER);
	assert_int_equal(regs.pc, 0x4242);
	assert_int_equal(regs.values[REG_FP], 0x1234);
	assert_int_equal(step_by_rule(&regs, &memory, &vfork_like), TRUNCATED_UNSUPPORTED);
}

static void test_cfa_is_loaded_from_stack(void **state)
{
	struct frame_registers regs;
	struct stack_memory memory;
	init_frame(&regs, &memory);
	regs.values[9] = 4;
	memory.words[5] = BASE + 8 * 20;

	struct unwind_rule rule = make_cfa_rule(REG_SP, 8);
	rule.kind = RULE_CFA_LOADED;
	rule.index_reg = 9;
	rule.loaded_off = 8;
	assert_int_equal(step_by_rule(&regs, &memory, &rule), STEP_CALLER);
	assert_int_equal(regs.pc, 0x100 + 20);
}

static void test_failed_step_returns_truncation_reason(void **state)
{
	struct unwind_rule undefined_ra = make_cfa_rule(REG_SP, 8);
	rule_set_location(&undefined_ra, SAVED_RA, LOCATION_UNDEFINED, 0);
	const struct {
		struct unwind_rule rule;
		int expected;
	} cases[] = {
		{ make_cfa_rule(REG_SP, 0), TRUNCATED_BAD_FRAME },
		{ make_cfa_rule(REG_SP, 8 * WORDS + 8), TRUNCATED_STACK_READ },
		{ make_cfa_rule(REG_COUNT, 8), TRUNCATED_UNSUPPORTED },
		{ undefined_ra, TRUNCATED_UNSUPPORTED },
		{ make_cfa_rule(REG_SP, 16), STEP_ROOT },
	};
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct frame_registers regs;
		struct stack_memory memory;
		init_frame(&regs, &memory);
		memory.words[1] = 0;
		assert_int_equal(step_by_rule(&regs, &memory, &cases[i].rule), cases[i].expected);
	}
}

// A compromised examiner can write arbitrary rules. The sanitizers also check this test.
static void test_random_rule_returns_valid_result(void **state)
{
	uint64_t seed = 1;
	for (int i = 0; i < 100000; i++) {
		struct frame_registers regs;
		struct stack_memory memory;
		struct unwind_rule rule;
		uint64_t bits[2] = { random_next(&seed), random_next(&seed) };
		memcpy(&rule, bits, sizeof(rule));
		rule.cfa_reg %= 2 * REG_COUNT;
		rule.cfa_off %= 8 * WORDS;
		init_frame(&regs, &memory);
		assert_in_range(step_by_rule(&regs, &memory, &rule), STEP_CALLER, STEP_ROOT);
		assert_in_range(memory.reads, 0, 3);
	}
}

static void test_short_rule_is_equivalent_to_long_rule(void **state)
{
	uint64_t seed = 7, short_count = 0;
	for (int i = 0; i < 100000; i++) {
		struct unwind_rule rule = make_cfa_rule(random_next(&seed) % 2 ? REG_SP : REG_FP,
							8 * (int)(random_next(&seed) % 40) - 16),
				   expanded;
		rule.cfa_off += random_next(&seed) % 8 ? 0 : 1 << 16;
		rule.kind = random_next(&seed) % 8 ? RULE_CFA : RULE_CFA_LOADED;
		for (enum saved which = 0; which < SAVED_COUNT; which++)
			rule_set_location(&rule, which,
					  random_next(&seed) % (LOCATION_REGISTER + 1),
					  -(int)(random_next(&seed) % 4) -
						  (random_next(&seed) % 8 ? 0 : 256));
		union short_rule shortened = rule_encode_short(&rule, RUNTIME_NONE);
		if (shortened.kind == SHORT_TOO_LONG) {
			assert_false(shortened.flags & SHORT_IS_SIMPLE);
			continue;
		}
		short_count++;
		rule_expand(shortened, &expanded);

		struct frame_registers expected, actual;
		struct stack_memory memory;
		init_frame(&expected, &memory);
		expected.values[REG_FP] = BASE + 64;
		actual = expected;
		assert_int_equal(step_by_rule(&actual, &memory, &expanded),
				 step_by_rule(&expected, &memory, &rule));
		assert_memory_equal(&actual, &expected, sizeof(actual));
	}
	assert_in_range(short_count, 1000, 50000);
}

static void test_cfi_expression_reduces_to_linear_value(void **state)
{
#define CODE(bytes) bytes, sizeof(bytes) - 1
	static const struct {
		const char *bytes;
		size_t size;
		uint64_t pc;
		struct linear_value expected; // NO_REGISTER: it must be rejected
	} cases[] = {
		{ CODE("\x76\x78\x06"), 0, { 6, NO_REGISTER, true, -8 } },
		{ CODE("\x77\x28\x06\x23\x08"), 0, { 7, NO_REGISTER, true, 40, 8 } },
		{ CODE("\x77\x08\x79\x00\x38\x1e\x22\x06\x23\x08"), 0, { 7, 9, true, 8, 8 } },
#ifdef __x86_64__ // a PLT stub, before and after its push
		{ CODE("\x77\x08\x80\x00\x3f\x1a\x3b\x2a\x33\x24\x22"),
		  0x1a,
		  { 7, NO_REGISTER, false, 8 } },
		{ CODE("\x77\x08\x80\x00\x3f\x1a\x3b\x2a\x33\x24\x22"),
		  0x1b,
		  { 7, NO_REGISTER, false, 16 } },
#endif
		{ CODE("\x77\x08\x06\x06"), 0, { NO_REGISTER } },
		{ CODE("\x77\x08\x76\x00\x22"), 0, { NO_REGISTER } },
		{ CODE("\x22"), 0, { NO_REGISTER } },
		{ CODE("\x77"), 0, { NO_REGISTER } },
	};
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		const struct linear_value *expected = &cases[i].expected;
		struct linear_value actual;
		bool used_pc;
		bool reduced = expression_reduce(cursor_of(cases[i].bytes, cases[i].size),
						 cases[i].pc, &actual, &used_pc);
		assert_int_equal(reduced, expected->reg != NO_REGISTER);
		if (reduced &&
		    (actual.reg != expected->reg || actual.index_reg != expected->index_reg ||
		     actual.loaded != expected->loaded || actual.offset != expected->offset ||
		     actual.loaded_off != expected->loaded_off || used_pc != !!cases[i].pc))
			fail_msg("case %zu", i);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_saved_register_is_read_lazily),
		cmocka_unit_test(test_scratch_registers_are_known_only_in_interrupted_frame),
		cmocka_unit_test(test_cfa_is_loaded_from_stack),
		cmocka_unit_test(test_failed_step_returns_truncation_reason),
		cmocka_unit_test(test_random_rule_returns_valid_result),
		cmocka_unit_test(test_short_rule_is_equivalent_to_long_rule),
		cmocka_unit_test(test_cfi_expression_reduces_to_linear_value),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
