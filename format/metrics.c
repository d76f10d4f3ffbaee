#include "format/metrics.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>

#include "common/io.h"

void metrics_declare(struct buffer *text, const char *name, const char *type, const char *help)
{
	buffer_printf(text, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

void metrics_value(struct buffer *text, const char *name, const char *label,
		   const char *label_value, uint64_t value)
{
	if (label)
		buffer_printf(text, "%s{%s=\"%s\"} %" PRIu64 "\n", name, label, label_value, value);
	else
		buffer_printf(text, "%s %" PRIu64 "\n", name, value);
}

void metrics_single(struct buffer *text, const char *name, const char *type, const char *help,
		    uint64_t value)
{
	metrics_declare(text, name, type, help);
	metrics_value(text, name, NULL, NULL, value);
}

int metrics_publish(const struct buffer *text, int dir_fd, const char *path, mode_t mode)
{
	_cleanup_(buffer_deinit) struct buffer name = {};
	buffer_printf(&name, "%s.new", path);
	if (text->failed || name.failed)
		return -ENOMEM;
	const char *temporary = (const char *)name.data;

	unlinkat(dir_fd, temporary, 0);
	_cleanup_close_ int fd =
		openat(dir_fd, temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
	if (fd < 0)
		return -errno;
	int r = write_all(fd, text->data, text->size);
	if (r == 0 && (fchmod(fd, mode) < 0 || renameat(dir_fd, temporary, dir_fd, path) < 0))
		r = -errno;
	if (r < 0)
		unlinkat(dir_fd, temporary, 0);
	return r;
}
