#include "recorder/files/mapped_file.h"

#include <fcntl.h>

#include "recorder/system/procfs.h"

char *path_from_parts(const char *parts, size_t size, bool truncated,
		      char ret[static PATH_BYTES + 8])
{
	char *out = stpcpy(ret, truncated ? "..." : "");
	for (size_t end = MIN(size, PATH_BYTES); end;) {
		const char *separator = memrchr(parts, 0, end - 1);
		size_t start = separator ? separator + 1 - parts : 0;
		*out++ = '/';
		out = mempcpy(out, parts + start, end - 1 - start);
		end = start;
	}
	*out = 0;
	return ret;
}

void mapping_snapshot_from_record(const struct file_record *record, struct mapping_snapshot *ret)
{
	*ret = (struct mapping_snapshot){ record->id,	record->tid, record->start,
					  record->end,	record->key, record->modify_ns,
					  record->links };
	path_from_parts(record->path.components, record->path.size, record->path.truncated,
			ret->path);
}

bool mapped_file_verify(struct sampler *sampler, const struct mapping_snapshot *snapshot, int fd)
{
	struct file_record current;
	if (sampler_describe_file(sampler, fd, false, &current) < 0)
		return false;

	// Unlinking, replacing or renaming a file updates its ctime but not its mtime or contents,
	// so ignore the ctime in that case.
	bool relinked = current.links != snapshot->links ||
			!streq(current.path.components, basename(snapshot->path));
	if (relinked && current.modify_ns == snapshot->modify_ns)
		current.key.change_ns = snapshot->key.change_ns;
	return memcmp(&current.key, &snapshot->key, sizeof(current.key)) == 0;
}

static int open_verified(struct sampler *sampler, const struct mapping_snapshot *snapshot,
			 int root_fd, const char *path)
{
	_cleanup_close_ int fd = procfs_open_regular_file(root_fd, path);
	return fd >= 0 && mapped_file_verify(sampler, snapshot, fd) ? take_fd(&fd) : -ESTALE;
}

static int open_by_path(struct sampler *sampler, const struct mapping_snapshot *snapshot,
			uint32_t tid)
{
	_cleanup_close_ int root_fd = procfs_open_root(tid);
	return root_fd < 0 ? -ESTALE : open_verified(sampler, snapshot, root_fd, snapshot->path);
}

int mapped_file_open(struct sampler *sampler, const struct mapping_snapshot *snapshot)
{
	// Use the thread ID: /proc/PID has no mappings once the main thread has exited.
	char link[80];
	if (snapshot->end)
		snprintf(link, sizeof(link), MAP_FILES_FORMAT, snapshot->tid, snapshot->start,
			 snapshot->end);
	else
		snprintf(link, sizeof(link), "/proc/%u/exe", snapshot->tid);

	// Fall back to the path if the mapping or the process no longer exists.
	int fd = open_verified(sampler, snapshot, AT_FDCWD, link);
	if (fd < 0)
		fd = open_by_path(sampler, snapshot, snapshot->tid);
	return fd < 0 ? open_by_path(sampler, snapshot, 0) : fd;
}
