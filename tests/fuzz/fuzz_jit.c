// Parses arbitrary bytes as a perf map or jitdump file, in two increments with a small index, and
// queries low addresses.
#include <sys/mman.h>

#include "common/io.h"
#include "recorder/examiner/jit/jit_files.h"

static void run_queries(int *fds, uint64_t file_size)
{
	_cleanup_close_ int fd = fds[FD_EXTRA] = memfd_create("queries", 0);
	write_all(fd, &(struct jit_request){ file_size, file_size, 600 },
		  sizeof(struct jit_request));
	for (uint64_t i = 0; i < 64; i++)
		write_all(fd, &(struct jit_query){ 97 * i, 20 * i }, sizeof(struct jit_query));
	lseek(fd, 0, SEEK_SET);

	_cleanup_(buffer_deinit) struct buffer results = {};
	if (jit_files_symbolize(fds, 512, &results) < 0)
		abort();
	for (struct cursor c = buffer_cursor(&results); c.left;) {
		uint32_t size = cursor_le32(&c);
		if (size > JIT_RECORD_MAX || !cursor_take(&c, size))
			abort();
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	_cleanup_close_ int input = memfd_create("input", 0), index = memfd_create("index", 0);
	int fds[JOB_FDS] = { [FD_INPUT] = input, [FD_OUTPUT] = index };
	write_all(input, data, size);
	run_queries(fds, size / 2);
	run_queries(fds, size);
	return 0;
}
