// The records that BPF sends to the recorder through the ring buffer.
#pragma once

#include <linux/types.h>

#include "format/frame_type.h"

#define USER_FRAMES_MAX 4096
#define KERNEL_FRAMES_MAX 127 // the default of kernel.perf_event_max_stack
#define LABEL_BYTES_MAX 4096
#define PATH_BYTES 1024
#define SERVICE_NAME_BYTES 256
#define TITLE_BYTES 256
#define KERNEL_SYMBOL_BYTES 192
#define COMM_BYTES 16

// ---- File identity

// Identifies one version of a file. Only BPF computes it, because stat() reports different values
// on overlayfs.
struct file_key {
	__u64 inode, size, change_ns;
	__u32 device, generation;
};

#define FILE_SLOT_BITS 14
#define FILE_SLOTS (1u << FILE_SLOT_BITS)

// A file id combines the generation and the index of a slot in the file table. The first indexes
// are reserved for code that is not in a file.
enum {
	FILE_ANONYMOUS,
	FILE_VDSO,
	FILE_UNKNOWN,
	FILE_CODE, // a runtime's frame: the generation is its code_record's serial number
	FILE_FIRST_SLOT,
};

static inline __u32 make_file_id(__u32 generation, __u32 index)
{
	return generation << FILE_SLOT_BITS | index;
}

// ---- Records

enum record_type {
	RECORD_SAMPLE,
	RECORD_THREAD,
	RECORD_FILE,
	RECORD_KERNEL_SYMBOL,
	RECORD_CODE,
	RECORD_THREAD_NAME, // a code_record with a runtime's name of the thread whose record has
			    // `serial`
	RECORD_RESIDENT,    // see abi/memory.h
	RECORD_WAKER,	    // a sample_record without a trailer; `value` is its serial number
	RECORD_HEAP_FREE,
	RECORD_HEAP_SNAPSHOT,
	RECORD_PROCESS,
};

// The components of a path from last to first, each NUL-terminated.
struct reversed_path {
	__u32 size;
	__u32 truncated;
	char components[PATH_BYTES + 256];
};

struct file_record {
	__u32 type;
	__u32 id;
	__u32 tid;	  // a thread that has the file mapped
	__u32 sampled;	  // 1: found by a sample; 0: by an exec
	__u64 start, end; // of the mapping
	struct file_key key;
	__u64 modify_ns;
	__u32 links;
	__u32 padding;
	struct reversed_path path;
};

// A sample refers to its thread by serial number. The recorder caches the last THREAD_CACHE_SIZE
// thread records, and BPF resends a record before it would be evicted.
#define THREAD_CACHE_SIZE 16384
#define THREAD_REFRESH_AGE (THREAD_CACHE_SIZE - 2048)

// Followed by the reversed path of the executable, the reversed path of the cgroup, the invoked
// path, the title and the service name.
struct thread_record {
	__u32 type;
	__u32 serial;
	__u32 pid, tid;
	__u64 start_boot_ns;
	__u32 exec_count;
	__u16 executable_size, cgroup_size, service_size;
	__u8 executable_truncated, cgroup_truncated;
	__u16 invoked_path_size, title_size;
	char process_name[COMM_BYTES], thread_name[COMM_BYTES];
};

// Precedes each sample that has a frame outside the kernel image.
struct kernel_symbol_record {
	__u32 type;
	__u32 padding;
	__u64 address;
	char text[KERNEL_SYMBOL_BYTES]; // formatted with %ps; empty if there is no symbol
};

// The recorder caches the last CODE_UNITS units of code records, and BPF resends a record before it
// would be evicted. A record's serial number is 1 plus the unit count of all earlier records.
#define CODE_UNIT_BYTES 64
#define CODE_HEADER_BYTES 36 // header that the recorder stores before each record's bytes
#define CODE_UNITS (1ULL << (31 - FILE_SLOT_BITS))
#define CODE_REFRESH_AGE_UNITS (CODE_UNITS / 4 * 3)

static inline __u64 code_record_unit_count(__u64 size)
{
	return (CODE_HEADER_BYTES + size + CODE_UNIT_BYTES - 1) / CODE_UNIT_BYTES;
}

struct code_record {
	__u32 type;
	__u16 frame_type; // enum frame_type
	__u16 size;
	__u64 serial;
	__u8 bytes[CODE_BYTES_MAX];
};

struct user_frame {
	__u32 file, file_off;
};

// A frame in anonymous memory stores its address, for lookup in perf maps. The address is passed
// only to the recorder and its examiner.
static inline struct user_frame make_anonymous_frame(__u64 address)
{
	address = address >> (64 - FILE_SLOT_BITS) ? 0 : address;
	return (struct user_frame){ make_file_id(address >> 32, FILE_ANONYMOUS), address };
}

// Returns 0 if `frame` is not in anonymous memory.
static inline __u64 get_anonymous_address(struct user_frame frame)
{
	__u64 address = (__u64)(frame.file >> FILE_SLOT_BITS) << 32 | frame.file_off;
	return frame.file % FILE_SLOTS == FILE_ANONYMOUS ? address : 0;
}

enum off_cpu_state {
	OFF_CPU_BLOCKED,
	OFF_CPU_RUNNABLE,
	OFF_CPU_STATE_COUNT,
};

// Followed by kernel addresses, user frames (both leaf first) and labels. A label is one byte that
// is 1 if it was truncated, then its key and its value, each NUL-terminated. The kinds after
// SAMPLE_PROBE end with an unaligned struct sample_trailer.
struct sample_record {
	__u32 type;
	__u32 thread;
	__u64 time_boot_ns;
	__u64 value : 56; // nanoseconds or bytes; for a probe, the hits that the sample represents
	__u64 detail : 8; // an enum off_cpu_state, or the index of the probe
	__u16 kernel_frames, user_frames, label_bytes;
	__u8 kind;	// enum sample_kind
	__u8 truncated; // enum truncation
};

struct sample_trailer {
	__u64 count; // the objects, faults, goroutines or events that the sample represents

	// SAMPLE_HEAP and SAMPLE_RESIDENT: the entry of the process's live set that the sample
	// replaces, or removes if it has 0 bytes (recorder/consumer/live_sets.h). SAMPLE_ALLOC: 0,
	// or the key under which the sample also enters the live heap.
	__u64 key;
};

// RECORD_HEAP_FREE removes `key` from the live heap of the process of `thread`.
// RECORD_HEAP_SNAPSHOT writes that live heap to the spool.
struct heap_record {
	__u32 type;
	__u32 thread;
	union {
		__u64 key;
		__u64 time_boot_ns;
	};
};

// The `detail` of a SAMPLE_HEAP whose frames are of FRAME_GO_LOGICAL.
#define HEAP_LOGICAL_FRAMES 1

enum process_event {
	PROCESS_MAPPINGS_CHANGED, // its executable mappings, or it is new
	PROCESS_GO_SAMPLING_OFF,
};

// An event for the allocation tracker (recorder/allocations/tracker.h).
struct process_record {
	__u32 type;
	__u32 event; // enum process_event
	__u32 pid, tid;
	char name[COMM_BYTES];
};

_Static_assert(sizeof(struct file_record) == 88 + PATH_BYTES + 256, "no hidden padding");
_Static_assert(sizeof(struct thread_record) == 72, "no hidden padding");
_Static_assert(sizeof(struct sample_record) == 32, "no hidden padding");
