// stress SCENARIO COUNT [ARGS...]: creates an extreme number of threads, processes or mappings.
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "spin.h"

static long count;
static char **args;
static sem_t work_done;

static void check(int succeeded)
{
	if (!succeeded)
		abort();
}

FRAME void *worker(void *unused)
{
	for (long end = cpu_time_us() + 100; cpu_time_us() < end;)
		for (int i = 0; i < 10000; i++)
			__asm__ volatile("");
	sem_post(&work_done);
	pause();
	return unused;
}

// All threads stay alive, but only one runs at a time.
static void threads(void)
{
	pthread_t thread;
	pthread_attr_t attributes;
	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, 1 << 16);
	sem_init(&work_done, 0, 0);
	for (long i = 0; i < count; i++) {
		check(pthread_create(&thread, &attributes, worker, NULL) == 0);
		sem_wait(&work_done);
	}
}

static void execs(void)
{
	for (long i = 0; i < count; i++) {
		pid_t pid;
		check(posix_spawn(&pid, args[0], NULL, NULL, args, environ) == 0);
		wait(NULL);
	}
}

// Runs code in each mapping, as a JIT would, and then in the program itself.
FRAME void mappings(void)
{
	static const char loop[] = "\x55\x48\x89\xe5\x48\xff\xcf\x75\xfb\x5d\xc3";
	char *pages = mmap(NULL, count * 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	check(pages != MAP_FAILED);
	for (char *page = pages; page < pages + count * 4096; page += 2L * 4096) {
		check(mprotect(page, 4096, PROT_READ | PROT_WRITE | PROT_EXEC) == 0);
		memcpy(page, loop, sizeof(loop));
	}
	for (long i = 0; i < count; i += 2)
		((void (*)(long))(pages + i * 4096))(50000);
	burn(300);
}

// The libraries are loaded alternately at one address. Each is called from a separate function.
#define VISIT(n)                                                  \
	FRAME void visit_##n(void)                                \
	{                                                         \
		void *library = dlopen(args[n], RTLD_NOW);        \
		check(library != NULL);                           \
		((void (*)(void))dlsym(library, "plugin_" #n))(); \
		dlclose(library);                                 \
	}

VISIT(0)
VISIT(1)

static void libraries(void)
{
	for (long i = 0; i < count; i++) {
		visit_0();
		visit_1();
	}
}

// Blocks until a named pipe is opened for writing, and then spins for COUNT ms.
FRAME void wait_then_work(void)
{
	check(open(args[0], O_RDONLY) >= 0);
	burn(count);
}

#ifdef PLUGIN
FRAME void PLUGIN(void)
{
	for (int i = 0; i < 200000; i++)
		__asm__ volatile("");
}
#endif

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} scenarios[] = {
		{ "threads", threads },
		{ "execs", execs },
		{ "mappings", mappings },
		{ "libraries", libraries },
		{ "wait_then_work", wait_then_work },
	};
	count = strtol(argv[2], NULL, 10);
	args = argv + 3;
	for (size_t i = 0; argc > 2 && i < sizeof(scenarios) / sizeof(scenarios[0]); i++)
		if (strcmp(scenarios[i].name, argv[1]) == 0)
			scenarios[i].run();
	return 0;
}
