// wakers SCENARIO COUNT: threads that are woken COUNT times in a known way.
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../spin.h"

static long count;
static volatile int is_done;

static struct {
	pthread_mutex_t mutex;
	sem_t is_held, is_free;
} *shared;

static long get_wall_time_us(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000L + now.tv_nsec / 1000;
}

// Alternates between holds that are shorter and longer than the sampling period.
FRAME static void hold_lock(long round)
{
	pthread_mutex_lock(&shared->mutex);
	sem_post(&shared->is_held);
	usleep(round % 2 ? 300 : 5000);
	pthread_mutex_unlock(&shared->mutex);
}

FRAME static void *run_holder(void *unused)
{
	prctl(PR_SET_NAME, "holder");
	printf("%d %d\n", getpid(), gettid());
	fflush(stdout);
	for (long round = 0; round < count; round++) {
		hold_lock(round);
		sem_wait(&shared->is_free);
	}
	return unused;
}

FRAME static void acquire_lock(void)
{
	pthread_mutex_lock(&shared->mutex);
	pthread_mutex_unlock(&shared->mutex);
}

// Prints the holder's pid and tid, then the microseconds spent in acquire_lock().
FRAME static void contend(int uses_process)
{
	pthread_mutexattr_t attributes;
	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setpshared(&attributes, uses_process);
	shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
		      0);
	pthread_mutex_init(&shared->mutex, &attributes);
	sem_init(&shared->is_held, 1, 0);
	sem_init(&shared->is_free, 1, 0);
	pthread_t thread;
	if (!uses_process)
		pthread_create(&thread, NULL, run_holder, NULL);
	else if (fork() == 0)
		_exit(run_holder(NULL) != NULL);

	long total_us = 0;
	for (long round = 0; round < count; round++) {
		sem_wait(&shared->is_held);
		long start_us = get_wall_time_us();
		acquire_lock();
		total_us += get_wall_time_us() - start_us;
		sem_post(&shared->is_free);
	}
	printf("%ld\n", total_us);
	wait(NULL);
}

static sem_t event;

FRAME static void *post_events(void *unused)
{
	for (int i = 0; i < 2; i++) {
		usleep(300000);
		sem_post(&event);
	}
	return unused;
}

// Waits for `event` in attempts of 10 ms, with `work_ms` of CPU time between them.
FRAME static void poll_event(int work_ms)
{
	for (;;) {
		long deadline_us = get_wall_time_us() + 10000;
		struct timespec deadline = { deadline_us / 1000000, deadline_us % 1000000 * 1000 };
		if (sem_clockwait(&event, CLOCK_MONOTONIC, &deadline) == 0)
			return;
		if (work_ms) {
			FOR_CPU_MS(work_ms);
		}
	}
}

FRAME static void retry_at_once(void)
{
	poll_event(0);
}

FRAME static void retry_after_work(void)
{
	poll_event(2);
}

// Prints the microseconds spent in retry_at_once().
FRAME static void poll_events(void)
{
	pthread_t thread;
	sem_init(&event, 0, 0);
	pthread_create(&thread, NULL, post_events, NULL);
	long start_us = get_wall_time_us();
	retry_at_once();
	printf("%ld\n", get_wall_time_us() - start_us);
	retry_after_work();
}

// Alternates between user space and the kernel, where interrupts use different stacks.
FRAME static void *run_bystander(void *unused)
{
	while (!is_done)
		getppid();
	return unused;
}

FRAME static void sleep_repeatedly(void)
{
	pthread_t thread;
	pthread_create(&thread, NULL, run_bystander, NULL);
	for (long i = 0; i < count; i++)
		usleep(2000);
	is_done = 1;
	pthread_join(thread, NULL);
}

// Acknowledges each byte of the standard input with a line.
FRAME static void read_input(void)
{
	char byte;
	while (write(STDOUT_FILENO, "\n", 1) > 0 && read(STDIN_FILENO, &byte, 1) > 0)
		;
}

int main(int argc, char **argv)
{
	count = argc > 2 ? strtol(argv[2], NULL, 10) : 0;
	if (strcmp(argv[1], "timer") == 0)
		sleep_repeatedly();
	else if (strcmp(argv[1], "retry") == 0)
		poll_events();
	else if (strcmp(argv[1], "input") == 0)
		read_input();
	else
		contend(strcmp(argv[1], "process") == 0);
	return 0;
}
