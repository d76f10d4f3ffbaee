// Preloaded into the uploader, to terminate it at a chosen system call.
//
// KILL_AT_STEP=N  SIGKILL just before or after the Nth call that changes the spool or uses a socket
// POISON=TEXT     SIGSEGV on reading a file whose path contains TEXT
#include <dlfcn.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define REAL(name) ((typeof(name) *)dlsym(RTLD_NEXT, #name))

static void step(void)
{
	static long steps;
	const char *fatal = getenv("KILL_AT_STEP");
	if (fatal && ++steps == strtol(fatal, NULL, 10))
		raise(SIGKILL);
}

#define STEP(call)                     \
	({                             \
		step();                \
		typeof(call) r = call; \
		step();                \
		r;                     \
	})

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
int renameat(int from_fd, const char *from, int to_fd, const char *to)
{
	return STEP(REAL(renameat)(from_fd, from, to_fd, to));
}

int unlinkat(int dir_fd, const char *path, int flags)
{
	return STEP(REAL(unlinkat)(dir_fd, path, flags));
}

ssize_t send(int fd, const void *bytes, size_t size, int flags)
{
	return STEP(REAL(send)(fd, bytes, size, flags));
}

ssize_t recv(int fd, void *bytes, size_t size, int flags)
{
	return STEP(REAL(recv)(fd, bytes, size, flags));
}

ssize_t pread64(int fd, void *bytes, size_t size, off64_t offset)
{
	char link[64], path[PATH_MAX] = {};
	const char *poison = getenv("POISON");
	snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
	if (poison && readlink(link, path, sizeof(path) - 1) > 0 && strstr(path, poison))
		raise(SIGSEGV);
	return REAL(pread64)(fd, bytes, size, offset);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
