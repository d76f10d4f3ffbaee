// The parts of HotSpot's stack frames that are the same on each CPU, and the steps over them.
#pragma once

#include "bpf/runtimes/hotspot/vm.h"

// An interpreted frame's slots, in bytes below its frame pointer.
#define HOTSPOT_CALLER_SP 8
#define HOTSPOT_LAST_SP 16 // set only during a call of a Java method
#define HOTSPOT_FRAME_METHOD 24

#define HOTSPOT_LOCALS_BYTES_MAX (8 * 65536 + 4096)

// JavaFrameAnchor has the stack pointer of the last Java frame, and then these.
#define HOTSPOT_ANCHOR_PC 8
#define HOTSPOT_ANCHOR_FP 16

static __always_inline bool hotspot_is_in_libjvm(const struct walk *w, __u64 pc)
{
	return pc - mapping_get_base(&w->jit) < w->hotspot.vm.image_size;
}

static __always_inline void hotspot_code_read(struct walk *w)
{
	user_read(w->hotspot.code, sizeof(w->hotspot.code),
		  (void *)(w->regs.pc - HOTSPOT_BYTES_BEFORE_PC));
}

// Returns `size` bytes of code, at most 4, at `offset` from the pc.
static __always_inline __u32 hotspot_get_code(const struct walk *w, int offset, int size)
{
	const __u32 *bytes = (const void *)&w->hotspot.code[HOTSPOT_BYTES_BEFORE_PC + offset];
	return size == 4 ? *bytes : *bytes & ((1u << 8 * size) - 1);
}

// ---- Unwind steps

// Returns the stack word at `address`, or 0 if it is unreadable.
static __always_inline __u64 hotspot_read_slot_inline(struct walk *w, __u64 address)
{
	__u64 word = 0;
	return stack_read(&w->stack, address, &word) ? word : 0;
}

// A global function, so that it is verified once for its many callers on cold paths.
BPF_GLOBAL_FUNC __u64 hotspot_read_slot(struct walk *w, __u64 address)
{
	return w ? hotspot_read_slot_inline(w, address) : 0;
}

// Returns the frame pointer if it is within FRAME_POINTER_REACH above the stack pointer, or else 0.
BPF_GLOBAL_FUNC __u64 hotspot_get_fp(struct walk *w)
{
	__u64 fp = 0;
	if (!w || read_saved_register(&w->regs, &w->stack, SAVED_FP, &fp))
		return 0;
	return fp - w->regs.values[REG_SP] < FRAME_POINTER_REACH ? fp : 0;
}

// `fp_address` is where the caller's frame pointer is saved, or 0 if it is still in the register.
static __always_inline int hotspot_set_caller(struct walk *w, __u64 pc, __u64 sp, __u64 fp_address)
{
	if (fp_address)
		w->regs.saved_at[SAVED_FP] = fp_address;
	w->regs.saved_at[SAVED_BASE_REGISTER] = SAVED_LOST;
	w->regs.values[REG_SP] = sp;
	w->regs.pc = pc & ~w->regs.signature_bits;
	w->regs.interrupted = w->chained = false;
	return pc ? STEP_CALLER : TRUNCATED_RUNTIME;
}

// Pops a frame of `size` bytes, including the return address. If `fp_saved` is set, the caller's
// frame pointer is in the slot below the return address.
BPF_GLOBAL_FUNC int hotspot_pop_frame(struct walk *w, __u64 size, int fp_saved)
{
	if (!w || !size)
		return TRUNCATED_RUNTIME;
	__u64 sp = w->regs.values[REG_SP] + size;
	return hotspot_set_caller(w, hotspot_read_slot_inline(w, sp - 8), sp,
				  fp_saved ? sp - 16 : 0);
}

static __always_inline int hotspot_pop_by_fp(struct walk *w)
{
	__u64 fp = hotspot_get_fp(w);
	return hotspot_pop_frame(w, fp ? fp + 16 - w->regs.values[REG_SP] : 0, true);
}

// Steps to a frame that the VM has recorded. If `fp` is 0, the frame's blob determines it.
BPF_GLOBAL_FUNC int hotspot_enter_frame(struct walk *w, __u64 pc, __u64 sp, __u64 fp)
{
	if (!w || hotspot_set_caller(w, pc, sp, 0) || !hotspot_blob_find(w))
		return TRUNCATED_RUNTIME;
	w->regs.values[REG_FP] = fp ?: sp + w->hotspot.blob.frame_bytes - 16;
	w->regs.saved_at[SAVED_FP] = w->hotspot.java_return_pc = 0;
	return STEP_CALLER;
}

// Returns whether the last step popped a Java frame. If so, the pc must follow a call to a Java
// method, or that step was wrong.
static __always_inline bool hotspot_is_java_call_site(const struct walk *w)
{
	return w->regs.pc == w->hotspot.java_return_pc && !w->regs.interrupted;
}
