#include "tests/unit/unit.h"

#include <sys/mman.h>

#include "common/binary/elf/identify.h"
#include "common/text.h"

static void check_htlhash(const void *bytes, size_t size, const char *expected)
{
	_cleanup_close_ int fd = memfd_create("file", 0);
	uint8_t hash[HTLHASH_SIZE];
	char text[2 * HTLHASH_SIZE + 1];
	assert_int_equal(write_all(fd, bytes, size), 0);
	assert_int_equal(file_compute_htlhash(&(struct file_range){ fd, 0, size }, hash), 0);
	assert_string_equal(hex_encode(hash, sizeof(hash), text), expected);
}

static void test_htlhash(void **state)
{
	uint8_t bytes[10000];
	for (size_t i = 0; i < sizeof(bytes); i++)
		bytes[i] = i % 251;
	check_htlhash("", 0, "af5570f5a1810b7af78caf4bc70a660f");
	check_htlhash("abc", 3, "a7e79e8a85da69bad5c3fea209342ac9");
	check_htlhash(bytes, sizeof(bytes), "29e3194e821b97b5565d43a5156ad97a");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_htlhash),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
