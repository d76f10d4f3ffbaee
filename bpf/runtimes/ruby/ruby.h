// CRuby's hooks in the native unwinder. They skip the frames of vm_exec_core() and of JIT code, and
// count the vm_exec() frames, which ruby_end() then replaces with Ruby frames.
#pragma once

#include "bpf/runtimes/ruby/control_frames.h"
#include "bpf/unwind/arch.h"

// Beyond this native stack depth, interpreter-internal frames between two Ruby frames are elided.
#define RUBY_ELISION_DEPTH 128

// YJIT pushes three registers on entry, and at most all the others around a call.
#define RUBY_JIT_FRAME_WORDS 32
#define RUBY_JIT_PUSH_BYTES 60
#define RUBY_COROUTINE_BYTES 1024 // upper bound on a coroutine entry function's size

// Tests the four bytes before a return address for an indirect call through a register.
#if defined(__TARGET_ARCH_x86)
#define RUBY_IS_REGISTER_CALL(bytes) (((bytes) >> 16 & 0xf8ff) == 0xd0ff)
#else
#define RUBY_IS_REGISTER_CALL(bytes) (((bytes) & 0xfffffc1f) == 0xd63f0000)
#endif

static __always_inline void ruby_begin(struct walk *w)
{
	const struct ruby_layout *l = mapping_get_layout(&w->jit);
	w->ruby = (struct ruby_walk){ .text_start = w->jit.start,
				      .text_size = w->jit.size,
				      .base = mapping_get_base(&w->jit),
				      .leaf_sp = w->regs.values[REG_SP],
				      .file = w->jit.file };
	if (l)
		w->ruby.layout = *l;
}

// Extends `range` by the next frame to be recorded, or restarts it if that frame is not adjacent.
static __always_inline void ruby_extend_frame_range(const struct walk *w,
						    struct ruby_frame_range *range)
{
	if (w->record.user_frames != range->end)
		range->start = w->record.user_frames;
	range->end = w->record.user_frames + 1;
}

// Returns whether `address` follows a call from the interpreter into JIT code. That is an indirect
// call in vm_exec() or vm_exec_core(), or before 3.3 also in a third function. After a fork the
// instruction's page may not be mapped yet, which counts as a match.
static __always_inline bool ruby_is_jit_return_address(const struct ruby_walk *rb, __u64 address)
{
	__u32 file_off = address - rb->base;
	if (address - rb->text_start >= rb->text_size ||
	    (rb->layout.version >= 33 && !function_range_contains(&rb->layout.exec, file_off) &&
	     !function_range_contains(&rb->layout.loop, file_off)))
		return false;
	__u32 call;
	return user_read(&call, sizeof(call), (void *)(address - 4)) || RUBY_IS_REGISTER_CALL(call);
}

// Sets w->rule and returns true if the interpreter called the current JIT frame. YJIT methods call
// each other within one native frame that has no frame pointer, so the stack is scanned for the
// return address. Frames do have a frame pointer on arm64, with --yjit-perf, and in ZJIT.
static __always_inline bool ruby_find_jit_rule(struct walk *w)
{
	__u64 sp = w->regs.values[REG_SP], fp = 0, word;
	read_saved_register(&w->regs, &w->stack, SAVED_FP, &fp);
	for (__u32 i = 0; i < RUBY_JIT_FRAME_WORDS; i++) {
		bool has_frame_pointer = !CALL_PUSHES_RETURN_ADDRESS || sp + 8 * i == fp;
		if (!stack_read(&w->stack, has_frame_pointer ? fp + 8 : sp + 8 * i, &word))
			return false;
		if (ruby_is_jit_return_address(&w->ruby, word & ~w->regs.signature_bits)) {
			w->rule = RULE_FRAME_POINTER;
			if (has_frame_pointer)
				return true;
			w->rule.cfa_reg = REG_SP;
			w->rule.cfa_off = 8 * (i + 1);
			rule_set_location(&w->rule, SAVED_FP, LOCATION_SAME, 0);
			return true;
		}
		if (has_frame_pointer)
			return false;
	}
	return false;
}

// In 3.1, YJIT updates ec->cfp before it initializes the new control frame. Detects that window by
// searching the preceding code for either instruction sequence that decrements ec->cfp.
static __always_inline bool ruby_jit_is_pushing_frame(struct walk *w)
{
	const __u8 *code = (void *)w->vma.words;
	user_read(w->vma.words, RUBY_JIT_PUSH_BYTES, (void *)(w->regs.pc - RUBY_JIT_PUSH_BYTES));
	__u64 last = 0;
	for (int i = 0; i < RUBY_JIT_PUSH_BYTES; i++) {
		last = last << 8 | code[i];
		if (last == 0x83ed404d896c2410 || last << 16 == 0x49836c2410400000)
			return true;
	}
	return false;
}

// Each ZJIT method has a native frame, and only the outermost is identifiable as Ruby's. The
// preceding anonymous frames are removed once it is reached.
BPF_GLOBAL_FUNC int ruby_jit_frame(struct walk *w)
{
	if (!w)
		return STEP_NATIVE;
	ruby_extend_frame_range(w, &w->ruby.jit_frames);
	if (!ruby_find_jit_rule(w))
		return STEP_NATIVE;
	if (w->regs.interrupted && !w->ruby.exec_count) {
		w->ruby.is_in_jit_code = true;
		w->ruby.is_pushing_frame =
			w->ruby.layout.version == 31 && ruby_jit_is_pushing_frame(w);
	}
	w->record.user_frames = w->ruby.jit_frames.end = w->ruby.jit_frames.start;
	w->chained = false;
	return unwind_by_rule(w);
}

// On arm64 a coroutine starts by returning into its entry function with a zero frame pointer, so
// that function appears to have a caller just before its own start. Detects that false caller.
static __always_inline bool ruby_is_past_coroutine_root(struct walk *w, __u32 file_off)
{
	__u32 callee = w->ruby.last_file_off;
	w->ruby.last_file_off = file_off;
	__u64 fp;
	return !CALL_PUSHES_RETURN_ADDRESS && callee - file_off < RUBY_COROUTINE_BYTES &&
	       !read_saved_register(&w->regs, &w->stack, SAVED_FP, &fp) && !fp;
}

static __always_inline int ruby_frame(struct walk *w, __u64 address)
{
	struct ruby_walk *rb = &w->ruby;
	if (w->mapping.file != rb->file)
		return w->mapping.file == FILE_ANONYMOUS ? ruby_jit_frame(w) : STEP_NATIVE;
	__u32 file_off = address - rb->base;
	if (ruby_is_past_coroutine_root(w, file_off))
		return STEP_ROOT;
	if (function_range_contains(&rb->layout.loop, file_off) && w->rule.kind == RULE_CFA) {
		int r = cpu_prepare_step(w, w->chained);
		w->chained = false;
		return r ?: unwind_by_rule(w);
	}

	ruby_extend_frame_range(w, &rb->internal_frames);
	if (function_range_contains(&rb->layout.exec, file_off)) {
		if (rb->exec_count++ && rb->internal_frames.start >= RUBY_ELISION_DEPTH)
			w->record.user_frames = rb->internal_frames.start;
		rb->internal_frames.start = rb->internal_frames.end = w->record.user_frames + 1;
	}
	return STEP_NATIVE;
}
