// The descriptions of allocation sites and of Go heaps. The examiner derives them from a file, and
// the recorder passes them to BPF, which trusts none of their values.
#pragma once

#include <linux/types.h>

#define ALLOCATION_SITES_MAX 64		  // in one file
#define ALLOCATION_ATTACHMENTS_MAX 1024	  // pairs of a process and a file
#define ALLOCATION_BYTES_MAX (1ULL << 39) // a greater weight is clamped, so that none overflows

// The number of words of pt_regs that hold user registers, and the index of the pc.
#if defined(__TARGET_ARCH_x86) || defined(__x86_64__)
#define PT_REGS_WORDS 20
#define PT_REGS_PC 16
#else
#define PT_REGS_WORDS 33
#define PT_REGS_PC 32
#endif

#define PT_REGS_NONE 0xff

// The value is base + index * scale + offset, or with `is_memory` the contents of that address. It
// is truncated to `size` bytes.
struct probe_argument {
	__s64 offset;
	__u8 base, index; // words of pt_regs, or PT_REGS_NONE
	__u8 scale, size;
	__u32 is_memory;
};

enum allocation_site_kind {
	ALLOCATION_SITE_GO,
	ALLOCATION_SITE_HOTSPOT,
	ALLOCATION_SITE_USDT,
	ALLOCATION_SITE_USDT_FREE, // has only a `subject`
};

struct allocation_site {
	__u64 kind;		       // enum allocation_site_kind
	struct probe_argument size;    // of the object
	struct probe_argument weight;  // the bytes that it represents; in Go, the sampling rate
	struct probe_argument subject; // HotSpot: the object's Klass; USDT: its address
};

// The sites of one attachment. A site's attach cookie is the attachment's index times
// ALLOCATION_SITES_MAX, plus its index here.
struct allocation_site_table {
	struct allocation_site sites[ALLOCATION_SITES_MAX];
};

// Offsets are from mapping_get_base().
struct go_heap_layout {
	__s64 buckets_off, rate_off; // of runtime.mbuckets and runtime.MemProfileRate
	__u32 goexit_off, goexit_size;
	__u32 cycle_words; // the size of a memRecordCycle; 0 if the file has no Go heap
	__u32 padding;
};

// Task storage of a Go process, which the recorder writes.
struct heap_source {
	__u64 code_address, file_size; // identify the mapping that `go` describes
	struct go_heap_layout go;
};

// What an allocation sample retains while its stack is unwound.
struct allocation_walk {
	__u64 object_count;
	__u64 address, klass; // 0 except for a USDT probe, and for HotSpot
};
