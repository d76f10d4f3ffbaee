// Load-time configuration of the BPF programs.
#pragma once

#include <linux/types.h>

#define EXCLUSIONS_MAX 16
#define PROBES_MAX 64
#define TRACEPOINTS_MAX 4
#define PERF_COUNTERS_MAX 4
#define CONTEXTS_MAX 5 // samples that can be in progress on one CPU

// Indexes into the program arrays of events/tail_calls.h.
#define TAIL_CALL_RESUME 0
#define TAIL_CALL_UPROBE 1
#define TAIL_CALL_TRACEPOINT 1 // index of the first tracepoint program
#define TAIL_CALL_FAULT 1
#define TAIL_CALL_COUNTER 2

// The members of a perf_event_attr.
struct perf_counter {
	__u64 config;
	__u32 type, period;
};

enum target_kind {
	TARGET_MARKED, // a process and its descendants
	TARGET_CGROUP,
	TARGET_ALL,
};

// Stored in .rodata before loading, so that the verifier removes the code of unused features.
struct settings {
	__u64 hash_seed, timer_tag, period_ns;
	struct perf_counter counters[PERF_COUNTERS_MAX];
	__u32 target; // enum target_kind
	__u32 wake_bytes;
	__u32 page_size;
	__u32 kernel_frames_max; // the kernel's depth limit, including skipped frames
	__u32 excluded_cgroup_count, excluded_uid_count;
	__u32 excluded_uids[EXCLUSIONS_MAX];
	__u32 marks_tasks; // a target's task_state is allocated before its first sample
	__u32 off_cpu, probe_rate;
	__u32 wakers, goroutines;
	__u32 scans;	     // a program that uses events/scan.h is loaded
	__u32 runtimes;	     // bit mask of the loaded on-demand runtimes
	__u32 is_reloaded;   // these programs replace those of the initial load
	__u32 context_count; // for each CPU: 1, or CONTEXTS_MAX
	__u32 process_titles;
	__u32 memory;
	struct {
		__u32 probe;	   // index in the list of probes
		__s32 system_call; // for sys_enter, the only system call to sample; or -1
	} tracepoints[TRACEPOINTS_MAX];
};
