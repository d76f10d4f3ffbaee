// Architecture-specific access to registers and memory.
#pragma once

#if defined(__TARGET_ARCH_x86)
#include "bpf/arch/x86_64/cpu.h"
#elif defined(__TARGET_ARCH_arm64)
#include "bpf/arch/aarch64/cpu.h"
#endif

// The values of the first pthread keys closely follow the pthread_t in glibc, and the thread
// pointer in musl. A search for them starts PTHREAD_DISTANCE_MAX below the thread pointer.
#define PTHREAD_KEYS_SEARCH_WORDS (PTHREAD_DISTANCE_MAX / 8 + 192)

struct task_struct___tls {
	struct thread_struct___tls thread;
} __attribute__((preserve_access_index));

static __always_inline __u64 cpu_get_thread_pointer(void)
{
	struct task_struct___tls *task = (void *)get_sampled_task();
	return BPF_CORE_READ(task, thread.CPU_THREAD_POINTER);
}

// `registers` is the kernel address of a pt_regs.
static __always_inline __u64 cpu_read_stack_pointer(__u64 registers)
{
	__u64 sp;
	bpf_probe_read_kernel(&sp, sizeof(sp), (void *)(registers + CPU_STACK_POINTER_OFFSET));
	return sp;
}
