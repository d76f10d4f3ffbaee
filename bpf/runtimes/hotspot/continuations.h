// Unwinds the frames of a running virtual thread that are still on the heap.
//
// When a virtual thread resumes, the VM copies only its innermost frames to the stack, and makes
// the last of them return to a barrier. The older frames stay in a list of StackChunk objects, in
// their stack layout, except that an interpreted frame's pointers are word offsets. After them,
// unwinding continues on the carrier's stack, at the ContinuationEntry
// (src/hotspot/share/runtime/).
#pragma once

#include "bpf/runtimes/hotspot/cpu.h"
#include "bpf/runtimes/hotspot/thread.h"

// Offsets in ContinuationEntry.
#define HOTSPOT_ENTRY_PARENT 8
#define HOTSPOT_ENTRY_CONTINUATION 16

#define HOTSPOT_NESTED_CONTINUATIONS_MAX 4
#define HOTSPOT_EMPTY_CHUNKS_MAX 2

#define hotspot_read_chunk_field(w, type, id) \
	hotspot_read(type, hotspot_get_field_address(w, (w)->hotspot.chunk, id))

// Sets w->hotspot.chunk_end, and returns the stack pointer of the innermost frame of
// w->hotspot.chunk, or 0 if that is empty or unreadable.
static __always_inline __u64 hotspot_chunk_read(struct walk *w)
{
	__u64 sp = hotspot_read_chunk_field(w, __u32, HS_CHUNK_SP);
	__u64 end = w->hotspot.vm.symbol_offsets[HS_CHUNK_BOTTOM]
			    ? hotspot_read_chunk_field(w, __u32, HS_CHUNK_BOTTOM)
			    : hotspot_read_chunk_field(w, __u32, HS_CHUNK_SIZE) -
				      hotspot_read_chunk_field(w, __u32, HS_CHUNK_ARGUMENTS);
	__u64 start = hotspot_get_field_address(w, w->hotspot.chunk, HS_CHUNK_STACK);
	w->hotspot.chunk_end = end ? start + 8 * end : 0;
	return sp < end ? start + 8 * sp : 0;
}

// Steps to the innermost frame of the chunk that the field at `reference` refers to, or of its
// parents. If there is none, steps to the frame of the ContinuationEntry.
BPF_GLOBAL_FUNC int hotspot_enter_chunk(struct walk *w, __u64 reference)
{
	if (!w)
		return TRUNCATED_RUNTIME;
	struct hotspot_walk *h = &w->hotspot;
#pragma unroll
	for (int i = 0; i <= HOTSPOT_EMPTY_CHUNKS_MAX; i++) {
		h->chunk = hotspot_read_reference(w, reference, false);
		if (!h->chunk) {
			h->chunk_end = 0;
			return hotspot_enter_frame(w,
						   hotspot_read_variable(w, __u64, HS_ENTRY_RETURN),
						   h->continuation_entry, 0);
		}
		__u64 sp = hotspot_chunk_read(w);
		if (sp) {
			h->java_return_pc = hotspot_read_slot(w, sp - 8) & ~w->regs.signature_bits;
			return hotspot_set_caller(w, h->java_return_pc, sp, sp - 16);
		}
		if (!h->chunk_end)
			break;
		reference = hotspot_get_field_address(w, h->chunk, HS_CHUNK_PARENT);
	}
	return TRUNCATED_RUNTIME;
}

// Returns whether the current frame, the innermost one on the heap, is also on the stack because
// the thread is being unmounted. It is then the caller of Continuation.doYield(), whose frame has
// two words, or a frame that has called the VM.
BPF_GLOBAL_FUNC int hotspot_is_freezing(struct walk *w)
{
	if (!w)
		return false;
	__u64 thread = hotspot_thread_find(w);
	__u64 sp = hotspot_read_field(w, __u64, thread, HS_THREAD_ANCHOR);
	__u64 pc = hotspot_read_field(w, __u64, thread + HOTSPOT_ANCHOR_PC, HS_THREAD_ANCHOR);
	return sp && (w->regs.pc == (pc ?: user_read_word(sp - 8)) ||
		      w->regs.pc == (user_read_word(sp + 8) & ~w->regs.signature_bits));
}

// At the return barrier, returns the address of the field that refers to the innermost chunk, or 0.
BPF_GLOBAL_FUNC __u64 hotspot_find_tail_field(struct walk *w)
{
	if (!w)
		return 0;
	struct hotspot_walk *h = &w->hotspot;
	h->trusted_frame_count = 0;

	__u64 thread = hotspot_thread_find(w), offset = hotspot_decode_return_barrier(w);
	if (!thread || !offset)
		return 0;
	__u64 entry = user_read_word(thread + offset);
#pragma unroll
	for (int i = 0; i < HOTSPOT_NESTED_CONTINUATIONS_MAX && entry < w->regs.values[REG_SP]; i++)
		entry = user_read_word(entry + HOTSPOT_ENTRY_PARENT);
	h->continuation_entry = entry;

	__u64 continuation = user_read_word(entry + HOTSPOT_ENTRY_CONTINUATION);
	if (!continuation || continuation & hotspot_read_variable(w, __u64, HS_X_BAD_MASK))
		return 0;
	return hotspot_get_field_address(w, continuation, HS_CONTINUATION_TAIL);
}

// Steps from the return barrier to the innermost frame on the heap. It is inlined because a BPF
// call stack may have only 8 frames.
static __always_inline int hotspot_enter_continuation(struct walk *w)
{
	__u64 tail_field = hotspot_find_tail_field(w);
	int r = tail_field ? hotspot_enter_chunk(w, tail_field) : TRUNCATED_RUNTIME;
	if (r)
		return r;
	// The barrier exists only while the heap has frames.
	return w->hotspot.chunk_end && !hotspot_is_freezing(w) ? STEP_CALLER : TRUNCATED_RUNTIME;
}

// Prepares the step from a frame in a chunk: converts an interpreted frame's frame pointer.
static __always_inline int hotspot_begin_chunk_step(struct walk *w)
{
	struct hotspot_walk *h = &w->hotspot;
	__u64 link = w->regs.saved_at[SAVED_FP];
	h->chunk_sp = w->regs.values[REG_SP];
	h->chunk_fp =
		hotspot_is_interpreter(w, w->regs.pc) ? link + 8 * hotspot_read_slot(w, link) : 0;
	w->regs.values[REG_FP] = h->chunk_fp;
	w->regs.saved_at[SAVED_FP] = 0;
	return 0;
}

// Completes that step, whose result is `step`. The return address of a chunk's outermost frame is
// invalid, so the step may have failed after it has popped the frame.
static __always_inline int hotspot_end_chunk_step(struct walk *w, int step)
{
	if (w->regs.values[REG_SP] == w->hotspot.chunk_sp)
		return step ?: TRUNCATED_RUNTIME;
	const struct hotspot_walk *h = &w->hotspot;
	__u64 fp = h->chunk_fp, end = w->regs.values[REG_SP] + 16;
	if (fp) {
		w->regs.values[REG_SP] = fp + 8 * w->regs.values[REG_SP];
		end = fp + 8 * hotspot_read_slot(w, fp - HOTSPOT_FRAME_LOCALS) + 8;
	}
	return end < h->chunk_end ? step
				  : hotspot_enter_chunk(w, hotspot_get_field_address(
								   w, h->chunk, HS_CHUNK_PARENT));
}
