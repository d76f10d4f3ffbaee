// Helpers that consume a known amount of CPU time.
#pragma once

#include <time.h>

// Disables inlining, cloning and tail calls, so that a function keeps its symbol and its frame.
#ifdef __clang__
#define FRAME __attribute__((noinline, disable_tail_calls))
#else
#define FRAME __attribute__((noipa, optimize("no-optimize-sibling-calls")))
#endif

static inline __attribute__((always_inline)) long cpu_time_us(void)
{
	struct timespec now;
	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * 1000000L + now.tv_nsec / 1000;
}

#define FOR_CPU_MS(ms) for (long end_ = cpu_time_us() + 1000L * (ms); cpu_time_us() < end_;)

static inline __attribute__((always_inline)) void burn(long ms)
{
	FOR_CPU_MS(ms)
	for (long i = 0; i < 300000; i++)
		__asm__ volatile("");
}
