// Per-process state of allocation profiling, and the detection of new code in a process.
//
// Allocation sites are attached for each process, so the recorder must learn of each fork, exec and
// dlopen. A tracepoint on mmap would slow down every system call. Instead, each CPU sample compares
// the size of the process's executable mappings with the last reported one: a process that uses no
// CPU time allocates nothing.
#pragma once

#include "bpf/abi/allocations.h"
#include "bpf/core/task_filter.h"

// The interval between two reports of a process doubles, because a JIT can change its mappings
// continuously. The first interval starts with the process, so that most short ones cost nothing.
#define WATCH_INTERVAL_MIN_NS 10000000ULL
#define WATCH_DOUBLINGS_MAX 10

struct mm_struct___exec_vm {
	unsigned long exec_vm;
} __attribute__((preserve_access_index));

// The progress of a heap snapshot, which can take several passes (heap_scan.h).
struct heap_cursor {
	__u64 bucket; // the next one; 0 at the end of the list
	__u32 thread; // serial number of the thread record; 0 before the snapshot has started
	__u32 bucket_count;
	__u32 generation;	// shared.heap_generation at the last snapshot
	bool has_published;	// a garbage collection has published the counts of some bucket
	bool reads_unpublished; // the second traversal, if none has
	bool reported_sampling_off;
};

// Task storage of a thread group's leader.
struct process_watch {
	__u64 exec_id, exec_pages, reported_ns;
	__u32 report_count;

	// See allocation_thin().
	__u32 second;
	__u64 bytes, phase;

	struct heap_cursor heap;
};

struct {
	__uint(type, BPF_MAP_TYPE_TASK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct process_watch);
} process_watches SEC(".maps");

static __always_inline struct process_watch *process_watch_get(struct task_struct *leader)
{
	return bpf_task_storage_get(&process_watches, leader, NULL, BPF_LOCAL_STORAGE_GET_F_CREATE);
}

// Returns false if the ring is full.
static __always_inline bool process_record_send(struct task_struct *task, enum process_event event)
{
	struct task_struct *leader = BPF_CORE_READ(task, group_leader);
	struct process_record record = { RECORD_PROCESS, event, task_get_pid(leader),
					 task_get_pid(task) };
	bpf_probe_read_kernel(record.name, sizeof(record.name), leader->comm);
	return ring_send(&record, sizeof(record), true);
}

static __noinline void process_watch_mappings(struct task_struct *task)
{
	struct mm_struct___exec_vm *mm = (void *)task->mm;
	struct process_watch *watch = mm ? process_watch_get(task->group_leader) : NULL;
	if (!watch || BPF_CORE_READ_BITFIELD(task, in_execve))
		return;
	if (watch->exec_id != task->self_exec_id || !watch->reported_ns) {
		watch->exec_id = task->self_exec_id;
		watch->exec_pages = watch->report_count = 0;
		watch->reported_ns = task->group_leader->start_boottime;
		watch->heap.reported_sampling_off = false;
	}

	__u64 exec_pages = BPF_CORE_READ(mm, exec_vm);
	if (exec_pages == watch->exec_pages)
		return;
	__u64 now = bpf_ktime_get_boot_ns();
	if (now - watch->reported_ns < WATCH_INTERVAL_MIN_NS << watch->report_count ||
	    !process_record_send(task, PROCESS_MAPPINGS_CHANGED))
		return;
	watch->exec_pages = exec_pages;
	watch->reported_ns = now;
	watch->report_count += watch->report_count < WATCH_DOUBLINGS_MAX;
}
