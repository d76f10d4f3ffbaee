// arm64 register layouts, memory ordering and thread pointer.
#pragma once

#include "bpf/core/user_memory.h"

#define PSTATE_LEVEL 0xf // 0 in user space

// The start of pt_regs, which is kernel ABI up to `pstate`.
struct saved_registers {
	__u64 values[REG_COUNT], pstate;
};

// The callee-saved registers in pt_regs, in words.
#define CPU_CALLEE_SAVED_INDEX 19
#define CPU_CALLEE_SAVED_COUNT 10

#define CPU_STACK_POINTER_OFFSET (8 * REG_SP)

// `ctx` is a perf_event program's context, which starts with the registers.
static __always_inline bool cpu_was_in_kernel(const void *ctx)
{
	__u64 pstate = ((const struct saved_registers *)ctx)->pstate;
	barrier_var(pstate); // the verifier rejects a narrower load
	return (pstate & PSTATE_LEVEL) != 0;
}

// The number and the first argument of the system call that a task is in.
struct pt_regs___syscall {
	__s32 syscallno;
	__u64 orig_x0;
} __attribute__((preserve_access_index));

#define CPU_SYSCALL_NUMBER syscallno
#define CPU_SYSCALL_ARGUMENT orig_x0
#define CPU_SYSCALL_BPF 280
#define CPU_SYSCALL_FUTEX 98

struct thread_struct___tls {
	struct {
		unsigned long tp_value;
	} uw;
} __attribute__((preserve_access_index));

#define CPU_THREAD_POINTER uw.tp_value

// A pthread_t is sizeof(struct pthread) below the thread pointer. No other thread's pthread_t is
// within this distance.
#define PTHREAD_DISTANCE_MAX 3072

// A load with acquire semantics. Before Linux 6.15, BPF has no cheaper barrier than an atomic.
static __always_inline __u32 cpu_load_acquire(__u32 *word)
{
	return __sync_val_compare_and_swap(word, 0, 0);
}

// Number of frames of bpf_get_stack() itself at the top of a raw tracepoint's stack.
#define CPU_HELPER_FRAMES 2
