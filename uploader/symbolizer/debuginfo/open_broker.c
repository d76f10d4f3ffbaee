#include "uploader/symbolizer/debuginfo/open_broker.h"

#include <elf.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "common/fd_passing.h"
#include "common/io.h"
#include "uploader/symbolizer/core/open_file.h"

// Process-wide, as the Landlock ruleset is.
static int child_socket = -1;
static pid_t child_pid;

// Rejects ET_CORE, because a core dump contains the secrets of a process. The broker is outside the
// sandbox, so it reads only the magic number and e_type instead of calling a parser.
static int open_if_elf_object(const char *path)
{
	_cleanup_close_ int fd = open_regular_file_directly(path);
	if (fd < 0)
		return fd;
	uint8_t header[EI_NIDENT + sizeof(Elf64_Half)];
	struct file_range file;
	if (file_range_of(fd, &file) < 0 || file_range_read(&file, 0, sizeof(header), header) < 0 ||
	    memcmp(header, ELFMAG, SELFMAG) != 0)
		return -EBADMSG;
	struct cursor c = cursor_at(cursor_of(header, sizeof(header)), EI_NIDENT);
	uint16_t type = cursor_le16(&c);
	return type == ET_REL || type == ET_EXEC || type == ET_DYN ? take_fd(&fd) : -EBADMSG;
}

static void serve_requests(int socket_fd)
{
	char path[PATH_MAX + 1];
	for (ssize_t n; (n = TEMP_FAILURE_RETRY(recv(socket_fd, path, PATH_MAX, 0))) > 0;) {
		path[n] = 0;
		_cleanup_close_ int fd =
			*path ? open_if_elf_object(path) : open_temporary_file_directly();
		int error = MIN(fd, 0);
		send_with_fds(socket_fd, &error, sizeof(error), &fd, error ? 0 : 1);
	}
}

static void stop_child(void)
{
	set_open_broker_socket(-1);
	closep(&child_socket);
	TEMP_FAILURE_RETRY(waitpid(child_pid, NULL, 0));
}

int open_broker_start(void)
{
	int sockets[2];
	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets) < 0)
		return -errno;
	_cleanup_close_ int client_fd = sockets[0], server_fd = sockets[1];
	child_pid = fork();
	if (child_pid < 0)
		return -errno;
	if (child_pid == 0) {
		dup2(server_fd, STDIN_FILENO);
		closefrom(STDOUT_FILENO);
		serve_requests(STDIN_FILENO);
		_exit(EXIT_SUCCESS);
	}
	child_socket = take_fd(&client_fd);
	set_open_broker_socket(child_socket);
	return atexit(stop_child) == 0 ? 0 : -ENOMEM;
}
