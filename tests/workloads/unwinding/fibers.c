// Runs on the stack of a ucontext fiber, and then of a Boost.Context one. Both stacks are in the
// frame of main(), close to the address in the frame pointer that a fiber may inherit. With an
// argument, the code that the first fiber returns to is not mapped while it runs.
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "../spin.h"

#define STACK_BYTES 65536

struct transfer {
	void *context, *data;
};

void *make_fcontext(void *stack_end, size_t size, void (*function)(struct transfer));
struct transfer jump_fcontext(void *context, void *data);

FRAME static void spin(void)
{
	burn(100);
}

static int unmaps_root;

// Whether a page of code that has never run is mapped otherwise depends on the page cache.
static void prepare_root(char *root)
{
	(void)*(volatile char *)root;
	if (unmaps_root)
		madvise(root - (uintptr_t)root % getpagesize(), 1, MADV_DONTNEED);
}

FRAME static void in_ucontext(void)
{
	prepare_root(__builtin_return_address(0));
	spin();
}

FRAME static void in_fcontext(struct transfer caller)
{
	spin();
	jump_fcontext(caller.context, NULL);
	abort();
}

int main(int argc, char **argv)
{
	unmaps_root = argc > 1;
	char stack[STACK_BYTES];
	ucontext_t caller, fiber;
	getcontext(&fiber);
	fiber.uc_stack = (stack_t){ .ss_sp = stack, .ss_size = sizeof(stack) };
	fiber.uc_link = &caller;
	makecontext(&fiber, in_ucontext, 0);
	swapcontext(&caller, &fiber);

	jump_fcontext(make_fcontext(stack + sizeof(stack), sizeof(stack), in_fcontext), NULL);
	return 0;
}
