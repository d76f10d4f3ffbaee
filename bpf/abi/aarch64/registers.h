// arm64's registers, by their DWARF numbers (DWARF for the Arm 64-bit Architecture, section 4.1).
#pragma once

enum {
	REG_FP = 29,
	REG_LINK = 30,
	REG_SP = 31,
	REG_PC = 32,
	REG_COUNT = 33,

	// The callee-saved register, other than the frame pointer, that CFA rules use most often.
	REG_BASE = 19,
};

// Offset of each register in a signal frame, in words from the trampoline's stack pointer. They
// follow a siginfo_t, the start of a ucontext_t and the fault address (arch/arm64/kernel/signal.c).
#define SIGNAL_FRAME_WORDS                                                    \
	{ 39, 40, 41, 42, 43, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54, 55, \
	  56, 57, 58, 59, 60, 61, 62, 63, 64, 65, 66, 67, 68, 69, 70, 71 }

// A call stores the return address in the link register, so a frame's size can be 0.
#define CALL_PUSHES_RETURN_ADDRESS 0

#define RULE_AT_CALL                                                                       \
	((struct unwind_rule){ .kind = RULE_CFA,                                           \
			       .cfa_reg = REG_SP,                                          \
			       .index_reg = NO_REGISTER,                                   \
			       .locations = LOCATION_REGISTER << LOCATION_BITS * SAVED_RA, \
			       .saved_words = { [SAVED_RA] = REG_LINK } })
