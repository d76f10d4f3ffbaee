// Detects a task that clone() has just started on a new stack.
//
// The task returns from its parent's system call, where the unwind rules describe the parent's
// frame. The new stack contains no caller.
#pragma once

#include "bpf/unwind/context.h"

#ifdef __TARGET_ARCH_x86
#define SYS_CLONE 56
#else
#define SYS_CLONE 220
#endif
#define SYS_CLONE3 435
#define CLONE3_STACK_OFFSET 40 // in struct clone_args

// For a task in system call `number` with return value 0. `first` and `second` are the call's
// arguments.
static __always_inline bool clone_has_new_stack(struct task_struct *task, __u64 number, __u64 first,
						__u64 second)
{
	if (number == SYS_CLONE)
		return second;
	// A thread always has a new stack, and its parent may already have overwritten clone_args.
	return number == SYS_CLONE3 &&
	       (task != task->group_leader || user_read_word(first + CLONE3_STACK_OFFSET));
}
