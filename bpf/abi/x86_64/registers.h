// x86-64's registers, by their DWARF numbers (System V psABI, figure 3.36).
#pragma once

enum {
	REG_AX = 0,
	REG_DX = 1,
	REG_CX = 2,
	REG_BX = 3,
	REG_SI = 4,
	REG_DI = 5,
	REG_FP = 6,
	REG_SP = 7,
	REG_8 = 8, // and so on, to r15
	REG_PC = 16,
	REG_COUNT = 17,

	// The only callee-saved register, other than the frame pointer, that the CFA rules of
	// caller frames use: the dynamic linker's resolver does so during lazy binding.
	REG_BASE = REG_BX,
};

// Offset of each register in a signal frame, in words from the trampoline's stack pointer, which
// points at a ucontext_t (arch/x86/include/uapi/asm/sigcontext.h).
#define SIGNAL_FRAME_WORDS { 18, 17, 19, 16, 14, 13, 15, 20, 5, 6, 7, 8, 9, 10, 11, 12, 21 }

// A call pushes the return address, so a frame's size is never 0.
#define CALL_PUSHES_RETURN_ADDRESS 1
