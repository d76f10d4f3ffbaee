// reasons MS FILE: blocks one thread in each kind of wait, prints the addresses of the two mutexes,
// and releases the threads after MS milliseconds. FILE is a scratch file on a disk.
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../spin.h"

#define PAGE_BYTES 4096
#define WAITER(name) FRAME static void *name(void *unused)

static long ms;
static const char *path;
static pthread_mutex_t first_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t second_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t queue_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t queue_condition = PTHREAD_COND_INITIALIZER;
static int pipe_fds[2], socket_fds[2];
static volatile int is_released;
static volatile char *missing_page;
static pid_t child;

static void *lock_and_unlock(pthread_mutex_t *mutex)
{
	pthread_mutex_lock(mutex);
	pthread_mutex_unlock(mutex);
	return NULL;
}

WAITER(lock_first_mutex)
{
	return lock_and_unlock(&first_mutex);
}

WAITER(lock_second_mutex)
{
	return lock_and_unlock(&second_mutex);
}

WAITER(wait_for_work)
{
	pthread_mutex_lock(&queue_mutex);
	while (!is_released)
		pthread_cond_wait(&queue_condition, &queue_mutex);
	pthread_mutex_unlock(&queue_mutex);
	return unused;
}

WAITER(read_pipe)
{
	return (void *)read(pipe_fds[0], &(char){ 0 }, 1);
}

WAITER(read_socket)
{
	return (void *)read(socket_fds[0], &(char){ 0 }, 1);
}

WAITER(poll_pipe)
{
	poll(&(struct pollfd){ pipe_fds[0], POLLIN }, 1, -1);
	return unused;
}

WAITER(sleep_once)
{
	usleep(1000 * ms);
	return unused;
}

WAITER(wait_for_child)
{
	waitpid(child, NULL, 0);
	return unused;
}

WAITER(lock_file)
{
	flock(open(path, O_RDONLY), LOCK_EX);
	return unused;
}

WAITER(touch_missing_page)
{
	*missing_page = 1;
	return unused;
}

WAITER(sync_file)
{
	int fd = open(path, O_WRONLY);
	for (int i = 0; i < 50 && pwrite(fd, &i, sizeof(i), 0) > 0; i++)
		fsync(fd);
	return unused;
}

FRAME static void stop_self(void)
{
	raise(SIGSTOP);
}

// Returns a userfaultfd that blocks accesses to `missing_page` until it is closed.
static int create_missing_page(void)
{
	int fd = syscall(SYS_userfaultfd, O_CLOEXEC);
	missing_page =
		mmap(NULL, PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct uffdio_register registration = { { (unsigned long)missing_page, PAGE_BYTES },
						UFFDIO_REGISTER_MODE_MISSING };
	if (ioctl(fd, UFFDIO_API, &(struct uffdio_api){ UFFD_API }) < 0 ||
	    ioctl(fd, UFFDIO_REGISTER, &registration) < 0) {
		perror("userfaultfd");
		exit(EXIT_FAILURE);
	}
	return fd;
}

int main(int argc, char **argv)
{
	static void *(*const waiters[])(void *) = {
		lock_first_mutex, lock_first_mutex, lock_second_mutex,	wait_for_work,
		read_pipe,	  read_socket,	    poll_pipe,		sleep_once,
		wait_for_child,	  lock_file,	    touch_missing_page, sync_file,
	};
	pthread_t threads[sizeof(waiters) / sizeof(*waiters)];
	size_t count = sizeof(threads) / sizeof(*threads);
	ms = strtol(argv[1], NULL, 10);
	path = argv[2];
	child = fork();
	if (child == 0) {
		stop_self();
		return 0;
	}
	int file_fd = open(path, O_RDWR | O_CREAT, 0600), fault_fd = create_missing_page();
	if (flock(file_fd, LOCK_EX) < 0 || pipe(pipe_fds) < 0 ||
	    socketpair(AF_UNIX, SOCK_STREAM, 0, socket_fds) < 0)
		return EXIT_FAILURE;
	pthread_mutex_lock(&first_mutex);
	pthread_mutex_lock(&second_mutex);
	for (size_t i = 0; i < count; i++)
		pthread_create(&threads[i], NULL, waiters[i], NULL);
	printf("%lx %lx\n", (unsigned long)&first_mutex, (unsigned long)&second_mutex);
	fflush(stdout);
	usleep(1000 * ms);

	pthread_mutex_unlock(&first_mutex);
	pthread_mutex_unlock(&second_mutex);
	pthread_mutex_lock(&queue_mutex);
	is_released = 1;
	pthread_cond_signal(&queue_condition);
	pthread_mutex_unlock(&queue_mutex);
	kill(child, SIGKILL);
	close(pipe_fds[1]);
	close(socket_fds[1]);
	close(file_fd);
	close(fault_fd);
	for (size_t i = 0; i < count; i++)
		pthread_join(threads[i], NULL);
	return 0;
}
