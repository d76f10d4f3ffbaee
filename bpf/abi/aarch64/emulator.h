// The state of the arm64 instruction emulator (bpf/unwind/emulator_aarch64.h). Only BPF uses it.
#pragma once

#include <linux/types.h>

#define EMULATOR_WINDOW_BYTES 128
#define EMULATOR_STORES_MAX 4

enum emulation_end {
	EMULATION_UNFINISHED, // the step limit, a trap, unreadable code or a jump table
	EMULATION_RETURN,
	EMULATION_JUMP,	      // out of the code range, or through a register
	EMULATION_LINK_STORE, // after the store of the initial link register
	EMULATION_WRITE,      // after a write to a register of `stop_mask`
};

// In `stop_mask`, in addition to one bit for each register.
#define STOP_AT_LINK_STORE (1ULL << 32)

struct emulated_store {
	__u64 address, value;
};

struct aarch64_emulator {
	// Inputs.
	__u64 range_start, range_size; // of the code in which jumps are followed
	__u64 stop_mask;

	// Results. A value of 0 is unknown.
	__u64 end; // enum emulation_end
	__u64 pc;
	__u64 values[32];   // x0 to x30, and the stack pointer
	__u64 written_mask; // one bit for each register
	__u64 link_address; // where the link register was last stored
	__u64 highest_sp;
	__u64 continuation; // target of the first backward jump that closely follows a pop

	__u64 step, step_limit, last_sp_step;
	__u64 loop_end;	   // address of the last backward jump
	__u64 alternative; // target of a branch not taken since the last call or push, or 0
	__u64 previous;	   // instruction
	__u64 store_count;
	struct emulated_store stores[EMULATOR_STORES_MAX]; // of x29 and x30
	__u64 code_start;
	__u32 code[EMULATOR_WINDOW_BYTES / 4];
};
