// V8's registers and frameless code on arm64.
//
// Frameless code has its return address in the link register. In code with a frame, that register
// is stale, and the next instruction that uses it shows which is the case.
#pragma once

#include "bpf/unwind/emulator_aarch64.h"

#define V8_REG_FUNCTION 1
#define V8_REG_OFFSET 19
#define V8_REG_BYTECODE 20

// Bytes from the frame pointer of an entry frame down to the previous c_entry_fp.
#define V8_ENTRY_FRAME_EXIT_FP 24

// Baseline code starts by building a frame record, with up to this many instructions.
#define V8_BASELINE_RECORD_INSTRUCTIONS 4

static __always_inline __u64 v8_get_link(const struct walk *w)
{
	return w->regs.values[REG_LINK] & ~w->regs.signature_bits;
}

// Returns the enum v8_frame_owner of an interrupted frame, from about `instruction_count`
// instructions.
static __always_inline int v8_find_frame_owner(struct walk *w, __u32 instruction_count)
{
	const __u64 stop_mask = STOP_AT_LINK_STORE | A64_BIT(REG_FP) | A64_BIT(REG_LINK);
	if (emulate_range(w, w->regs.pc, 0, ~0ULL, stop_mask, instruction_count) ==
	    EMULATION_UNFINISHED)
		return V8_OWNER_UNKNOWN;
	if (!emulator_link_is_unchanged(&w->emulator))
		return V8_OWNER_LEAF;
	w->v8.return_address = v8_get_link(w);
	return V8_OWNER_CALLER;
}

// Returns whether `offset` in baseline code is before its frame record is complete.
static __always_inline bool v8_is_in_baseline_prologue(struct walk *w, __u64 offset)
{
	return w->regs.interrupted && offset < 4 * V8_BASELINE_RECORD_INSTRUCTIONS &&
	       v8_find_frame_owner(w, V8_BASELINE_RECORD_INSTRUCTIONS) == V8_OWNER_CALLER;
}

// Returns false if the link register is saved in the current frame record.
static __always_inline bool v8_may_be_frameless(struct walk *w)
{
	return (user_read_word(w->regs.values[REG_FP] + 8) & ~w->regs.signature_bits) !=
	       v8_get_link(w);
}

// Unwinds code that has no JavaScript frame of its own. Returns false if its return address is
// unknown.
static __always_inline bool v8_step_frameless(struct walk *w, bool only_to_jit_code)
{
	if (!w->regs.interrupted) {
		// Baseline code has only a frame record when it calls the builtin that adds the
		// rest.
		w->rule = RULE_FRAME_POINTER;
		return !only_to_jit_code && w->regs.values[REG_FP] == w->regs.values[REG_SP] &&
		       unwind_by_rule(w) == STEP_CALLER;
	}
	const struct vma *vma = &w->vma.found;
	__u64 link = v8_get_link(w);
	if (!vma_find(&w->vma, w->mm, link - 1) || !(vma->flags & VM_EXEC) ||
	    (only_to_jit_code && vma->file))
		return false;
	if (!w->v8.return_address) {
		int owner = v8_find_frame_owner(w, V8_FRAMELESS_INSTRUCTIONS);
		if (owner == V8_OWNER_LEAF ||
		    (owner == V8_OWNER_UNKNOWN && !v8_may_be_frameless(w)))
			return false;
	}
	// The stack pointer is a lower bound of the caller's.
	w->regs.pc = link;
	w->regs.interrupted = false;
	w->chained = true;
	return true;
}
