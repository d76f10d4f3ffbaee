#include "recorder/system/procfs.h"

#include <fcntl.h>
#include <linux/openat2.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "common/io.h"

#define LOCKS_BYTES_MAX (16 * MIB)

static bool (*has_write_lease)(void *context, int path_fd);
static void *lease_check_context;

void procfs_set_lease_check(bool (*check)(void *context, int path_fd), void *context)
{
	has_write_lease = check;
	lease_check_context = context;
}

int procfs_open_regular_file(int root_fd, const char *path)
{
	struct open_how how = { .flags = O_PATH | O_CLOEXEC };
	if (root_fd != AT_FDCWD)
		how.resolve = RESOLVE_IN_ROOT | RESOLVE_NO_MAGICLINKS;
	_cleanup_close_ int handle = syscall(SYS_openat2, root_fd, path, &how, sizeof(how));
	struct stat st;
	if (handle < 0 || fstat(handle, &st) < 0)
		return -errno;
	if (!S_ISREG(st.st_mode))
		return -EINVAL;

	// Opening a file breaks a write lease, and the SIGIO kills an owner without a handler.
	// O_NONBLOCK: do not block on a lease that is acquired after the check.
	char link[32];
	snprintf(link, sizeof(link), "/proc/self/fd/%d", handle);
	if (has_write_lease && has_write_lease(lease_check_context, handle))
		return -EWOULDBLOCK;
	int fd = open(link, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
	return fd < 0 ? -errno : fd;
}

// A line reads "1: LEASE  ACTIVE    WRITE 1234 fe:00:5678 0 EOF".
void procfs_list_write_leases(inode_vec *out)
{
	_cleanup_(buffer_deinit) struct buffer locks = {};
	if (read_file_at(AT_FDCWD, "/proc/locks", LOCKS_BYTES_MAX, &locks) < 0)
		return;
	for (char *rest = (char *)locks.data, *line; (line = strsep(&rest, "\n"));)
		if (strstr(line, ": LEASE ") && strstr(line, " WRITE ") &&
		    vec_push(out, strtoull(strrchr(line, ':') + 1, NULL, 10)) < 0)
			return;
}

int procfs_open_root(uint32_t tid)
{
	char path[32];
	snprintf(path, sizeof(path), "/proc/%u/root", tid);
	return open(tid ? path : "/", O_PATH | O_DIRECTORY | O_CLOEXEC);
}

// The kernel escapes the only process-controlled field, "Name:".
uint32_t procfs_parse_status_field(const char *status, const char *label)
{
	const char *line = strstr(status, label);
	const char *last = line ? memrchr(line, '\t', strcspn(line + 1, "\n") + 1) : NULL;
	return last ? strtoul(last, NULL, 10) : UINT32_MAX;
}

// A line is "START-END PERMS OFFSET DEVICE INODE PATH". The process controls only PATH, in which
// the kernel escapes newlines.
bool procfs_read_maps_line(FILE *maps, struct maps_line *ret)
{
	if (!maps || !fgets(ret->text, sizeof(ret->text), maps))
		return false;
	char *rest = strchr(ret->text, '\n');
	if (rest)
		*rest = 0;
	for (int c = rest ? '\n' : 0; c != '\n' && c != EOF;)
		c = getc(maps);

	rest = ret->text;
	ret->start = strtoull(strsep(&rest, "-"), NULL, 16);
	ret->end = strtoull(strsep(&rest, " ") ?: "", NULL, 16);
	bool is_executable = strchr(strsep(&rest, " ") ?: "", 'x');
	strsep(&rest, " ");
	ret->file = is_executable && rest && !skip_prefix(rest, "00:00 0 ") ? rest : NULL;
	return true;
}

int procfs_open_mapping_by_suffix(uint32_t tid, const char *suffix)
{
	char path[80];
	snprintf(path, sizeof(path), "/proc/%u/maps", tid);
	_cleanup_fclose_ FILE *maps = fopen(path, "re");
	struct maps_line line;
	for (int i = 0; i < MAPS_LINES_MAX && procfs_read_maps_line(maps, &line); i++) {
		if (!line.file || !streq(strrchr(line.file, '/') ?: "", suffix))
			continue;
		snprintf(path, sizeof(path), MAP_FILES_FORMAT, tid, line.start, line.end);
		return procfs_open_regular_file(AT_FDCWD, path);
	}
	return -ENOENT;
}

int procfs_copy_vdso(void)
{
	_cleanup_fclose_ FILE *maps = fopen("/proc/self/maps", "re");
	for (struct maps_line line; procfs_read_maps_line(maps, &line);) {
		if (line.start != getauxval(AT_SYSINFO_EHDR))
			continue;
		_cleanup_close_ int fd = memfd_create("vdso", MFD_CLOEXEC);
		int r = fd < 0 ? -errno : write_all(fd, (void *)line.start, line.end - line.start);
		return r ?: take_fd(&fd);
	}
	return -ENOENT;
}
