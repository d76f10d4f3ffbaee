// duty PERCENT: runs at that duty cycle for ten periods of 100 ms, under a thread name that the
// kernel truncates inside a UTF-8 character. Then prints PERCENT and its CPU time in microseconds.
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "spin.h"

static inline __attribute__((always_inline)) void inner(long ms)
{
	burn(ms);
}

static FRAME void outer(long ms)
{
	inner(ms);
}

int main(int argc, char **argv)
{
	long percent = argc > 1 ? strtol(argv[1], NULL, 10) : 100, start_us = cpu_time_us();
	prctl(PR_SET_NAME, "éééééééé");
	for (int round = 0; round < 10; round++) {
		outer(percent);
		usleep(1000 * (100 - percent));
	}
	printf("%ld %ld\n", percent, cpu_time_us() - start_us);
	return 0;
}
