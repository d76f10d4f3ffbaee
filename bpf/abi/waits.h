// What BPF reports about an off-CPU interval, besides its stack and duration.
#pragma once

#include <linux/types.h>

#include "format/frame_type.h"

// Values of wait_details.system_call other than a system call's number.
#define WAIT_NO_SYSTEM_CALL (-1) // the thread entered the kernel by an exception or an interrupt
#define WAIT_UNKNOWN_SYSTEM_CALL (-2)

enum wait_flag {
	WAIT_IO = 1 << 0,	    // the kernel accounts the interval as iowait
	WAIT_MEMORY_STALL = 1 << 1, // in reclaim or compaction, or waiting for a thrashing page
	WAIT_STOPPED = 1 << 2,	    // by a signal, a debugger or the freezer
	WAIT_TIMED_OUT = 1 << 3,    // with --wakers: a futex wait that an interrupt ended
	WAIT_RETRY = 1 << 4,	    // the interval directly follows a sampled one that timed out
};

#define WAIT_NO_FILE 0xff

// An off-CPU sample's record ends with this instead of a struct sample_trailer.
struct wait_details {
	// A keyed hash of the futex or the file that the first argument refers to, or 0.
	__u64 object_id;
	__u32 waker_serial; // of an earlier RECORD_WAKER, or 0
	__s16 system_call;
	__u8 file_type;	     // the top four bits of that file's mode, or WAIT_NO_FILE
	__u8 flags : 5;	     // enum wait_flag
	__u8 waker_type : 3; // enum waker_type
};

_Static_assert(sizeof(struct wait_details) == 16, "no hidden padding");
_Static_assert(WAKER_TYPE_COUNT <= 8, "waker_type has three bits");

// The accounting of a thread's off-CPU intervals. Times are those of off_cpu_get_time_ns().
struct off_cpu_account {
	__u64 since_ns; // 0 while the thread is on a CPU
	__u64 run_delay_before_ns;
	__u32 blocked_credit_ns, runnable_credit_ns; // time not yet attributed to a sample
	__u32 task_state;			     // when the interval began; 0: runnable

	// With --wakers, the blocked part of an interval is accounted when the thread is woken, and
	// `since_ns` advances to that time.
	__u8 is_woken;
	__u8 waker_type;	// enum waker_type
	__u8 wait_flags;	// WAIT_RETRY until the thread resumes, and then WAIT_TIMED_OUT
	__u8 short_retry_count; // consecutive retries that were shorter than the period
	__u32 waker_serial;
	__u32 runtime_ns;	 // the low bits of the thread's CPU time at its last wake-up
	__u64 blocked_weight_ns; // of the sample that is sent when the thread resumes, or 0
};

// The parameters of one scan of parked goroutines.
struct goroutine_scan_request {
	__u64 elapsed_ns; // since the previous scan
	__u64 phase;	  // selects the goroutines of a process that has too many; 32 bits
};
