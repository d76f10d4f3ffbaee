#include "recorder/consumer/jit_source.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common/clock.h"
#include "common/io.h"
#include "recorder/system/procfs.h"

#define MTIME_GRANULARITY_NS (10 * NS_PER_MS) // mtime lags by up to one kernel tick

void jit_source_deinit(struct jit_source *source)
{
	closep(&source->fd);
	closep(&source->index_fd);
	*source = JIT_SOURCE_NONE;
}

// Returns an upper bound on the file's modification time, in CLOCK_BOOTTIME.
static uint64_t get_mtime_boot_ns(const struct stat *file)
{
	int64_t age = clock_ns(CLOCK_REALTIME) - file->st_mtim.tv_sec * NS_PER_S -
		      file->st_mtim.tv_nsec - MTIME_GRANULARITY_NS;
	int64_t now = clock_ns(CLOCK_BOOTTIME);
	return now - MIN(MAX(age, 0), now);
}

// A JIT maps its jitdump file so that perf can find it. A perf map has a fixed path. Both names
// contain the PID in the process's own PID namespace.
static int open_jitdump_or_perf_map(uint32_t tid, uint32_t namespace_pid)
{
	char name[64];
	snprintf(name, sizeof(name), "/jit-%u.dump", namespace_pid);
	int fd = procfs_open_mapping_by_suffix(tid, name);
	if (fd >= 0)
		return fd;
	snprintf(name, sizeof(name), "/tmp/perf-%u.map", namespace_pid);
	_cleanup_close_ int root_fd = procfs_open_root(tid);
	return root_fd < 0 ? -ENOENT : procfs_open_regular_file(root_fd, name);
}

void jit_source_open(struct jit_source *source, uint32_t tid, uint64_t start_boot_ns)
{
	struct stat file;
	if (source->fd >= 0 && fstat(source->fd, &file) == 0 && file.st_nlink)
		return;

	char path[32];
	_cleanup_(buffer_deinit) struct buffer status = {};
	snprintf(path, sizeof(path), "/proc/%u/status", tid);
	if (read_file_at(AT_FDCWD, path, MIB, &status) < 0)
		return;
	_cleanup_close_ int fd = open_jitdump_or_perf_map(
		tid, procfs_parse_status_field((char *)status.data, "\nNStgid:"));
	if (fd < 0 || fstat(fd, &file) < 0)
		return;

	// /tmp is world-writable, and the file may be left from an earlier process with the same
	// PID, so check its owner and modification time.
	bool trusted = file.st_uid == procfs_parse_status_field((char *)status.data, "\nUid:") ||
		       (file.st_uid == 0 && file.st_mode & S_IROTH);
	int index_fd = trusted && get_mtime_boot_ns(&file) >= start_boot_ns
			       ? memfd_create("jit-index", MFD_CLOEXEC)
			       : -1;
	if (index_fd >= 0) {
		jit_source_deinit(source);
		*source = (struct jit_source){ take_fd(&fd), index_fd };
	}
}

static int read_results(const struct job_response *response, size_t count, struct buffer *out)
{
	int r = read_to_end(response->fd, count * (4 + JIT_RECORD_MAX), out);
	struct cursor c = buffer_cursor(out);
	while (r == 0 && count--) {
		uint32_t size = cursor_le32(&c);
		if (!cursor_take(&c, size) || size > JIT_RECORD_MAX)
			r = -ECHILD;
	}
	return r;
}

int jit_source_query(const struct jit_source *source, struct examiner_client *examiner,
		     uint64_t index_limit, const struct buffer *queries, struct buffer *out)
{
	struct stat file, index;
	_cleanup_close_ int fd = memfd_create("jit-queries", MFD_CLOEXEC);
	if (fd < 0 || fstat(source->fd, &file) < 0)
		return -errno;
	uint64_t mtime_boot_ns = get_mtime_boot_ns(&file);
	struct jit_request request = { file.st_size, mtime_boot_ns,
				       mtime_boot_ns - MIN(mtime_boot_ns, MTIME_GRANULARITY_NS) };
	int r = write_all(fd, &request, sizeof(request))
			?: write_all(fd, queries->data, queries->size);
	lseek(fd, 0, SEEK_SET);

	_cleanup_(job_response_deinit) struct job_response response = JOB_RESPONSE_NONE;
	struct job job = {
		{ JOB_JIT_SYMBOLS, .output_limit = index_limit }, source->fd, source->index_fd, fd
	};
	r = r ?: examiner_client_submit(examiner, &job, &response);
	r = r ?: read_results(&response, queries->size / sizeof(struct jit_query), out);

	// A failed job may have left a partial index, and a job with a lower `index_limit` than its
	// predecessor leaves stale data past the limit.
	bool must_truncate = r < 0 || (fstat(source->index_fd, &index) == 0 &&
				       index.st_size > (off_t)index_limit);
	if (must_truncate && ftruncate(source->index_fd, r < 0 ? 0 : index_limit) < 0)
		return -errno;
	return r;
}
