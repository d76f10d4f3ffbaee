#include "uploader/symbolizer/sources/minidebug.h"

#include <sys/mman.h>

#include "common/binary/elf/minidebug.h"

int minidebug_open(const struct symbol_file *program, struct symbol_file **ret)
{
	_cleanup_(buffer_deinit) struct buffer image = {};
	int r = minidebug_decompress(program->elf, &image);
	if (r < 0)
		return r;
	_cleanup_close_ int fd = memfd_create("gnu_debugdata", MFD_CLOEXEC);
	if (fd < 0)
		return -errno;
	struct file_range range;
	r = write_all(fd, image.data, image.size) ?: file_range_of(fd, &range);
	if (r < 0)
		return r;
	take_fd(&fd);
	return symbol_file_adopt(&range, program->path, ret);
}
