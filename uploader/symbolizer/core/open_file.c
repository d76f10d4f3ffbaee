#include "uploader/symbolizer/core/open_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "common/fd_passing.h"

// Process-wide, as the Landlock ruleset is.
static int broker_socket = -1;

void set_open_broker_socket(int socket_fd)
{
	broker_socket = socket_fd;
}

// `path` may come from a profile, and opening a device can have side effects.
int open_regular_file_directly(const char *path)
{
	struct stat st;
	if (stat(path, &st) < 0)
		return -errno;
	if (!S_ISREG(st.st_mode))
		return S_ISDIR(st.st_mode) ? -EISDIR : -EBADMSG;
	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
	return fd < 0 ? -errno : fd;
}

int open_temporary_file_directly(void)
{
	int fd = open(getenv("TMPDIR") ?: "/var/tmp", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
	return fd < 0 ? -errno : fd;
}

static int request_from_broker(const char *path)
{
	int error, fds[PASSED_FDS_MAX];
	if (broker_socket < 0 ||
	    send_with_fds(broker_socket, path, strlen(path) + 1, NULL, 0) < 0 ||
	    receive_with_fds(broker_socket, &error, sizeof(error), fds) < 0)
		return -EACCES;
	return fds[0] >= 0 ? fds[0] : error ?: -EMFILE;
}

int open_elf_file(const char *path)
{
	int fd = open_regular_file_directly(path);
	return fd == -EACCES ? request_from_broker(path) : fd;
}

int open_temporary_file(void)
{
	int fd = open_temporary_file_directly();
	return fd == -EACCES ? request_from_broker("") : fd;
}
