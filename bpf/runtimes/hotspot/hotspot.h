// HotSpot: unwinds interpreted frames, compiled frames and stubs, and pushes their code records.
//
// A step needs neither the JavaThread nor a frame pointer in compiled code: a pc resolves to its
// CodeBlob, which has the frame size. The VM's C++ code is unwound like any native code.
#pragma once

#include "bpf/runtimes/common/gap.h"
#include "bpf/runtimes/hotspot/continuations.h"
#include "bpf/runtimes/hotspot/frame_cache.h"

static __always_inline void hotspot_begin(struct walk *w)
{
	w->hotspot.java_return_pc = w->hotspot.entry_pc = w->hotspot.method.key = 0;
	w->hotspot.trusted_frame_count = w->hotspot.initialized = w->hotspot.chunk_end = 0;
	w->hotspot.entry_frame = HOTSPOT_NO_JAVA_FRAME;
}

// Validates `step`, the result of popping a Java frame. The caller must be generated code.
static __always_inline int hotspot_check_java_caller(struct walk *w, int step)
{
	if (step != STEP_CALLER)
		return step;
	w->hotspot.java_return_pc = w->regs.pc;
	return hotspot_is_generated(w, w->regs.pc) ? STEP_CALLER : TRUNCATED_RUNTIME;
}

static __always_inline int hotspot_pop_interpreted(struct walk *w, __u64 fp)
{
	__u64 sp = hotspot_read_slot_inline(w, fp - HOTSPOT_CALLER_SP);
	return hotspot_check_java_caller(
		w, hotspot_set_caller(w, hotspot_read_slot_inline(w, fp + 8), sp, fp));
}

static __always_inline int hotspot_unwind_interpreted(struct walk *w, __u64 fp)
{
	if (!fp)
		return TRUNCATED_RUNTIME;
	// Read the lowest slot first, because the stack window extends upwards.
	__u64 bcp = hotspot_read_slot_inline(w, fp - HOTSPOT_FRAME_BCP);
	bool found = hotspot_method_find(w, hotspot_read_slot_inline(w, fp - HOTSPOT_FRAME_METHOD));
	if (!found && will_retry_after_copy())
		return hotspot_pop_interpreted(w, fp);
	if (!found ||
	    (hotspot_is_java_call_site(w) && !hotspot_read_slot_inline(w, fp - HOTSPOT_LAST_SP)))
		return TRUNCATED_RUNTIME;

	// The bytecode pointer in the frame is updated only at calls. A register is current.
	const struct hotspot_method *m = &w->hotspot.method;
	__u64 index = w->regs.values[HOTSPOT_REG_BCP] - m->bytecodes;
	if (!w->regs.interrupted || index >= m->bytecode_size)
		index = bcp - m->bytecodes;
	if (m->bytecode_size && index >= m->bytecode_size)
		return TRUNCATED_RUNTIME;
	if ((!m->hidden || w->regs.interrupted) &&
	    !code_frame_push(w, m->serial, m->bytecode_size ? index + 1 : 0))
		return TRUNCATED_DEPTH;
	return hotspot_pop_interpreted(w, fp);
}

BPF_GLOBAL_FUNC int hotspot_unwind_interpreter(struct walk *w)
{
	if (!w)
		return TRUNCATED_RUNTIME;
	__u64 fp = hotspot_get_fp(w);
	if (!w->regs.interrupted)
		return hotspot_unwind_interpreted(w, fp);
	hotspot_code_read(w);
	if (hotspot_frame_is_current(w, fp))
		return hotspot_unwind_interpreted(w, fp);

	int r = hotspot_blob_find(w) ? hotspot_stub_push(w) : TRUNCATED_RUNTIME;
	return r ?: hotspot_check_java_caller(w, hotspot_pop_interpreter_transition(w, fp));
}

// Pushes the frames of w->hotspot.entry, and pops its fully constructed stack frame and the
// `spill_bytes` below it.
BPF_GLOBAL_FUNC int hotspot_unwind_compiled(struct walk *w, __u32 spill_bytes)
{
	if (!w)
		return TRUNCATED_RUNTIME;
	const struct hotspot_frame_entry *entry = &w->hotspot.entry;
	if (hotspot_is_java_call_site(w) && !entry->exact && !entry->native)
		return TRUNCATED_RUNTIME;
	if (!hotspot_push_frames(w))
		return TRUNCATED_DEPTH;
	if (entry->native)
		return hotspot_check_java_caller(w, hotspot_pop_by_fp(w));

	// On arm64, a step by frame pointer yields only a lower bound for the stack pointer.
	if (!CALL_PUSHES_RETURN_ADDRESS && w->chained)
		return TRUNCATED_RUNTIME;
	__u32 size = entry->frame_bytes + spill_bytes;
	if (!entry->exact && !spill_bytes)
		size += hotspot_count_pushed_bytes(w);
	return hotspot_check_java_caller(w, hotspot_pop_frame(w, size, true));
}

