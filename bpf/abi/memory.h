// The interface between BPF and the recorder for page faults and resident memory.
#pragma once

#include <linux/types.h>

// One page is sampled in each block of this size.
#define MEMORY_BLOCK_SHIFT 18
#define MEMORY_BLOCK_BYTES (1ULL << MEMORY_BLOCK_SHIFT)

// The `detail` of a SAMPLE_PAGE_FAULT.
enum fault_type {
	FAULT_ANONYMOUS,
	FAULT_FILE,
	FAULT_COPY_ON_WRITE,
	FAULT_SWAP,
	FAULT_TYPE_COUNT,
};

// Detected at startup. See bpf/arch/page_table.h.
struct page_table_layout {
	__u64 direct_map_offset; // a page's kernel address minus its physical address
	__u32 page_shift, level_count;
	__s64 candidate; // input of check_page_table_layout
};

enum resident_stage {
	RESIDENT_BEGIN,	    // of the scan of one process; omitted at exit
	RESIDENT_BLOCKS,    // the state of 64 consecutive blocks
	RESIDENT_END,	    // of a periodic scan of the process
	RESIDENT_EXIT,	    // the end of the scan at its exit
	RESIDENT_OOM_KILL,  // likewise, if the OOM killer caused the exit
	RESIDENT_ROUND_END, // all targets have been scanned
};

// The output of a scan of the page tables. All records of one scan have the same time.
struct resident_record {
	__u32 type;
	__u32 stage; // enum resident_stage
	__u64 time_boot_ns, start_boot_ns;
	__u32 pid, exec_count;
	__u32 thread;	  // a serial number; only for RESIDENT_BEGIN
	__u32 parent_pid; // 0 unless the address space is a fork of the parent's
	__u64 parent_start_boot_ns;
	__u64 anonymous_bytes; // the kernel's RssAnon

	// Bit i describes the sampled page of the block with the key `first_key` + i. A page that
	// is swapped out is mapped but not present.
	__u64 first_key, mapped, present;
};

_Static_assert(sizeof(struct resident_record) == 80, "no hidden padding");
