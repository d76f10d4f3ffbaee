// process_lifecycle SCENARIO MS [ARGS...]: fork, exec, exit and dlopen patterns that make it hard
// to attribute samples to a process and a file.
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "spin.h"

static long ms;
static char **args;

FRAME void major(void)
{
	burn(7 * ms / 10);
}

FRAME void minor(void)
{
	burn(3 * ms / 10);
}

static void split(void)
{
	major();
	minor();
}

// Runs ARGS MS times, and prints the total CPU time in microseconds.
static void repeat(void)
{
	for (long i = 0; i < ms; i++) {
		if (fork() == 0)
			_exit(execvp(args[0], args));
		wait(NULL);
	}
	struct rusage u;
	getrusage(RUSAGE_CHILDREN, &u);
	printf("%ld\n", cpu_time_us() + (u.ru_utime.tv_sec + u.ru_stime.tv_sec) * 1000000 +
				u.ru_utime.tv_usec + u.ru_stime.tv_usec);
}

FRAME void *exec_later(void *unused)
{
	burn(ms);
	execv(args[0], args);
	return unused;
}

static void exec_from_thread(void)
{
	pthread_t thread;
	pthread_create(&thread, NULL, exec_later, NULL);
	pause();
}

// Loads, runs and unloads each library sequentially, and prints its load address.
FRAME void plugins(void)
{
	for (char **path = args; *path; path++) {
		void *library = dlopen(*path, RTLD_NOW);
		void (*caller)(long) = (void (*)(long))dlsym(library, "caller");
		if (getenv("UNLINK"))
			unlink(*path);
		printf("%p\n", (void *)caller);
		caller(ms);
		dlclose(library);
	}
}

static pthread_t main_thread;

FRAME void *surviving_thread(void *unused)
{
	pthread_join(main_thread, NULL);
	plugins();
	return unused;
}

static void main_exits(void)
{
	pthread_t thread;
	main_thread = pthread_self();
	pthread_create(&thread, NULL, surviving_thread, NULL);
	pthread_exit(NULL);
}

static void from_memory(void)
{
	int fd = memfd_create("hidden", 0);
	sendfile(fd, open(args[0], O_RDONLY), NULL, 1 << 30);
	fexecve(fd, args, environ);
}

FRAME void *call_getppid(void *unused)
{
	FOR_CPU_MS(ms)
	for (int i = 0; i < 5000; i++)
		syscall(SYS_getppid);
	return unused;
}

FRAME void *read_zeros(void *unused)
{
	static char zeros[1 << 16];
	int fd = open("/dev/zero", O_RDONLY);
	FOR_CPU_MS(ms)
	for (int i = 0; i < 500 && read(fd, zeros, sizeof(zeros)) > 0; i++)
		;
	return unused;
}

static void system_calls(void)
{
	pthread_t thread;
	pthread_create(&thread, NULL, call_getppid, NULL);
	read_zeros(NULL);
	pthread_join(thread, NULL);
}

// A grandchild in a new session outlives its parent, and this process waits for it.
static void daemonize(void)
{
	int alive[2];
	char byte;
	if (pipe(alive) == 0 && fork() == 0) {
		if (daemon(1, 1) == 0)
			split();
		_exit(0);
	}
	close(alive[1]);
	exit((int)read(alive[0], &byte, 1));
}

// Copies a loop into anonymous memory, as a JIT would. Its frame has a frame pointer.
FRAME void generated(void)
{
	static const char loop[] = "\x55\x48\x89\xe5\x48\xff\xcf\x75\xfb\x5d\xc3";
	void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC,
			  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	memcpy(page, loop, sizeof(loop));
	printf("%p\n", page);
	FOR_CPU_MS(ms)
	((void (*)(long))page)(1000000);
}

int main(int argc, char **argv)
{
#define SCENARIO(name) { #name, name }
	static const struct {
		const char *name;
		void (*run)(void);
	} scenarios[] = {
		SCENARIO(split),	SCENARIO(repeat),     SCENARIO(exec_from_thread),
		SCENARIO(plugins),	SCENARIO(main_exits), SCENARIO(from_memory),
		SCENARIO(system_calls), SCENARIO(daemonize),  SCENARIO(generated),
	};
	ms = strtol(argv[2], NULL, 10);
	args = argv + 3;
	for (size_t i = 0; argc > 2 && i < sizeof(scenarios) / sizeof(scenarios[0]); i++)
		if (strcmp(scenarios[i].name, argv[1]) == 0)
			scenarios[i].run();
	return 0;
}