// A deoptimized frame returns to the deoptimization handler, and has its original pc in a slot.
static __always_inline __u64 hotspot_get_original_pc(struct walk *w)
{
	__u64 pc = w->regs.pc;
	if (pc != hotspot_get_blob_address(w, HS_DEOPT) &&
	    pc != hotspot_get_blob_address(w, HS_DEOPT_HANDLE))
		return pc;
	return hotspot_read_slot(w, w->regs.values[REG_SP] +
					    hotspot_get_blob_field(w, __s32, HS_ORIGINAL_PC));
}

// Marks w->hotspot.entry if it may lack inlined methods, as in a leaf frame or at a call of a stub.
// Returns false on failure.
static __always_inline bool hotspot_check_precision(struct walk *w)
{
	const struct hotspot_walk *h = &w->hotspot;
	return h->entry.exact || h->entry.native || h->vm.debug_non_safepoints || !h->entry.count ||
	       hotspot_mark_inexact(w);
}

static __always_inline int hotspot_unwind_compiled_caller(struct walk *w)
{
	hotspot_find_spill(w, hotspot_get_original_pc(w));
	__u64 pc = w->hotspot.spill.pc;
	const struct hotspot_blob *b = &w->hotspot.blob;
	bool read = pc - b->address < b->size && hotspot_resolve_frames(w, pc, HOTSPOT_BODY);
	if (will_retry_after_copy())
		return hotspot_pop_frame(w, b->frame_bytes, true);
	if (!read)
		return TRUNCATED_RUNTIME;
	// An inexact result may be due to a failed read, so it is not cached.
	const struct hotspot_frame_entry *entry = &w->hotspot.entry;
	if (pc == w->regs.pc && (entry->exact || entry->native) && !has_pending_page_copies())
		hotspot_cache_frames(w);
	if (!hotspot_check_precision(w))
		return TRUNCATED_RUNTIME;
	return hotspot_unwind_compiled(w, w->hotspot.spill.bytes);
}

static __always_inline enum hotspot_code_region hotspot_classify_pc(struct walk *w)
{
	const struct hotspot_blob *b = &w->hotspot.blob;
	__s16 complete = hotspot_get_blob_field(w, __s16, HS_BLOB_FRAME_COMPLETE);
	if (w->regs.pc < b->code + complete || !b->frame_bytes)
		return HOTSPOT_PROLOGUE;
	return hotspot_is_in_epilogue(w) ? HOTSPOT_EPILOGUE : HOTSPOT_BODY;
}

static __always_inline int hotspot_unwind_compiled_leaf(struct walk *w)
{
	hotspot_code_read(w);
	enum hotspot_code_region region = hotspot_classify_pc(w);
	const struct hotspot_walk *h = &w->hotspot;
	if (region == HOTSPOT_BODY)
		hotspot_find_spill(w, w->regs.pc);
	if (!hotspot_resolve_frames(w, h->spill.pc, region))
		return TRUNCATED_RUNTIME;
	if (region == HOTSPOT_BODY)
		return hotspot_check_precision(w) ? hotspot_unwind_compiled(w, h->spill.bytes)
						  : TRUNCATED_RUNTIME;
	if (!hotspot_push_frames(w))
		return TRUNCATED_DEPTH;
	if (region == HOTSPOT_PROLOGUE)
		return hotspot_check_java_caller(w, hotspot_pop_in_prologue(w));
	return hotspot_check_java_caller(w, hotspot_pop_in_epilogue(w));
}

// Pops the frame of the stub through which native code called Java code.
static __always_inline int hotspot_pop_entry_frame(struct walk *w)
{
	w->hotspot.trusted_frame_count = 0;
	return hotspot_pop_by_fp(w);
}

