// The arm64 part of Go unwinding.
#pragma once

#include "bpf/unwind/context.h"

// Offset in cgocallback's frame of the previous system stack pointer.
#define GO_CALLBACK_SAVED_SP 16

#define GO_REG_G 28

static __always_inline __u64 go_cpu_get_g_register(const struct walk *w)
{
	return w->regs.values[GO_REG_G];
}

static __always_inline void go_cpu_set_link(struct walk *w, __u64 link)
{
	w->regs.values[REG_LINK] = link;
}

// The signal handler pushed the link register and the frame pointer before it injected the call.
static __always_inline bool go_cpu_unwind_injected_call(struct walk *w)
{
	__u64 sp = w->regs.values[REG_SP];
	w->regs.values[REG_SP] = sp + 16;
	w->regs.saved_at[SAVED_FP] = sp - 8;
	return stack_read(&w->stack, sp, &w->regs.values[REG_LINK]);
}
