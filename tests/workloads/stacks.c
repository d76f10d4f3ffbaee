// stacks SCENARIO MS [DEPTH]: spins under a stack that is hard to unwind. If MS is 0 it prints
// "ready" and loops on one instruction forever, so that a debugger sees the same stack as the
// samples.
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "spin.h"

static long ms, depth;

FRAME void spin(void)
{
	if (ms) {
		burn(ms);
	} else if (write(STDOUT_FILENO, "ready\n", 6) > 0) {
		for (;;)
			;
	}
}

FRAME __attribute__((noreturn)) void spin_and_exit(void)
{
	spin();
	_exit(0);
}

// Its return address is the first byte of the next function.
FRAME void ends_in_call(void)
{
	spin_and_exit();
}

FRAME void next_function(void)
{
	spin();
}

FRAME void handler(int number)
{
	(void)number;
	spin();
}

// The signal interrupts its first instruction, which directly follows another function.
FRAME void traps_at_once(void)
{
	__builtin_trap();
}

FRAME void last_handler(int number)
{
	handler(number);
	_exit(0);
}

FRAME void in_signal(void)
{
	struct sigaction action = { .sa_handler = last_handler, .sa_flags = SA_ONSTACK };
	sigaction(SIGILL, &action, NULL);
	sigaction(SIGTRAP, &action, NULL);
	traps_at_once();
}

FRAME void on_signal_stack(void)
{
	static char memory[1 << 16];
	sigaltstack(&(stack_t){ .ss_sp = memory, .ss_size = sizeof(memory) }, NULL);
	in_signal();
}

// gcc describes this function's CFA with a DWARF expression.
FRAME void realigned(void)
{
	char aligned[64] __attribute__((aligned(64)));
	char sized[ms % 7 + 100];
	__asm__ volatile("" : : "r"(aligned), "r"(sized) : "memory");
	spin();
}

FRAME void large_frame(void)
{
	char buffer[3 << 20];
	__asm__ volatile("" : : "r"(buffer) : "memory");
	realigned();
}

FRAME void recurse(void)
{
	if (--depth > 0)
		recurse();
	else
		spin();
}

FRAME int compare(const void *a, const void *b)
{
	spin();
	return a != b;
}

FRAME void through_libc(void)
{
	int pair[2] = { 0 };
	qsort(pair, 2, sizeof(pair[0]), compare);
}

FRAME void *thread_main(void *argument)
{
	through_libc();
	return argument;
}

FRAME void in_thread(void)
{
	pthread_t thread;
	pthread_create(&thread, NULL, thread_main, NULL);
	pthread_join(thread, NULL);
}

FRAME void *do_nothing(void *argument)
{
	return argument;
}

FRAME void make_threads(void)
{
	pthread_t thread;
	FOR_CPU_MS(ms)
	if (pthread_create(&thread, NULL, do_nothing, NULL) == 0)
		pthread_join(thread, NULL);
}

FRAME void vforks(void)
{
	FOR_CPU_MS(ms)
	{
		if (vfork() == 0) // NOLINT(bugprone-unsafe-functions): its stack is under test
			_exit(0);
		wait(NULL);
	}
}

FRAME void through_plt(void)
{
	static char *volatile text = "";
	FOR_CPU_MS(ms)
	for (int i = 0; i < 1000; i++)
		depth += (long)strlen(text);
}

FRAME void in_vdso(void)
{
	struct timespec now;
	FOR_CPU_MS(ms)
	for (int i = 0; i < 10000; i++)
		clock_gettime(CLOCK_MONOTONIC, &now);
}

int main(int argc, char **argv)
{
#define SCENARIO(name) { #name, name }
	static const struct {
		const char *name;
		void (*run)(void);
	} scenarios[] = {
		SCENARIO(ends_in_call), SCENARIO(in_signal),	SCENARIO(on_signal_stack),
		SCENARIO(large_frame),	SCENARIO(recurse),	SCENARIO(through_libc),
		SCENARIO(in_thread),	SCENARIO(make_threads), SCENARIO(vforks),
		SCENARIO(through_plt),	SCENARIO(in_vdso),
	};
	ms = strtol(argv[2], NULL, 10);
	depth = argc > 3 ? strtol(argv[3], NULL, 10) : 0;
	for (size_t i = 0; i < sizeof(scenarios) / sizeof(scenarios[0]); i++)
		if (strcmp(scenarios[i].name, argv[1]) == 0)
			scenarios[i].run();
	return 0;
}