BPF_GLOBAL_FUNC int hotspot_unwind_stub(struct walk *w)
{
	if (!w)
		return TRUNCATED_RUNTIME;
	enum hotspot_blob_kind kind = w->hotspot.blob.kind;
	if (kind == BLOB_UPCALL && !w->regs.interrupted)
		return hotspot_pop_entry_frame(w);
	// Without .symtab, a virtual thread's return barrier is known only by its blob.
	if (kind == BLOB_CONTINUATION && hotspot_is_java_call_site(w))
		w->hotspot.trusted_frame_count = 0;
	int r = hotspot_is_java_call_site(w) ? TRUNCATED_RUNTIME : hotspot_stub_push(w);
	if (r)
		return r;

	if (kind == BLOB_UPCALL)
		return hotspot_pop_interrupted_upcall(w);
	if (kind == BLOB_TRAMPOLINE)
		return hotspot_pop_frameless(w);
	if (kind == BLOB_ADAPTER)
		return hotspot_check_java_caller(w, hotspot_pop_adapter(w));
	r = hotspot_pop_stub(w);
	// Deoptimization pushes the interpreted frames before it initializes them.
	return kind == BLOB_DEOPTIMIZATION && hotspot_is_interpreter(w, w->regs.pc)
		       ? TRUNCATED_RUNTIME
		       : r;
}

static __always_inline int hotspot_step(struct walk *w)
{
	if (hotspot_is_interpreter(w, w->regs.pc))
		return hotspot_unwind_interpreter(w);
	if (!w->regs.interrupted && hotspot_lookup_cached_frames(w))
		return hotspot_unwind_compiled(w, 0);
	if (!hotspot_blob_find(w))
		return TRUNCATED_RUNTIME;
	if (w->hotspot.blob.kind > BLOB_NATIVE)
		return hotspot_unwind_stub(w);
	return w->regs.interrupted ? hotspot_unwind_compiled_leaf(w)
				   : hotspot_unwind_compiled_caller(w);
}

// The first step in generated code can mistake a stale return address for the real one. Unwinding
// then fails before it reaches an entry frame, and only the first frame is retained.
static __always_inline int hotspot_discard_untrusted_frames(struct walk *w, int step)
{
	if (!w->hotspot.trusted_frame_count && hotspot_is_generated(w, w->regs.pc))
		w->hotspot.trusted_frame_count = w->record.user_frames;
	if (w->hotspot.trusted_frame_count && step == TRUNCATED_RUNTIME)
		w->record.user_frames = w->hotspot.trusted_frame_count;
	return step;
}

// Inlined because BPF limits the call depth to 8.
static __always_inline int hotspot_frame(struct walk *w, __u64 address)
{
	if (w->mapping.file != FILE_ANONYMOUS ||
	    (!w->hotspot.initialized && !hotspot_init_sample(w)) ||
	    !hotspot_is_generated(w, w->regs.pc))
		return STEP_NATIVE;
	if (w->regs.pc == w->hotspot.vm.call_stub_return) {
		w->hotspot.entry_frame = hotspot_get_fp(w) ?: HOTSPOT_OTHER_FRAME;
		return hotspot_pop_entry_frame(w);
	}
	w->hotspot.entry_frame = HOTSPOT_OTHER_FRAME;
	if (unlikely(w->regs.pc == w->hotspot.vm.return_barrier && !w->regs.interrupted))
		return hotspot_enter_continuation(w);
	if (unlikely(w->hotspot.chunk_end))
		hotspot_begin_chunk_step(w);
	int r = hotspot_step(w);
	if (unlikely(w->hotspot.chunk_end))
		r = hotspot_end_chunk_step(w, r);
	return hotspot_discard_untrusted_frames(w, r);
}

// Records a gap frame, and continues at the Java frame that called native code. Its anchor is in
// the JavaThread, or in the JavaCallWrapper if that code has called Java code again.
BPF_GLOBAL_FUNC int hotspot_resume(struct walk *w)
{
	if (!w || w->hotspot.entry_frame == HOTSPOT_OTHER_FRAME ||
	    (!w->hotspot.initialized && !hotspot_init_sample(w)))
		return STEP_NATIVE;
	struct hotspot_walk *h = &w->hotspot;
	__u64 anchor = h->entry_frame
			       ? user_read_word(h->entry_frame - HOTSPOT_CALL_WRAPPER) +
					 h->vm.vmstruct_fields[HS_WRAPPER_ANCHOR]
			       : hotspot_thread_find(w) + h->vm.vmstruct_fields[HS_THREAD_ANCHOR];
	h->entry_frame = HOTSPOT_OTHER_FRAME;
	__u64 sp = user_read_word(anchor);
	__u64 pc = user_read_word(anchor + HOTSPOT_ANCHOR_PC) ?: user_read_word(sp - 8);
	if (!sp || !hotspot_is_generated(w, pc) || !gap_push(w))
		return STEP_NATIVE;
	return hotspot_enter_frame(w, pc, sp, user_read_word(anchor + HOTSPOT_ANCHOR_FP));
}
