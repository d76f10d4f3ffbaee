// The user stack unwinder's main loop. Each bpf_loop() iteration unwinds one frame, or a sequence
// of frames on the fast path.
#pragma once

#include "bpf/runtimes/dispatch.h"
#include "bpf/unwind/arch.h"
#include "bpf/unwind/fast_path.h"
#include "bpf/unwind/guess.h"
#include "bpf/unwind/mappings.h"
#include "bpf/unwind/rules.h"

// Greater than USER_FRAMES_MAX, because runtimes omit some frames.
#define UNWIND_ITERATIONS_MAX (4 * USER_FRAMES_MAX)

BPF_GLOBAL_FUNC int unwind_signal(struct walk *w)
{
	return w ? step_over_signal(&w->regs, &w->stack) : TRUNCATED_UNSUPPORTED;
}

// Steps from the current frame, whose rule is w->rule, to its caller.
static __always_inline int unwind_step(struct walk *w)
{
	bool chained = w->chained;
	w->chained = false;
	int r = cpu_prepare_step(w, chained);
	if (r)
		return r;
	if (w->rule.kind == RULE_NONE)
		r = guess_rule(w, chained);
	else if (w->rule.kind == RULE_CFA && unlikely(rule_needs_untracked_register(w)))
		r = guess_cfa_register(w);
	if (r)
		return r;

	switch (w->rule.kind) {
	case RULE_CFA:
	case RULE_CFA_LOADED:
		return unwind_by_rule(w);
	case RULE_SIGNAL:
		return unwind_signal(w);
	case RULE_ROOT:
		return STEP_ROOT;
	case RULE_UNSUPPORTED:
		return TRUNCATED_UNSUPPORTED;
	default:
		return runtimes_step(w);
	}
}

// Records the current frame, and steps to its caller.
BPF_GLOBAL_FUNC int unwind_frame(struct walk *w)
{
	if (!w)
		return TRUNCATED_UNSUPPORTED;

	__u64 address = frame_get_code_address(w);
	w->in_syscall = false;
	if (address - w->mapping.start >= w->mapping.size && !mapping_find(w, address))
		return w->chained ? TRUNCATED_NO_RULE : runtimes_unmapped_frame(w);

	__u32 file = w->mapping.file, state = w->mapping.state;
	__u32 file_off = address - w->mapping.start + w->mapping.file_off;
	w->rule.kind = RULE_NONE;
	if (state == TABLE_READY)
		rule_find(w, file_off);
	if (w->rule.kind == RULE_NONE && !w->regs.interrupted &&
	    cpu_is_at_signal_return(w->regs.pc))
		w->rule.kind = RULE_SIGNAL;
	if (w->rule.kind == RULE_SIGNAL && !w->regs.interrupted)
		file_off++; // the trampoline was not called: the handler returns to its first byte

	if (file == FILE_ANONYMOUS || w->mapping.descriptor.runtime) {
		int r = runtimes_frame(w, address);
		if (r != STEP_NATIVE)
			return r;
	}

	struct user_frame frame = { file, file == FILE_UNKNOWN ? 0 : file_off };
	if (file == FILE_ANONYMOUS)
		frame = make_anonymous_frame(address);
	if (!frame_push(w, frame.file, frame.file_off))
		return TRUNCATED_DEPTH;
	if (file == FILE_UNKNOWN)
		return TRUNCATED_FILE_LIMIT;
	if (w->on_new_stack)
		return STEP_ROOT;
	if (state == TABLE_OVER_BUDGET)
		return TRUNCATED_TABLE_BUDGET;
	if (state == TABLE_FAILED)
		return TRUNCATED_NO_RULE;
	if (state != TABLE_READY && state != TABLE_ABSENT)
		return TRUNCATED_TABLE_PENDING;
	return unwind_step(w);
}

static long unwind_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	int r = unwind_fast_path(w);
	w->result = r == STEP_NATIVE ? unwind_frame(w) : r;
	if (unlikely(w->result != STEP_CALLER && w->result != STEP_ROOT))
		w->result = runtimes_resume(w);
	return w->result != STEP_CALLER;
}

// Returns whether the task's user registers match its address space. During an exec they match
// until the mm is replaced, which can be detected reliably only in a task that has not called exec
// before.
static __always_inline bool has_user_stack(struct task_struct *task, bool in_kernel)
{
	if (!in_kernel)
		return true;
	if (!task->mm || task->flags & (PF_KTHREAD | PF_IO_WORKER))
		return false;
	return !BPF_CORE_READ_BITFIELD(task, in_execve) ||
	       (task->flags & PF_FORKNOEXEC && task->mm->start_code);
}

// Returns whether there is a user stack for unwind_callback() to add to w->record.
static __noinline bool unwind_begin(struct walk *w, struct task_struct *task, bool in_kernel)
{
	if (!has_user_stack(task, in_kernel))
		return false;
	w->mm = (__u64)task->mm;
	w->chained = false;
	w->mapping.size = 0;
	w->mapping_count = w->new_mapping_count = 0;
	w->stack.size = 0;
	w->regs.saved_at[SAVED_FP] = w->regs.saved_at[SAVED_BASE_REGISTER] = 0;
	w->regs.interrupted = true;
	if (!cpu_load_user_registers(w, task)) {
		w->record.truncated = TRUNCATED_FOREIGN_ABI;
		return false;
	}
	w->leaf_sp = w->regs.values[REG_SP];
	w->emulated_count = 0;
	runtimes_begin(w);
	return true;
}

static __always_inline void unwind_set_truncation(struct walk *w)
{
	if (w->result != STEP_ROOT)
		w->record.truncated = w->result == STEP_CALLER ? TRUNCATED_DEPTH : w->result;
}

static __noinline void unwind_end(struct walk *w, struct task_struct *task)
{
	runtimes_end(w, task);
	unwind_set_truncation(w);
}
