// One unwind step: computes the caller's registers from a frame's registers and its rule.
//
// Compiles for BPF and for the host. The including file defines stack_read().
#pragma once

#include <stdbool.h>

#include "bpf/abi/unwind_table.h"
#include "format/frame_type.h"

#define STEP_INLINE static inline __attribute__((always_inline))

// A step returns one of these, or an enum truncation with the reason for its failure.
enum {
	STEP_CALLER = TRUNCATED_NOT,
	STEP_ROOT = TRUNCATION_COUNT,
	STEP_NATIVE, // from a runtime hook: record and unwind the frame as native code
};

#define SAVED_LOST 1 // never the address of an aligned word

struct frame_registers {
	__u64 pc;
	__u64 values[REG_COUNT];

	// The frame pointer and the base register are read from the stack only when a rule needs
	// them. Until then this array holds their addresses. 0: the value is in `values`.
	__u64 saved_at[SAVED_RA];

	// The frame was interrupted, so all registers are known and `pc` is not a return address.
	__u64 interrupted;

	__u64 signature_bits; // pointer authentication bits to clear in a return address
};

struct stack_memory;
STEP_INLINE bool stack_read(struct stack_memory *memory, __u64 address, __u64 *ret);

STEP_INLINE int read_saved_register(struct frame_registers *regs, struct stack_memory *memory,
				    enum saved which, __u64 *ret)
{
	__u64 *value = &regs->values[which == SAVED_FP ? REG_FP : REG_BASE];
	if (regs->saved_at[which] == SAVED_LOST)
		return TRUNCATED_UNSUPPORTED;
	if (regs->saved_at[which] && !stack_read(memory, regs->saved_at[which], value))
		return TRUNCATED_STACK_READ;
	regs->saved_at[which] = 0;
	*ret = *value;
	return 0;
}

// Reads register `reg`, which is known only in an interrupted frame.
STEP_INLINE int read_live_register(const struct frame_registers *regs, __u64 reg, __u64 *ret)
{
	// Keeps the bounds check and the access on one register, as the verifier requires.
	__asm__ volatile("" : "+r"(reg));
	if (!regs->interrupted || reg >= REG_COUNT)
		return TRUNCATED_UNSUPPORTED;
	*ret = regs->values[reg];
	return 0;
}

STEP_INLINE int read_register(struct frame_registers *regs, struct stack_memory *memory, __u64 reg,
			      __u64 *ret)
{
	if (reg == REG_SP) {
		*ret = regs->values[REG_SP];
		return 0;
	}
	if (reg == REG_FP)
		return read_saved_register(regs, memory, SAVED_FP, ret);
	if (reg == REG_BASE)
		return read_saved_register(regs, memory, SAVED_BASE_REGISTER, ret);
	return read_live_register(regs, reg, ret);
}

STEP_INLINE int compute_cfa(struct frame_registers *regs, struct stack_memory *memory,
			    const struct unwind_rule *rule, __u64 *ret)
{
	__u64 base = 0, index = 0;
	int r = read_register(regs, memory, rule->cfa_reg, &base);
	*ret = base + rule->cfa_off;
	if (r || rule->kind == RULE_CFA)
		return r;

	if (rule->index_reg != NO_REGISTER && read_live_register(regs, rule->index_reg, &index))
		return TRUNCATED_UNSUPPORTED;
	if (!stack_read(memory, *ret + 8 * index, ret))
		return TRUNCATED_STACK_READ;
	*ret += rule->loaded_off;
	return 0;
}

// Returns the address at which the caller's value of register `which` is saved, or SAVED_LOST.
STEP_INLINE __u64 get_saved_register_address(const struct frame_registers *regs,
					     const struct unwind_rule *rule, enum saved which,
					     __u64 cfa)
{
	enum register_location location = rule_get_location(rule, which);
	__s64 offset = 8 * (__s64)rule->saved_words[which];
	if (location == LOCATION_AT_CFA)
		return cfa + offset;
	if (location == LOCATION_AT_SP)
		return regs->values[REG_SP] + offset;
	// A rule with LOCATION_AT_FP also bases its CFA on the frame pointer, which is thus loaded.
	if (location == LOCATION_AT_FP && !regs->saved_at[SAVED_FP])
		return regs->values[REG_FP] + offset;
	return SAVED_LOST;
}

