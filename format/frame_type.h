// Enumerations shared by BPF, the recorder, the spool format and the uploader. This header depends
// on no system header.
//
// The numbers are stored in spools: append new entries, and never reuse a number. Each list is an
// X-macro with rows X(constant, number, name).
#pragma once

#include "format/sample_kind.h"

// The names are the values of OpenTelemetry's `profile.frame.type`, except "lua".
// FRAME_PROCESS_CONTEXT is a pseudo-frame, stored outside the outermost real frame.
// FRAME_GO_LOGICAL is only the innermost function at its address: the functions that it is inlined
// into have frames of their own.
#define FRAME_TYPES(X)                                  \
	X(FRAME_UNKNOWN, 0, "unknown")                  \
	X(FRAME_NATIVE, 1, "native")                    \
	X(FRAME_KERNEL, 2, "kernel")                    \
	X(FRAME_GO, 3, "go")                            \
	X(FRAME_CPYTHON, 4, "cpython")                  \
	X(FRAME_JVM, 5, "jvm")                          \
	X(FRAME_V8JS, 6, "v8js")                        \
	X(FRAME_RUBY, 7, "ruby")                        \
	X(FRAME_PHP, 8, "php")                          \
	X(FRAME_PHP_JIT, 9, "phpjit")                   \
	X(FRAME_PERL, 10, "perl")                       \
	X(FRAME_DOTNET, 11, "dotnet")                   \
	X(FRAME_BEAM, 12, "beam")                       \
	X(FRAME_PROCESS_CONTEXT, 13, "process_context") \
	X(FRAME_LUA, 14, "lua")                         \
	X(FRAME_LUAJIT, 15, "luajit")                   \
	X(FRAME_GO_LOGICAL, 16, "go")

// Maximum size of a code record, the bytes from which a runtime's frames are symbolized.
#define CODE_BYTES_MAX 16000
#define CODE_STRING_BYTES_MAX 4096 // per string, including its NUL

// Key of the label whose value is a hex-encoded thread context record.
#define THREAD_CONTEXT_KEY "[thread context]"
#define THREAD_CONTEXT_BYTES_MAX 640 // OpenTelemetry's recommended limit

// Key of the label of every sample in the last snapshot of a process that the OOM killer ended.
#define OOM_KILLED_KEY "oom_killed"

// Reasons why unwinding stopped before the root frame. docs/spool-format.md explains each.
#define TRUNCATIONS(X)                                  \
	X(TRUNCATED_NOT, 0, "")                         \
	X(TRUNCATED_DEPTH, 1, "too_deep")               \
	X(TRUNCATED_TABLE_PENDING, 2, "table_pending")  \
	X(TRUNCATED_TABLE_BUDGET, 3, "table_budget")    \
	X(TRUNCATED_NO_RULE, 4, "no_unwind_info")       \
	X(TRUNCATED_UNSUPPORTED, 5, "unsupported_rule") \
	X(TRUNCATED_STACK_READ, 6, "stack_unreadable")  \
	X(TRUNCATED_NO_MAPPING, 7, "no_mapping")        \
	X(TRUNCATED_BAD_FRAME, 8, "bad_frame")          \
	X(TRUNCATED_FILE_LIMIT, 9, "too_many_files")    \
	X(TRUNCATED_FOREIGN_ABI, 10, "foreign_abi")     \
	X(TRUNCATED_KERNEL, 11, "kernel_stack")         \
	X(TRUNCATED_DAMAGED, 12, "damaged")             \
	X(TRUNCATED_RUNTIME, 13, "runtime_frames")

// Reasons why a sample that passed the filter was not stored or not delivered.
#define LOSSES(X)                               \
	X(LOST_RING_FULL, 0, "ring_full")       \
	X(LOST_NO_MEMORY, 1, "no_memory")       \
	X(LOST_DISK_SLOW, 2, "disk_slow")       \
	X(LOST_DISK_FULL, 3, "disk_full")       \
	X(LOST_WRITE_FAILED, 4, "write_failed") \
	X(LOST_EVICTED, 5, "evicted")           \
	X(LOST_DAMAGED, 6, "damaged")           \
	X(LOST_REJECTED, 7, "rejected")         \
	X(LOST_THROTTLED, 8, "throttled")       \
	X(LOST_KERNEL_SKIPPED, 9, "kernel_skipped")

