// V8's registers and frameless code on x86-64.
#pragma once

#include "bpf/unwind/emulator_x86_64.h"

#define V8_REG_FUNCTION REG_DI
#define V8_REG_OFFSET (REG_8 + 1)
#define V8_REG_BYTECODE (REG_8 + 4)

// Bytes from the frame pointer of an entry frame down to the previous c_entry_fp.
#define V8_ENTRY_FRAME_EXIT_FP 64

static __always_inline bool v8_is_code_address(struct walk *w, __u64 word, bool only_jit_code)
{
	const struct vma *vma = &w->vma.found;
	return (__u32)word && vma_find(&w->vma, w->mm, word - 1) && vma->flags & VM_EXEC &&
	       !(only_jit_code && vma->file);
}

// Unwinds frameless code to the return address that v8_find_frame_owner() has found, or else to the
// one at the top of the stack. Returns false if there is none.
BPF_GLOBAL_FUNC int v8_step_frameless(struct walk *w, bool only_to_jit_code)
{
	if (!w)
		return false;
	__u64 sp = w->regs.values[REG_SP], fp = w->regs.values[REG_FP], word = 0;
	if (w->v8.return_address) {
		word = w->v8.return_address;
		sp = w->v8.return_slot;
	} else if (stack_read(&w->stack, sp, &word) && word == fp) { // the prologue has pushed rbp
		sp += 8;
		if (!stack_read(&w->stack, sp, &word))
			return false;
	}
	if (sp >= fp || !v8_is_code_address(w, word, only_to_jit_code))
		return false;
	w->regs.values[REG_SP] = sp + 8;
	w->regs.pc = word;
	w->regs.interrupted = false;
	return true;
}

// Returns whether the code can be frameless, judging only by the top of the stack.
static __always_inline bool v8_may_be_frameless(struct walk *w)
{
	return v8_is_code_address(w, user_read_word(w->regs.values[REG_SP]), false);
}

// ---- The owner of the frame pointer
//
// The stack does not show whether the sampled code has a frame, because the unused slots of a frame
// hold stale return addresses. The next instruction that builds, needs or removes a frame does.
// The native emulator's search is longer, and relies on a stack alignment that V8's code lacks.

struct v8_owner_search {
	struct v8_walk *v8;
	struct emulator *emulator;
};

// Returns the enum v8_frame_owner that the current instruction implies. `follows_add`: the previous
// instruction was an addition of two registers, as before a jump through a table.
static __always_inline int v8_classify_instruction(struct emulator *e, bool follows_add)
{
	const struct decoded *in = &e->instruction;
	__u32 code = in->rex << 16 | in->opcode << 8 | in->modrm, operation = in->modrm >> 3 & 7;
	if (code == 0x4889e5 || code == 0x488bec) { // mov %rsp, %rbp
		e->path.values[GPR_SP] += 8;
		return V8_OWNER_CALLER;
	}
	// push %rbp, ret, or a tail call
	if (code == 0x5500 || (in->opcode | 1) == 0xc3 ||
	    (in->opcode == 0xff && operation == 4 &&
	     (in->modrm >= 0xc0 ? !follows_add : in->base != DECODE_NO_BASE)))
		return V8_OWNER_CALLER;
	// pop %rbp, leave, mov (%rbp), %rbp, or a call
	if (code == 0x5d00 || code == 0xc900 || code == 0x488b6d || in->opcode == 0xe8 ||
	    (in->opcode == 0xff && operation == 2))
		return V8_OWNER_LEAF;
	return V8_OWNER_UNKNOWN;
}

// Emulates the changes of the stack pointer, and the moves of a return address through a register.
// Returns an enum emulator_action.
static __always_inline int v8_emulate_instruction(struct emulator *e)
{
	const struct decoded *in = &e->instruction;
	__u64 opcode = in->opcode, reg = (opcode & 7) | (in->rex & 1) << 3;
	__u32 code = in->rex << 16 | opcode << 8 | in->modrm;
	switch (opcode) {
	case 0x50 ... 0x57:
		return emulate_push(e, emulator_get_register(e, reg) ?: 1);
	case 0x58 ... 0x5f: {
		__u64 pushed = e->path.pushed_value;
		e->path.pushed_value = 0;
		emulate_pop(e, reg);
		return pushed ? emulator_set_register(e, reg, pushed, ORIGIN_OTHER) : 0;
	}
	case 0x70 ... 0x7f:
	case OPCODE_0F + 0x80 ... OPCODE_0F + 0x8f:
	case 0xe9:
	case 0xeb:
		return emulate_branch(e, e->path.pc + in->immediate, (opcode | 2) != 0xeb);
	case 0xcc:
		return EMULATOR_BACKTRACK;
	case 0x68:
	case 0x6a:
		return emulate_push(e, 1);
	case 0xff:
		if ((in->modrm & 0x38) == 6 << 3)
			return emulate_push(e, 1);
		return (in->modrm & 0x38) == 4 << 3 ? EMULATOR_BACKTRACK : EMULATOR_CONTINUE;
	}
	if ((code | 0x200) != 0x4883ec &&
	    (code | 0x200) != 0x4883c4) // neither add $n, %rsp nor sub $n, %rsp
		return EMULATOR_CONTINUE;
	e->path.pushed_value = 0;
	return emulator_copy_register(e, GPR_SP, GPR_SP,
				      in->modrm == 0xec ? -in->immediate : in->immediate);
}

static long v8_owner_callback(__u32 index, struct v8_owner_search *s)
{
	struct emulator *e = s->emulator;
	bool follows_add = index && (e->instruction.opcode | 2) == 3;
	emulator_fetch(e);
	s->v8->frame_owner = v8_classify_instruction(e, follows_add);
	if (s->v8->frame_owner != V8_OWNER_UNKNOWN)
		return 1;
	return v8_emulate_instruction(e) == EMULATOR_BACKTRACK && !emulator_backtrack(e);
}

// Returns the enum v8_frame_owner of an interrupted frame, from at most `instruction_count`
// instructions. For V8_OWNER_CALLER, also finds the return address for v8_step_frameless().
BPF_GLOBAL_FUNC int v8_find_frame_owner(struct walk *w, __u32 instruction_count)
{
	struct emulator *e = w ? emulators_get(w->context) : NULL;
	if (!e)
		return V8_OWNER_UNKNOWN;
	struct v8_walk *v = &w->v8;
	emulator_begin(e, w);
	bpf_loop(instruction_count, v8_owner_callback, &(struct v8_owner_search){ v, e }, 0);
	if (v->frame_owner != V8_OWNER_CALLER)
		return v->frame_owner;
	__u64 sp = e->path.values[GPR_SP];
	v->return_address = e->path.pushed_value ?: user_read_word(sp);
	v->return_slot = sp;
	return V8_OWNER_CALLER;
}
