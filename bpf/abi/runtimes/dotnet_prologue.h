// Converts .NET's unwind data to an unwind rule. BPF uses it for JIT-compiled code, and the
// examiner for ReadyToRun code.
//
// On x86-64 the data is Windows' UNWIND_INFO (coreclr's inc/win64unwind.h): a 4-byte header, and
// unwind codes that describe the prologue's instructions in reverse order.
#pragma once

#include "bpf/abi/runtimes/dotnet.h"

enum {
	UWOP_PUSH_NONVOL = 0,
	UWOP_ALLOC_LARGE = 1,
	UWOP_ALLOC_SMALL = 2,
	UWOP_SET_FPREG = 3,
	UWOP_SAVE_NONVOL = 4,
	UWOP_SAVE_NONVOL_FAR = 5,
	UWOP_SET_FPREG_LARGE = 11,
};

#define DOTNET_RBP 5 // the register number in instruction encodings

// Returns the number of 2-byte slots after `header`.
static inline __u32 dotnet_get_slot_count(__u32 header)
{
	return header >> 16 & 0xff;
}

static inline struct dotnet_prologue dotnet_prologue_init(__u32 header, __u32 pc_offset)
{
	// Version 1, without UNW_FLAG_CHAININFO.
	_Bool is_supported =
		(header & 0x27) == 1 && dotnet_get_slot_count(header) <= DOTNET_CODES_MAX;
	return (struct dotnet_prologue){ header, pc_offset, .is_unsupported = !is_supported };
}

// Applies the unwind code in the low bytes of `slots` if its instruction has executed. Returns the
// number of slots that the code occupies.
static inline __attribute__((always_inline)) __u32
dotnet_apply_unwind_code(struct dotnet_prologue *p, __u64 slots)
{
	__u32 operation = slots >> 8 & 15, info = slots >> 12 & 15, operand = slots >> 16;
	__u32 slot_count = 1;
	if (operation == UWOP_ALLOC_LARGE)
		slot_count = info ? 3 : 2;
	else if (operation == UWOP_SAVE_NONVOL)
		slot_count = 2;
	else if (operation == UWOP_SAVE_NONVOL_FAR || operation == UWOP_SET_FPREG_LARGE)
		slot_count = 3;
	if ((__u8)slots > p->pc_offset)
		return slot_count;

	__u32 stack_offset = p->stack_offset;
	if (operation == UWOP_PUSH_NONVOL) {
		if (info == DOTNET_RBP) {
			p->fp_saved = 1;
			p->saved_fp_offset = stack_offset;
		}
		stack_offset += 8;
	} else if (operation == UWOP_ALLOC_SMALL) {
		stack_offset += 8 * (info + 1);
	} else if (operation == UWOP_ALLOC_LARGE) {
		stack_offset += info ? operand : 8 * (__u16)operand;
	} else if (operation == UWOP_SET_FPREG || operation == UWOP_SET_FPREG_LARGE) {
		p->is_fp_based = 1;
		p->is_unsupported |= (p->header >> 24 & 15) != DOTNET_RBP;
		stack_offset = -16 * (operation == UWOP_SET_FPREG ? p->header >> 28 : operand);
	} else { // it saves a register, which matters only if that is the frame pointer
		p->is_unsupported |= slot_count == 1 || info == DOTNET_RBP;
	}
	p->stack_offset = stack_offset;
	return slot_count;
}

static inline struct unwind_rule dotnet_make_rule(const struct dotnet_prologue *p, __u8 kind)
{
	if (p->is_unsupported)
		return (struct unwind_rule){ .kind = RULE_UNSUPPORTED };
	struct unwind_rule rule = RULE_FRAME_POINTER;
	rule.kind = kind;
	rule.cfa_reg = p->is_fp_based ? REG_FP : REG_SP;
	rule.cfa_off = (__u32)p->stack_offset + 8;
	__s32 fp_off = (__u32)p->saved_fp_offset - rule.cfa_off;
	rule_set_location(&rule, SAVED_FP, p->fp_saved ? LOCATION_AT_CFA : LOCATION_SAME,
			  p->fp_saved ? fp_off >> 3 : 0);
	return rule;
}
