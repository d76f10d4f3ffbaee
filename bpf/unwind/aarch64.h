// The arm64 part of user stack unwinding.
#pragma once

#include "bpf/abi/aarch64/decode.h"
#include "bpf/arch/cpu.h"
#include "bpf/unwind/clone.h"

#define PSTATE_32_BIT 0x10
#define INSTRUCTION_SVC 0xd4000001
#define SYS_RT_SIGRETURN 139
#define INSTRUCTION_MOV_SIGRETURN (0xd2800008 | SYS_RT_SIGRETURN << 5)

struct mm_struct___arm64 {
	unsigned long task_size;
} __attribute__((preserve_access_index));

struct pt_regs___arm64 {
	__u64 orig_x0;
	int syscallno; // -1 outside a system call
} __attribute__((preserve_access_index));

static __always_inline __u32 cpu_read_instruction(__u64 address)
{
	__u32 code = 0;
	user_read(&code, sizeof(code), (void *)address);
	return code;
}

// Loads the user-space registers of `task` into w->regs. Returns false for a 32-bit task.
static __always_inline bool cpu_load_user_registers(struct walk *w, struct task_struct *task)
{
	struct saved_registers *r = (void *)bpf_task_pt_regs(task);
	w->user_regs = (__u64)r;
	__u64 pstate = 0;
	bpf_probe_read_kernel(w->regs.values, sizeof(w->regs.values), r->values);
	bpf_probe_read_kernel(&pstate, sizeof(pstate), &r->pstate);
	w->regs.pc = w->regs.values[REG_PC];

	// Pointer authentication puts its signature in the bits above the address space.
	struct mm_struct___arm64 *mm = (void *)w->mm;
	w->regs.signature_bits = -BPF_CORE_READ(mm, task_size);

	// An exec or a system call restart moves the pc away from the instruction after the SVC.
	struct pt_regs___arm64 *call = (void *)r;
	int number = BPF_CORE_READ(call, syscallno);
	w->in_syscall = number >= 0 && cpu_read_instruction(w->regs.pc - 4) == INSTRUCTION_SVC;
	w->on_new_stack =
		w->in_syscall && !w->regs.values[0] &&
		clone_has_new_stack(task, number, BPF_CORE_READ(call, orig_x0), w->regs.values[1]);
	return !(pstate & PSTATE_32_BIT);
}

// Returns whether `pc` is at `mov x8, #SYS_rt_sigreturn; svc #0`, for which the vDSO has no CFI.
static __always_inline bool cpu_is_at_signal_return(__u64 pc)
{
	return cpu_read_instruction(pc) == INSTRUCTION_MOV_SIGRETURN &&
	       cpu_read_instruction(pc + 4) == INSTRUCTION_SVC;
}

static __always_inline bool cpu_is_signal_trampoline(__u64 pc)
{
	return cpu_is_at_signal_return(pc);
}

// `code` is the 8 bytes before an address.
static __always_inline bool cpu_ends_with_call(__u64 code)
{
	return a64_is_call(code >> 32);
}

// Returns whether `pc` is at the code that the first function of a thread or a fiber returns to, in
// a library that does not mark it as a root in its CFI.
static __always_inline bool cpu_is_at_stack_root(__u64 pc)
{
	__u64 code = user_read_word(pc);
	// musl's __clone: mov x8, #SYS_exit; svc #0
	if (code == ((__u64)INSTRUCTION_SVC << 32 | 0xd2800ba8))
		return true;
	// glibc's __startcontext: mov x0, x19; cbnz x0, setcontext
	// Boost's make_fcontext: mov x0, #0; bl _exit
	bool matches = (code & 0xff00001fffffffff) == 0xb5000000aa1303e0 ||
		       (code & 0xfc000000ffffffff) == 0x94000000d2800000;
	return matches && !cpu_ends_with_call(user_read_word(pc - 8));
}

// For an interrupted frame without a rule. After a callee returns, the link register points into
// the function itself. If it points into another mapping, it therefore still holds this frame's
// return address.
static __always_inline bool cpu_caller_is_only_in_link_register(struct walk *w)
{
	__u64 link = w->regs.values[REG_LINK], fp, recorded;
	if ((link & ~w->regs.signature_bits) - w->mapping.start < w->mapping.size)
		return false;
	return read_saved_register(&w->regs, &w->stack, SAVED_FP, &fp) ||
	       !stack_read(&w->stack, fp + 8, &recorded) ||
	       (recorded ^ link) & ~w->regs.signature_bits;
}

// A frame record can be anywhere in its frame, so a frame pointer step yields only a lower bound
// for the stack pointer. The current rule has the offset of this frame's record, from which the
// exact value follows.
static __always_inline bool cpu_recover_stack_pointer(struct walk *w)
{
	const struct unwind_rule *rule = &w->rule;
	__u64 fp;
	if (rule_get_location(rule, SAVED_FP) != LOCATION_AT_CFA ||
	    read_saved_register(&w->regs, &w->stack, SAVED_FP, &fp))
		return false;
	__u64 sp = fp - 8 * (__s64)rule->saved_words[SAVED_FP] - rule->cfa_off;
	if (sp - w->regs.values[REG_SP] > FRAME_POINTER_REACH)
		return false;
	w->regs.values[REG_SP] = sp;
	return true;
}

// Sets the rule of a frame that was interrupted in the vDSO's signal trampoline. Once rt_sigreturn
// has begun to restore the registers, the stack pointer is unreliable.
static __always_inline void cpu_find_trampoline_rule(struct walk *w)
{
	__u64 pc = w->regs.pc;
	if (cpu_is_at_signal_return(pc) || cpu_is_at_signal_return(pc - 4))
		w->rule.kind = RULE_SIGNAL;
	else if (cpu_is_at_signal_return(pc - 8))
		w->rule.kind =
			w->regs.values[8] == SYS_RT_SIGRETURN ? RULE_SIGNAL : RULE_UNSUPPORTED;
}

// Called before each step. `chained`: the current frame was reached by a frame pointer.
BPF_GLOBAL_FUNC int cpu_prepare_step(struct walk *w, bool chained)
{
	if (!w)
		return TRUNCATED_UNSUPPORTED;
	if (w->regs.interrupted && w->mapping.file == FILE_VDSO)
		cpu_find_trampoline_rule(w);
	// The rule before a fiber's first return address is that of an unrelated return
	// instruction.
	if (!w->regs.interrupted && rule_get_location(&w->rule, SAVED_RA) == LOCATION_REGISTER &&
	    cpu_is_at_stack_root(w->regs.pc))
		w->rule.kind = RULE_NONE;
	__u8 kind = w->rule.kind;
	if (kind == RULE_NONE && w->regs.interrupted && cpu_caller_is_only_in_link_register(w)) {
		w->rule = RULE_AT_CALL;
		w->chained = true;
	}
	bool needs_sp = (kind == RULE_CFA || kind >= RULE_RUNTIME) && w->rule.cfa_reg == REG_SP;
	return chained && needs_sp && !cpu_recover_stack_pointer(w) ? TRUNCATED_NO_RULE : 0;
}
