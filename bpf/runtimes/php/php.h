// PHP's hooks in the native unwinder. They count the execute_ex() frames, which php_end() then
// replaces with PHP frames.
#pragma once

#include "bpf/runtimes/php/call_frames.h"
#if defined(__TARGET_ARCH_x86)
#include "bpf/runtimes/php/x86_64.h"
#else
#include "bpf/runtimes/php/aarch64.h"
#endif

#define PHP_GLOBALS_BAILOUT_OFFSET 416 // EG(bailout), in all supported versions

static __always_inline void php_begin(struct walk *w)
{
	w->php.base = mapping_get_base(&w->jit);
	w->php.file = w->jit.file;
	w->php.table_offset = w->jit.table_offset;
	w->php.stack_pointer = w->regs.values[REG_SP];
	w->php.loop_count = 0;
	w->php.fiber = 0;
	w->php.has_gap = w->php.may_have_empty_loop = w->php.may_have_extra_range = false;
}

// Must be called before the execute_ex() frame is recorded.
static __always_inline void php_count_loop(struct walk *w)
{
	if (!w->php.loop_count++)
		w->php.first_loop_index = w->record.user_frames;
	w->php.loop_caller_index = w->record.user_frames + 1;
}

// Called for the other frames beyond the innermost loop. A returning callback unlinks its call
// frame before it releases its variables. A call frame is linked before its loop starts, and
// meanwhile an observer or the iterator of a `yield from` can run.
static __always_inline void php_classify_outer_frame(struct walk *w, const struct php_layout *l,
						     __u64 address)
{
	struct php_walk *p = &w->php;
	for (int i = 0; i < PHP_RELEASE_FUNCTIONS; i++)
		p->may_have_empty_loop |=
			function_range_contains(&l->release_functions[i], address - p->base);
	if (w->record.user_frames != p->loop_caller_index)
		p->may_have_extra_range |= php_is_loop_caller(w, l, address);
}

// Unwinds from the root of a fiber's stack to the code that started or resumed the fiber.
BPF_GLOBAL_FUNC int php_step_fiber(struct walk *w, const struct php_layout *l)
{
	if (!w || !l)
		return TRUNCATED_RUNTIME;
	struct php_walk *p = &w->php;
	__u64 fiber = p->fiber
			      ?: user_read_word(php_get_executor_globals(p, l) +
						l->offsets.globals_fiber);
	// During a switch, EG(current_fiber_context) does not own the stack that is in use.
	__u64 stack = user_read_word(fiber + l->offsets.fiber_stack);
	if (w->regs.values[REG_SP] - user_read_word(stack) > user_read_word(stack + 8))
		return TRUNCATED_RUNTIME;
	p->fiber = user_read_word(fiber + l->offsets.fiber_caller);
	return php_step_to_context(w, l, user_read_word(p->fiber));
}

// Records a gap frame, after which php_end() adds the remaining call frames. The executor's globals
// belong to the thread whose stack has the jmp_buf of the innermost zend_try.
BPF_GLOBAL_FUNC int php_resume(struct walk *w)
{
	const struct php_layout *l = w ? mapping_get_layout(&w->jit) : NULL;
	if (!l)
		return STEP_NATIVE;
	struct php_walk *p = &w->php;
	if (!p->loop_count) {
		__u64 globals = php_get_executor_globals(p, l);
		if (!stack_contains(w, user_read_word(globals + PHP_GLOBALS_BAILOUT_OFFSET)))
			return STEP_NATIVE;
		p->first_loop_index = w->record.user_frames;
		p->range_start_index = w->record.user_frames + 1;
		p->loop_file_off = p->loop_in_jit = 0;
	}
	p->has_gap = gap_push(w);
	return w->result;
}

static __always_inline int php_frame(struct walk *w, __u64 address)
{
	const struct php_layout *l = mapping_get_layout(&w->jit);
	if (!l || w->jit.file != w->php.file)
		return STEP_NATIVE;
	__u64 file_off = address - w->php.base;
	if (php_is_in_loop(l, file_off))
		php_count_loop(w);
	else if (w->php.loop_count)
		php_classify_outer_frame(w, l, address);
	if (function_range_contains(&l->fiber_start, file_off))
		return php_step_fiber(w, l);
	if (w->mapping.file != FILE_ANONYMOUS)
		return STEP_NATIVE;
	if (!w->mapping.is_shared)
		return php_step_regex(w);
	php_count_loop(w);
	return frame_push(w, PHP_JIT_LOOP_FRAME.file, PHP_JIT_LOOP_FRAME.file_off)
		       ? php_step_jit(w, l)
		       : TRUNCATED_DEPTH;
}
