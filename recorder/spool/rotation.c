// The recorder runs as root in a directory of the user, so nothing here follows a symbolic link or
// deletes a directory that is not a spool.
#include "recorder/spool/rotation.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "common/log.h"
#include "format/spool.h"

#define OLD_SUFFIX ".old"

static int open_recorded_spool(const char *path, struct spool **ret)
{
	struct stat st;
	_cleanup_close_ int fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	if (fd < 0)
		return -errno;
	if (fstatat(fd, SPOOL_LOCK_NAME, &st, AT_SYMLINK_NOFOLLOW) < 0)
		return -EMEDIUMTYPE;
	return spool_open_at(fd, ".", ret) ?: spool_is_recording(*ret) ? -EBUSY : 0;
}

static int check_entry_name(void *context, const char *name)
{
	return spool_is_area_name(name) || skip_prefix(name, "recorder.") ? 0 : -ENOTEMPTY;
}

static int delete_file(void *dir_fd, const char *name)
{
	return unlinkat(*(int *)dir_fd, name, 0) < 0 ? -errno : 0;
}

static int delete_spool(const char *path)
{
	_cleanup_(spool_freep) struct spool *s = NULL;
	int r = open_recorded_spool(path, &s) ?: directory_visit(s->fd, check_entry_name, NULL);
	if (r < 0)
		return r == -ENOENT ? 0 : r;
	for (int area = 0; area < SPOOL_AREA_COUNT && r == 0; area++) {
		r = directory_visit(s->area_fds[area], delete_file, &s->area_fds[area]);
		unlinkat(s->fd, spool_area_name(area), AT_REMOVEDIR);
	}
	return r ?: directory_visit(s->fd, delete_file, &s->fd) ?: rmdir(path) < 0 ? -errno : 0;
}

// An empty spool, as a failed start leaves, must not displace a recording.
static bool needs_rotation(const char *path)
{
	_cleanup_(spool_freep) struct spool *s = NULL;
	_cleanup_vec_ struct spool_entries segments = {};
	if (open_recorded_spool(path, &s) < 0)
		return false;
	for (int area = 0; area < SPOOL_OBJECTS; area++)
		spool_list(s, area, &segments);
	return segments.count;
}

int spool_rotate(const char *path)
{
	if (!needs_rotation(path))
		return 0;
	_cleanup_(buffer_deinit) struct buffer old = {};
	buffer_printf(&old, "%s" OLD_SUFFIX, path);
	int r = old.failed ? -ENOMEM : delete_spool((char *)old.data);
	r = r ?: rename(path, (char *)old.data) < 0 ? -errno : 0;
	if (r == 0)
		log_info("moved the previous recording to %s" OLD_SUFFIX, path);
	else
		log_error("cannot move %s to %s" OLD_SUFFIX
			  ": %s. Move that away, or pass --spool DIR",
			  path, path,
			  r == -EMEDIUMTYPE || r == -ENOTDIR ? "it exists and is not a spool"
							     : strerror(-r));
	return r;
}
