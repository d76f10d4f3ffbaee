#include "recorder/files/debug_file.h"

#include <sys/stat.h>

#include "common/text.h"
#include "recorder/system/procfs.h"

#define SYSTEM_DEBUG_DIRECTORY "/usr/lib/debug"

static bool format_debug_path(const struct mapping_snapshot *snapshot,
			      const struct bundle_info *description, int location,
			      char ret[static PATH_MAX])
{
	if (location == DEBUG_BY_BUILD_ID) {
		char id[2 * GNU_BUILD_ID_MAX + 3] = {};
		hex_encode(description->identity.gnu_build_id,
			   description->identity.gnu_build_id_size, id);
		snprintf(ret, PATH_MAX, SYSTEM_DEBUG_DIRECTORY "/.build-id/%.2s/%s.debug", id,
			 id + 2);
		return *id;
	}
	snprintf(ret, PATH_MAX, "%s%.*s%s%s",
		 location == DEBUG_BY_PATH ? SYSTEM_DEBUG_DIRECTORY : "",
		 (int)(basename(snapshot->path) - snapshot->path), snapshot->path,
		 location == DEBUG_IN_SUBDIRECTORY ? ".debug/" : "", description->debug_link);
	return *description->debug_link && !strchr(description->debug_link, '/');
}

static bool is_recorder_root(int root_fd)
{
	struct stat target_root, recorder_root;
	return fstat(root_fd, &target_root) == 0 && stat("/", &recorder_root) == 0 &&
	       target_root.st_dev == recorder_root.st_dev &&
	       target_root.st_ino == recorder_root.st_ino;
}

static bool target_may_read(uint32_t tid, int fd)
{
	char path[32];
	struct stat file, target;
	snprintf(path, sizeof(path), "/proc/%u", tid);
	return fstat(fd, &file) == 0 && (file.st_mode & S_IROTH || (stat(path, &target) == 0 &&
								    target.st_uid == file.st_uid));
}

int debug_file_open(const struct mapping_snapshot *snapshot, const struct bundle_info *description,
		    int location)
{
	char path[PATH_MAX];
	if (!format_debug_path(snapshot, description, location, path))
		return -ENOENT;
	_cleanup_close_ int root_fd = procfs_open_root(snapshot->tid);
	if (root_fd < 0 && errno == ENOENT) // the target has exited
		root_fd = procfs_open_root(0);
	if (root_fd < 0 || (location >= DEBUG_BY_BUILD_ID && is_recorder_root(root_fd)))
		return -ENOENT;

	_cleanup_close_ int fd = procfs_open_regular_file(root_fd, path);
	return fd >= 0 && target_may_read(snapshot->tid, fd) ? take_fd(&fd) : -ENOENT;
}
