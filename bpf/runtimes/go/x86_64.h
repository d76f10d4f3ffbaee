// The x86-64 part of Go unwinding.
#pragma once

#include "bpf/unwind/context.h"

// Offset in cgocallback's frame of the previous system stack pointer.
#define GO_CALLBACK_SAVED_SP 0

// Every thread has g in its thread-local storage.
static __always_inline __u64 go_cpu_get_g_register(const struct walk *w)
{
	return 0;
}

// Return addresses are always on the stack.
static __always_inline void go_cpu_set_link(struct walk *w, __u64 link)
{
}

static __always_inline bool go_cpu_unwind_injected_call(struct walk *w)
{
	return true;
}
