// State that both BPF and the recorder access: the file table, per-task state and `struct shared`.
#pragma once

#include "bpf/abi/memory.h"
#include "bpf/abi/records.h"
#include "bpf/abi/settings.h"
#include "bpf/abi/unwind_table.h"
#include "bpf/abi/waits.h"

#define CPUS_MAX 8192
#define ROOT_PID_BITS 10
#define ROOT_PIDS_MAX (1u << ROOT_PID_BITS)
#define CGROUP_MISMATCH_CACHE_SIZE 32

// ---- File table

enum table_state {
	TABLE_UNKNOWN,
	TABLE_LOADING,
	TABLE_READY,
	TABLE_ABSENT, // the file has no readable unwind data
	TABLE_OVER_BUDGET,
	TABLE_FAILED, // the examiner failed
};

// An entry of the file table, which is open-addressed and mapped by both BPF and the recorder. BPF
// claims a free slot by setting `tag`. The recorder frees a slot by clearing `tag` last.
struct file_slot {
	__u64 tag;	    // a seeded hash of the key; 0: free
	__u32 generation;   // incremented when the slot is reused
	__u32 reported;	    // 0: the next sample in this file first sends a file_record
	__u32 state;	    // enum table_state
	__u32 table_offset; // in 32-bit words from the start of the first slab
	struct table_descriptor descriptor;
};

_Static_assert(sizeof(struct file_slot) == 32, "two slots per cache line");

#define FILE_PROBES 16

#define SLAB_SHIFT 17
#define SLAB_WORDS (1u << SLAB_SHIFT)
#define SLABS_MAX 8192

// ---- Per-task state

#define MAPPING_CACHE_SIZE 4

// A file mapping that an earlier stack of the thread passed through.
struct cached_mapping {
	__u64 start, inode, change_ns;
	__u32 size, file_off, file;
	__u32 padding;
};

// Valid while `lock_sequence` equals mm->mm_lock_seq, which changes whenever the address space is
// write-locked (Linux 6.4 and later).
struct mapping_cache {
	__u32 lock_sequence;
	__u32 count; // total insertions; may exceed the array size
	struct cached_mapping mappings[MAPPING_CACHE_SIZE];
};

// Per-task storage. It holds the values that the last thread_record was built from, to detect when
// that record is stale. With TARGET_MARKED, a task is a target if and only if it has this storage.
struct task_state {
	__u32 serial;	   // 0: no thread_record has been sent
	__u32 before_exec; // the command has not called exec, so it runs the recorder's code
	__u64 exec_id, mm, cgroups;
	__u64 names[4];
	struct mapping_cache mapping_cache;
	__u64 next_otel_search_ns; // no search for an OpenTelemetry context before this time
	__u64 sampled_runtime_ns;  // the thread's CPU time at its last CPU sample, or 0

	// The page fault in progress: its address or 0, and the page tables before it.
	__u64 fault_address, fault_entry;
	__u32 fault_order_max;
	__u32 is_exit_scanned;
	__u64 faulted_bytes;

	struct off_cpu_account off_cpu;
	__u64 title_hash; // only with settings.process_titles
};

// ---- Global state

#define JIT_PROCESSES_MAX 1024

// A cgroup is identified by its path, because a restarted service gets a new cgroup at the same
// path.
struct cgroup_ref {
	__u64 id; // of the most recent cgroup with this path
	__u64 path_hash;
	__u64 mismatched_ids[CGROUP_MISMATCH_CACHE_SIZE]; // cache of ids that have a different path
	__u32 hierarchy;				  // 0 for cgroup v2
	__u32 level;
};

enum counter {
	COUNT_RING_FULL,
	COUNT_NO_MEMORY,
	COUNT_CHILD_UNMARKED,
	COUNT_LABEL_TRUNCATED,
	COUNT_THROTTLED,
	COUNT_KERNEL_SKIPPED,
	COUNT_HEAP_INCOMPLETE,
	COUNT_PROBE_DETACHED,
	COUNT_GOROUTINES_NOT_FOUND,
	COUNTER_COUNT,
};

// Addresses and constants of the kernel's ORC unwind tables (x86-64).
struct orc_tables {
	__u64 blocks, starts, entries;
	__u32 count;
	__u8 sp_register, call_type; // detected values; sp_register is 0 if the tables are unusable
	__u16 padding;
};

// The hits of one probe in the current second.
struct probe_window {
	__u32 second, hit_count;
};

struct shared {
	// Set by the programs that the recorder runs at startup.
	__u64 pid_namespace;
	__u32 pid_level;
	__u32 has_target_uprobes; // see recorder/sampler/target_uprobes.h
	__u64 kernel_start, kernel_end, scheduler_start, scheduler_end;
	struct orc_tables orc;
	struct page_table_layout page_tables;
	__u64 resident_scan_boot_ns, resident_scan_failed;

	__u64 started_boot_ns; // 0 while sampling is stopped
	__u64 scan_age_ns;
	struct goroutine_scan_request goroutine_scan;
	__u64 scanner, scanned; // during a scan: the current task, the unwound task
	__u64 timer_function;	// the callback of a cpu-clock event's hrtimer; 0 until one has
				// expired

	// See recorder/sampler/loss_monitor.h.
	__u32 monitor_is_attached;
	__u16 monitor_is_requested, monitor_found_loss;

	__u32 thread_serial;
	__u32 file_table_full; // a file could not be assigned a slot
	__u64 code_serial;
	__u64 counters[COUNTER_COUNT];
	__u32 cpus_changed;
	__u32 heap_generation; // incremented to request a snapshot of every Go heap
	__u64 heap_scan_is_paused;
	struct cgroup_ref cgroups[1 + EXCLUSIONS_MAX]; // the target, then the exclusions
	__u8 cpu_changed[CPUS_MAX];
	struct probe_window probe_windows[PROBES_MAX];
	// Roots of the process trees that find_targets marks, in descending order, then zeros.
	__u32 root_pids[ROOT_PIDS_MAX];

	struct file_record describe_result; // output of describe_file
	struct file_slot files[FILE_SLOTS];
};