// Failures that lose no sample.
#define INCIDENTS(X)                                                     \
	X(INCIDENT_LABEL_TRUNCATED, 0, "label_cut")                      \
	X(INCIDENT_EXAMINER_FAILED, 1, "examiner_failed")                \
	X(INCIDENT_TABLE_EVICTED, 2, "table_evicted")                    \
	X(INCIDENT_FILE_UNVERIFIED, 3, "file_unverified")                \
	X(INCIDENT_FILE_QUEUE_FULL, 4, "file_queue_full")                \
	X(INCIDENT_DEBUG_OMITTED, 5, "debug_data_omitted")               \
	X(INCIDENT_CHILD_UNMARKED, 6, "child_unmarked")                  \
	X(INCIDENT_JIT_NAMES_SKIPPED, 7, "jit_names_skipped")            \
	X(INCIDENT_PROBE_DETACHED, 8, "probe_detached")                  \
	X(INCIDENT_CACHE_EVICTED, 9, "cache_evicted")                    \
	X(INCIDENT_LIVE_SET_FULL, 10, "live_set_full")                   \
	X(INCIDENT_ALLOCATIONS_UNATTACHED, 11, "allocations_unattached") \
	X(INCIDENT_GO_SAMPLING_OFF, 12, "go_sampling_off")               \
	X(INCIDENT_HEAP_INCOMPLETE, 13, "heap_incomplete")               \
	X(INCIDENT_WAKER_LOST, 14, "waker_lost")                         \
	X(INCIDENT_GOROUTINES_NOT_FOUND, 15, "goroutines_not_found")

// What INCIDENT_GO_SAMPLING_OFF means, after the name of a process.
#define GO_SAMPLING_OFF_ADVICE \
	"has Go's memory sampling switched off, so it has no allocation or heap samples; import net/http/pprof, or use the heap profile of runtime/pprof, and leave MemProfileRate above 0"

// What ended a blocked interval. The numbers are stored in spools, and the names are the values of
// the label `waker.type`.
#define WAKER_TYPES(X)                     \
	X(WAKER_NONE, 0, "")               \
	X(WAKER_THREAD, 1, "thread")       \
	X(WAKER_INTERRUPT, 2, "interrupt") \
	X(WAKER_KERNEL, 3, "kernel")       \
	X(WAKER_EXTERNAL, 4, "external")

// The labels that describe a wait.
#define LABEL_WAIT_REASON "wait.reason"
#define LABEL_WAIT_LOCK "wait.lock"
#define LABEL_WAKER_TYPE "waker.type"
#define LABEL_WAKER_PID "waker.pid"
#define LABEL_WAKER_TID "waker.tid"
#define LABEL_WAKER_THREAD "waker.thread"
#define LABEL_WAKER_TRUNCATED "waker.truncated"

#define LIST_CONSTANT(constant, number, name) constant = number,

enum frame_type {
	FRAME_TYPES(LIST_CONSTANT) FRAME_TYPE_COUNT
};
enum truncation {
	TRUNCATIONS(LIST_CONSTANT) TRUNCATION_COUNT
};
enum loss {
	LOSSES(LIST_CONSTANT) LOSS_COUNT
};
enum incident {
	INCIDENTS(LIST_CONSTANT) INCIDENT_COUNT
};
enum waker_type {
	WAKER_TYPES(LIST_CONSTANT) WAKER_TYPE_COUNT
};

// Defines `function`, which returns the name of a number, or "unknown" for one from a later
// release.
#define LIST_CASE(constant, number, name) \
	case number:                      \
		return name;
#define DEFINE_NAMES(function, LIST)                        \
	static inline const char *function(unsigned number) \
	{                                                   \
		switch (number) {                           \
			LIST(LIST_CASE)                     \
		}                                           \
		return "unknown";                           \
	}

DEFINE_NAMES(frame_type_name, FRAME_TYPES)
DEFINE_NAMES(truncation_name, TRUNCATIONS)
DEFINE_NAMES(loss_name, LOSSES)
DEFINE_NAMES(incident_name, INCIDENTS)
DEFINE_NAMES(waker_type_name, WAKER_TYPES)
