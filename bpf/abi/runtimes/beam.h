// The Erlang VM's layout, which the examiner passes to BPF, and the per-sample unwinder state.
#pragma once

#include "bpf/abi/runtimes/range.h"
#include "bpf/abi/shared_state.h"
#include "bpf/abi/x86_64/decode.h"

// On arm64, the stack pointer of an Erlang process. The VM's unwind table tracks it instead of
// REG_BASE.
#define BEAM_REG_STACK 20

struct beam_layout {
	// Offsets of variables from mapping_get_base().
	__s64 ranges;	     // for each code index, the modules' sorted address ranges
	__s64 code_index;    // the_active_code_index
	__s64 atom_segments; // erts_atom_table.seg_table

	struct function_range dirty_main; // erts_dirty_process_main()
	__u32 functions_offset;		  // of BeamCodeHeader.functions
	__u32 atoms_are_binaries;
};

_Static_assert(sizeof(struct beam_layout) <= 4 * RUNTIME_LAYOUT_WORDS, "the layout fits");

#define BEAM_RECENT_MODULES 8
#define BEAM_BUFFER_WORDS 128

// A loaded module. `fingerprint` distinguishes it from earlier code at the same address.
struct beam_module {
	__u64 start, size, fingerprint;
	__u64 line_table, md5;
	__u32 function_count;
	__u32 index; // in the table of address ranges
};

// Frame cache entry: the code record and the line for one address in a module.
struct beam_frame_entry {
	__u64 key, serial;
	__u32 line;
	__u32 location_off, location; // module offset and 4 bytes of the line table entry
	__u32 file_off;		      // module offset of the term of the file name, or 0
	__u64 file_hash;
};

// What the VM was executing on behalf of the process.
enum beam_activity {
	BEAM_UNKNOWN,
	BEAM_RUNNING,	// Erlang code, or a helper that does not use the process's stack
	BEAM_SAVED,	// a BIF or the garbage collector; the stack pointer is in Process.stop
	BEAM_NATIVE,	// as BEAM_SAVED, for a NIF or BIF that implements a module's function
	BEAM_SCHEDULED, // the scheduler, before or after it runs the process
};

// State of the analysis of JIT code (x86_64.h and aarch64.h in bpf/runtimes/beam/).
struct beam_emulator {
	__u64 pc;
#ifdef __TARGET_ARCH_arm64
	__u64 run_start, run_end;
	__u64 fragment_return; // the return address of the current fragment, or 0
	__u64 updates_code_index;
#else
	__u64 sp, fp, di, cx;
	__u64 code_start; // address of the code that is copied to beam_walk.buffer
	struct decoded instruction;
#endif
	__u64 scan_start;	  // the lowest stack slot that can hold a live return address
	__u32 activity;		  // enum beam_activity
	__u32 resume_in_register; // BEAM_SCHEDULED, but Process.i has not been stored yet
};

struct beam_mfa {
	__u64 module, function, arity;
};

struct beam_walk {
	struct beam_layout layout;
	__u64 base;
	__u64 ranges, range_count;

	__u64 heap, scan_address, stack_end; // heap start; unscanned part of the stack
	__u64 scan_limit;		     // where the scan stops, at most `stack_end`
	__u64 return_address;		     // the most recent one found
	__u64 link;		   // a return address that precedes those on the stack, or 0
	__u32 first_frame;	   // number of frames recorded before the Erlang frames
	__u32 recent_module_count; // insertions during this sample
	__u16 scanning;		   // the scan has started, and the other members are valid
	__u16 stack_moved;	   // the garbage collector moved it, so its end is unknown
	__u32 result;		   // of the last scan iteration

	struct beam_emulator emulator;
	struct beam_module module, recent_modules[BEAM_RECENT_MODULES];
	struct beam_frame_entry entry;
	// Of the code record being sent. The BPF stack has no space for them.
	struct beam_mfa mfa;
	__u64 file_name, file_name_slot, first_line;
	__u64 search_result[2];	    // the matching entry, and its successor if entries are 1 word
	__u64 list_cell;	    // next cons cell of the file name that is being copied
	__u64 file_slot, file_hash; // of the file name that this sample hashed last
	__u64 buffer[BEAM_BUFFER_WORDS + 4];
};
