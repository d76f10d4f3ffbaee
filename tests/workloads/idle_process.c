// Preloaded into any program, it replaces main() and runs for 1 ms about once a second. The program
// and its libraries are mapped normally, and its _start is the stack's root.
#include <unistd.h>

#include "spin.h"

// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
int __libc_start_main(void)
{
	// Random sleep durations, so that the processes do not synchronize with each other or a
	// timer.
	for (unsigned random_state = getpid();;
	     random_state = random_state * 1664525 + 1013904223) {
		usleep(500000 + random_state % 1000000);
		burn(1);
	}
}
