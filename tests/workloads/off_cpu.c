// off_cpu SCENARIO MS: blocks in known patterns, and prints the measured duration of each phase in
// microseconds.
#define _SDT_HAS_SEMAPHORES 1

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sdt.h>
#include <unistd.h>

#include "spin.h"

static long ms;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static volatile int done;

static long wall_us(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000L + now.tv_nsec / 1000;
}

#define FOR_WALL_MS(n) for (long end_ = wall_us() + 1000L * (n); wall_us() < end_;)

FRAME void compute(void)
{
	burn(ms);
}

FRAME void sleep_once(void)
{
	usleep(1000 * ms);
}

FRAME void sleep_repeatedly(void)
{
	FOR_WALL_MS(ms)
	usleep(300);
}

FRAME void *hold_lock(void *unused)
{
	while (!done) {
		pthread_mutex_lock(&lock);
		usleep(3000);
		pthread_mutex_unlock(&lock);
		usleep(100);
	}
	return unused;
}

FRAME void contend_for_lock(void)
{
	pthread_t thread;
	pthread_create(&thread, NULL, hold_lock, NULL);
	FOR_WALL_MS(ms)
	{
		pthread_mutex_lock(&lock);
		pthread_mutex_unlock(&lock);
	}
	done = 1;
	pthread_join(thread, NULL);
}

#define TIMED(part)                                           \
	do {                                                  \
		long start = wall_us();                       \
		part();                                       \
		printf("%s %ld\n", #part, wall_us() - start); \
	} while (0)

FRAME void *sleep_forever(void *unused)
{
	pause();
	return unused;
}

// Passes a byte back and forth between two processes, and prints the number of rounds.
FRAME void ping_pong(void)
{
	int request_pipe[2], response_pipe[2];
	char byte = 0;
	long rounds = 0;
	if (pipe(request_pipe) < 0 || pipe(response_pipe) < 0)
		return;
	if (fork() == 0) {
		close(request_pipe[1]);
		while (read(request_pipe[0], &byte, 1) > 0 && write(response_pipe[1], &byte, 1) > 0)
			;
		_exit(0);
	}
	FOR_WALL_MS(ms)
	for (int i = 0; i < 100; i++)
		rounds += write(request_pipe[1], &byte, 1) > 0 &&
			  read(response_pipe[0], &byte, 1) > 0;
	printf("%ld\n", rounds);
}

// The USDT semaphore, which a tracer increments to enable the probe.
__attribute__((section(".probes"))) volatile unsigned short shop_sold_semaphore;

FRAME void hit(void)
{
	if (shop_sold_semaphore)
		STAP_PROBE(shop, sold);
	getppid();
}

FRAME void hit_repeatedly(void)
{
	for (long i = 0; i < ms; i++)
		hit();
}

int main(int argc, char **argv)
{
	pthread_t thread;
	ms = argc > 2 ? strtol(argv[2], NULL, 10) : 0;
	if (strcmp(argv[1], "parts") == 0) {
		TIMED(compute);
		TIMED(sleep_once);
		TIMED(sleep_repeatedly);
		TIMED(contend_for_lock);
	} else if (strcmp(argv[1], "idle") == 0) {
		pthread_create(&thread, NULL, sleep_forever, NULL);
		puts("ready");
		fflush(stdout);
		sleep_once();
	} else if (strcmp(argv[1], "ping_pong") == 0) {
		ping_pong();
	} else {
		hit_repeatedly();
		hit();
	}
	return 0;
}
