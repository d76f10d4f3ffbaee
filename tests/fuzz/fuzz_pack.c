// Fuzzes the pack reader through input_require(), as the commands use it. The index checksum is
// recomputed, since it would otherwise reject nearly every mutation.
#include <sys/mman.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "uploader/cli/inspect_summary.h"

static void repair_checksum(int fd, const uint8_t *bytes, size_t size)
{
	struct cursor trailer = cursor_at(cursor_of(bytes, size), size - 24);
	uint64_t index_size = cursor_le64(&trailer);
	if (size < 32 || index_size > size - 32)
		return;
	uint64_t checksum = htole64(XXH3_64bits(bytes + size - 32 - index_size, index_size + 16));
	if (pwrite(fd, &checksum, sizeof(checksum), size - 16) < 0)
		abort();
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	// Discard corruption warnings. libFuzzer logs to its saved copy of the original stream.
	stderr = fopen("/dev/null", "we");
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
	_cleanup_close_ int fd = memfd_create("pack", MFD_CLOEXEC);
	if (write_all(fd, bytes, size) < 0)
		abort();
	repair_checksum(fd, bytes, size);

	char path[32];
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	_cleanup_(input_freep) struct input *in = NULL;
	_cleanup_(inspect_summary_deinit) struct inspect_summary summary = {};
	if (input_require(path, &in) == 0 && inspect_summary_add_input(&summary, in, path) == 0)
		assert(summary.segment_bytes + summary.object_bytes + summary.debug_bytes <= size);
	return 0;
}
