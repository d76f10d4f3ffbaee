// When native unwinding fails, a runtime that has its own frame list can still supply the outer
// frames. A gap frame separates them from the frames that were unwound, and the sample stays marked
// as truncated. The gap is the code record of a native symbol, so every reader displays it.
#pragma once

#include "bpf/arch/cpu.h"
#include "bpf/runtimes/common/code_records.h"

static const union {
	char text[16];
	__u64 words[2];
} GAP_FRAME_NAME = { "[unwinding gap]" };

// Returns whether `result` is a failure of native unwinding, after which a runtime may resume.
static __always_inline bool is_native_failure(__u32 result)
{
	return result != STEP_CALLER && result != STEP_ROOT && result != TRUNCATED_DEPTH &&
	       result != TRUNCATED_RUNTIME;
}

// Records a gap frame, and marks the sample with w->result. Returns false if no frame may follow.
BPF_GLOBAL_FUNC int gap_push(struct walk *w)
{
	if (!w)
		return false;
	__u64 key = hash_word(settings.hash_seed, GAP_FRAME_NAME.words[0]);
	__u64 serial = code_record_lookup(key);
	if (!serial) {
		code_begin(w, FRAME_NATIVE);
		code_put(w, GAP_FRAME_NAME.words[0], 8);
		code_put(w, GAP_FRAME_NAME.words[1], 8);
		serial = code_send(w, key);
	}
	w->record.truncated = w->result;
	// A pass that will be repeated continues, to request the pages of the outer frames.
	return serial ? code_frame_push(w, serial, 0) : will_retry_after_copy();
}

// Makes the unwinder continue in the frame that returns to `pc`. Returns STEP_CALLER.
static __always_inline int gap_continue_at(struct walk *w, __u64 pc, __u64 sp, __u64 fp)
{
	w->regs.pc = pc;
	w->regs.values[REG_SP] = sp;
	w->regs.values[REG_FP] = fp;
	w->regs.saved_at[SAVED_FP] = 0;
	w->regs.saved_at[SAVED_BASE_REGISTER] = SAVED_LOST;
	w->regs.interrupted = w->chained = false;
	return STEP_CALLER;
}

// Returns the end of the stack that contains `sp`, or 0. A thread's TCB is at the end of its stack,
// whose VMA can have been merged with the next one.
static __always_inline __u64 stack_find_end(struct walk *w, __u64 sp)
{
	if (!vma_find(&w->vma, w->mm, sp))
		return 0;
	__u64 thread = cpu_get_thread_pointer();
	return thread > sp && thread < w->vma.found.end ? thread : w->vma.found.end;
}

// Returns whether `address` is in the current frame or one of its callers.
static __always_inline int stack_contains(struct walk *w, __u64 address)
{
	return address >= w->regs.values[REG_SP] &&
	       address < stack_find_end(w, w->regs.values[REG_SP]);
}
