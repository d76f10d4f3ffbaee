// x86-64 register layouts, memory ordering and thread pointer.
#pragma once

#include "bpf/core/user_memory.h"

struct pt_regs___x86 {
	unsigned long r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di;
	unsigned long orig_ax, ip, cs, flags, sp, ss;
};

// `ctx` is a perf_event program's context, which starts with pt_regs. That layout is kernel ABI.
static __always_inline bool cpu_was_in_kernel(const void *ctx)
{
	unsigned long segment = ((const struct pt_regs___x86 *)ctx)->cs;
	barrier_var(segment); // the verifier rejects a narrower load
	return (segment & 3) == 0;
}

// The callee-saved registers in pt_regs, in words.
#define CPU_CALLEE_SAVED_INDEX 0
#define CPU_CALLEE_SAVED_COUNT 6

#define CPU_STACK_POINTER_OFFSET __builtin_offsetof(struct pt_regs___x86, sp)
// The number and the first argument of the system call that a task is in.
struct pt_regs___syscall {
	unsigned long orig_ax, di;
} __attribute__((preserve_access_index));

#define CPU_SYSCALL_NUMBER orig_ax
#define CPU_SYSCALL_ARGUMENT di
#define CPU_SYSCALL_BPF 321
#define CPU_SYSCALL_FUTEX 202

// A load with acquire semantics. x86-64 does not reorder loads, so a compiler barrier suffices.
static __always_inline __u32 cpu_load_acquire(__u32 *word)
{
	__u32 value = READ_ONCE(*word);
	__asm__ volatile("" : : : "memory");
	return value;
}

struct thread_struct___tls {
	unsigned long fsbase;
} __attribute__((preserve_access_index));

#define CPU_THREAD_POINTER fsbase

// In every C library, a pthread_t is the thread pointer.
#define PTHREAD_DISTANCE_MAX 0

// Number of frames of bpf_get_stack() itself at the top of a raw tracepoint's stack.
#define CPU_HELPER_FRAMES 0
