#include "tests/unit/unit.h"

#include "recorder/files/mapped_file.h"
#include "recorder/system/host.h"

static void test_kernels_with_the_usercopy_deadlock_are_recognized(void **state)
{
	static const struct {
		const char *release, *version;
		bool expected;
	} cases[] = {
		{ "5.14.0-427.13.1.el9_4.x86_64", "#1 SMP PREEMPT_DYNAMIC", false },
		{ "5.15.0-91-generic", "#101-Ubuntu SMP", false },
		{ "5.18.19", "#1 SMP", false },
		{ "5.19.0-50-generic", "#50-Ubuntu SMP", true },
		{ "5.19.17", "#1 SMP", true },
		{ "6.0.19", "#1 SMP", true },
		{ "6.1.35", "#1 SMP", true },
		{ "6.1.36", "#1 SMP", false },
		{ "6.1.0-9-amd64", "#1 SMP PREEMPfalseDYNAMIC Debian 6.1.27-1 (2023-05-08)", true },
		{ "6.1.0-10-amd64", "#1 SMP PREEMPfalseDYNAMIC Debian 6.1.38-2 (2023-07-27)",
		  false },
		{ "6.1.0-10-amd64", "#1 SMP", true },
		{ "6.1.20-custom", "#1 SMP Debian 12.2.0", true },
		{ "6.2.16-3-pve", "#1 SMP", true },
		{ "6.3.9", "#1 SMP", true },
		{ "6.3.10", "#1 SMP", false },
		{ "6.4-rc1", "#1 SMP", false },
		{ "6.12.43+deb13-amd64", "#1 SMP Debian 6.12.43-1 (2025-08-27)", false },
		{ "10.0.0", "#1", false },
		{ "", "", false },
	};
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		if (kernel_can_deadlock(cases[i].release, cases[i].version) != cases[i].expected)
			fail_msg("%s %s", cases[i].release, cases[i].version);
}

static void test_reversed_path_is_converted_to_a_path(void **state)
{
	char path[PATH_BYTES + 8];
	assert_string_equal(path_from_parts("", 0, false, path), "");
	assert_string_equal(path_from_parts("ls\0bin\0usr", 11, false, path), "/usr/bin/ls");
	assert_string_equal(path_from_parts("ls\0bin", 7, true, path), ".../bin/ls");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_kernels_with_the_usercopy_deadlock_are_recognized),
		cmocka_unit_test(test_reversed_path_is_converted_to_a_path),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