STEP_INLINE void restore_saved_register(struct frame_registers *regs,
					const struct unwind_rule *rule, enum saved which, __u64 cfa)
{
	__u64 *value = &regs->values[which == SAVED_FP ? REG_FP : REG_BASE];
	enum register_location location = rule_get_location(rule, which);
	if (location == LOCATION_REGISTER)
		regs->saved_at[which] =
			read_live_register(regs, rule->saved_words[which], value) ? SAVED_LOST : 0;
	else if (location != LOCATION_SAME)
		regs->saved_at[which] = get_saved_register_address(regs, rule, which, cfa);
}

// For RULE_CFA and RULE_CFA_LOADED.
STEP_INLINE int step_by_rule(struct frame_registers *regs, struct stack_memory *memory,
			     const struct unwind_rule *rule)
{
	__u64 cfa, ra = 0;
	int r = compute_cfa(regs, memory, rule, &cfa);
	if (r)
		return r;

	if (rule_get_location(rule, SAVED_RA) == LOCATION_REGISTER) {
		if (read_live_register(regs, rule->saved_words[SAVED_RA], &ra))
			return TRUNCATED_UNSUPPORTED;
	} else {
		// Only a frame whose CFA is not SP-relative can have switched stacks.
		if (rule->cfa_reg == REG_SP && rule->kind == RULE_CFA &&
		    cfa <= regs->values[REG_SP])
			return TRUNCATED_BAD_FRAME;
		__u64 address = get_saved_register_address(regs, rule, SAVED_RA, cfa);
		if (address == SAVED_LOST)
			return TRUNCATED_UNSUPPORTED;
		if (!stack_read(memory, address, &ra))
			return TRUNCATED_STACK_READ;
	}

	restore_saved_register(regs, rule, SAVED_BASE_REGISTER, cfa);
	restore_saved_register(regs, rule, SAVED_FP, cfa);
	regs->values[REG_SP] = cfa;
	regs->pc = ra & ~regs->signature_bits;
	regs->interrupted = false;
	return regs->pc ? STEP_CALLER : STEP_ROOT;
}

STEP_INLINE int step_over_signal(struct frame_registers *regs, struct stack_memory *memory)
{
	const __u8 words[REG_COUNT] = SIGNAL_FRAME_WORDS;
	__u64 frame = regs->values[REG_SP];
	bool succeeded = true;
#ifdef __bpf__
#pragma unroll
#endif
	for (int reg = 0; reg < REG_COUNT; reg++)
		succeeded =
			succeeded && stack_read(memory, frame + 8 * words[reg], &regs->values[reg]);
	regs->pc = regs->values[REG_PC];
	regs->saved_at[SAVED_FP] = regs->saved_at[SAVED_BASE_REGISTER] = 0;
	regs->interrupted = true;
	return succeeded ? STEP_CALLER : TRUNCATED_STACK_READ;
}

// Larger frames exist, but a value this far above the stack pointer is more likely not a frame
// pointer.
#define FRAME_POINTER_REACH (1 << 20)

// For code without a rule: returns 0 if the frame pointer is plausible. If `chained`, this frame
// was itself reached by a frame pointer, so a value of 0 marks the end of the chain.
STEP_INLINE int check_frame_pointer(struct frame_registers *regs, struct stack_memory *memory,
				    bool chained)
{
	__u64 fp;
	if (read_saved_register(regs, memory, SAVED_FP, &fp))
		return TRUNCATED_NO_RULE;
	if (!fp && chained)
		return STEP_ROOT;
	return fp % 8 || fp - regs->values[REG_SP] > FRAME_POINTER_REACH ? TRUNCATED_NO_RULE : 0;
}
