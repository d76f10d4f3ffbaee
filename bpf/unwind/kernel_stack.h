// A faster alternative to bpf_get_stack() for kernel stacks, in the builds that support it.
#pragma once

#include "bpf/unwind/context.h"

#if DIRECT_READS && defined(__TARGET_ARCH_x86)
#include "bpf/unwind/kernel_stack_x86_64.h"
#else
static __always_inline void kernel_stack_init(void)
{
}

static __always_inline bool kernel_stack_unwind(struct walk *w, struct task_struct *task,
						const void *ctx)
{
	return false;
}
#endif
