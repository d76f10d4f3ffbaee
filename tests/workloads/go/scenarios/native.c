#include <pthread.h>
#include <string.h>

#include "_cgo_export.h"

static volatile long sink;
static char page[1 << 16];

__attribute__((noinline)) void c_spin(void)
{
	for (long i = 0; i < 1000000; i++)
		sink += i;
}

__attribute__((noinline)) void c_memset(void)
{
	void *(*volatile fill)(void *, int, size_t) = memset;
	for (int i = 0; i < 1000; i++)
		fill(page, i, sizeof(page));
}

// The variable-length array bases the CFA on the frame pointer, which Go frames must restore.
__attribute__((noinline)) void c_call_back(int depth)
{
	volatile char padding[depth + 100];
	padding[0] = 1;
	calledBack(depth);
	sink += padding[0];
}

static void *c_thread(void *unused)
{
	c_call_back(0);
	return NULL;
}

void c_start_thread(void)
{
	pthread_t thread;
	pthread_create(&thread, NULL, c_thread, NULL);
	pthread_join(thread, NULL);
}

void c_nothing(void)
{
}

void c_bounce(void)
{
	for (int i = 0; i < 1000; i++)
		doNothing();
}
