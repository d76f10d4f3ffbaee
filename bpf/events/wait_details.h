// Collects the facts from which the recorder derives `wait.reason` and `wait.lock`. A thread that
// has just resumed is still inside the kernel function that blocked it, so they have not changed.
#pragma once

#include "bpf/arch/cpu.h"
#include "bpf/unwind/context.h"

#define PF_MEMALLOC 0x800
#define TASK_STOPPED_OR_TRACED 0xc
#define SYSCALL_FUTEX_WAIT 455 // on every architecture

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct task_struct___wait {
	unsigned int in_iowait : 1, in_memstall : 1, frozen : 1;
};

struct fdtable___size {
	unsigned int max_fds;
};
#pragma clang attribute pop

#define TASK_HAS_BIT(task, bit)                                               \
	(bpf_core_field_exists(((struct task_struct___wait *)(task))->bit) && \
	 BPF_CORE_READ_BITFIELD((struct task_struct___wait *)(task), bit))

// A futex in shared memory can have a different address in each process, so it is identified by its
// position in the file.
static __always_inline __u64 futex_get_id(struct walk *w, struct task_struct *task, __u64 address)
{
	const struct vma *vma = &w->vma.found;
	if (!vma_find(&w->vma, (__u64)BPF_CORE_READ(task, mm), address) ||
	    !(vma->flags & VM_SHARED))
		return hash_word(hash_word(settings.hash_seed, task->group_leader->start_boottime),
				 address);
	struct file *file = (void *)vma->file;
	__u64 inode = (__u64)BPF_CORE_READ(file, f_inode);
	return hash_word(hash_word(settings.hash_seed, inode),
			 vma->file_off + address - vma->start);
}

static __always_inline void wait_describe_file(struct wait_details *details,
					       struct task_struct *task, __u32 fd)
{
	struct fdtable___size *table = (void *)BPF_CORE_READ(task, files, fdt);
	if (fd >= BPF_CORE_READ(table, max_fds))
		return;
	struct file *file = task_get_open_file(task, fd);
	struct inode *inode = BPF_CORE_READ(file, f_inode);
	if (!inode)
		return;
	details->file_type = BPF_CORE_READ(inode, i_mode) >> 12;
	details->object_id = hash_word(settings.hash_seed, (__u64)inode);
}

static __always_inline bool is_futex_call(__s32 number)
{
	return number == CPU_SYSCALL_FUTEX || number == SYSCALL_FUTEX_WAIT;
}

// Fills in `details`, except for the waker. `task_state` is the one in which `task` blocked.
static __always_inline void wait_describe(struct walk *w, struct task_struct *task,
					  __u32 task_state, struct wait_details *details)
{
	struct pt_regs___syscall *registers = (void *)bpf_task_pt_regs(task);
	__s32 number = registers->CPU_SYSCALL_NUMBER;
	__u64 argument = registers->CPU_SYSCALL_ARGUMENT;
	*details = (struct wait_details){
		.system_call = task->flags & PF_IO_WORKER ? WAIT_UNKNOWN_SYSTEM_CALL : number,
		.file_type = WAIT_NO_FILE,
	};
	if (TASK_HAS_BIT(task, in_iowait))
		details->flags |= WAIT_IO;
	if (TASK_HAS_BIT(task, in_memstall) || task->flags & PF_MEMALLOC)
		details->flags |= WAIT_MEMORY_STALL;
	if (TASK_HAS_BIT(task, frozen) || task_state & TASK_STOPPED_OR_TRACED)
		details->flags |= WAIT_STOPPED;

	if (is_futex_call(number))
		details->object_id = futex_get_id(w, task, argument);
	else
		wait_describe_file(details, task, argument);
}
