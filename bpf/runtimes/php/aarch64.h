// Unwinds the frames of a PHP process that have no CFI, on arm64: JIT code and fiber switches.
#pragma once

#include "bpf/runtimes/php/unwind.h"

// Offset of the link register in the area that jump_fcontext() saves: after x29, and 3 words before
// the end.
#define PHP_FIBER_LR_OFFSET 0x98

// JIT code runs in the frame of execute_ex(), and the frame pointer still points to that frame's
// record. Some JIT stubs push one more frame record.
static __always_inline int php_step_jit(struct walk *w, const struct php_layout *l)
{
	w->rule = RULE_FRAME_POINTER;
	w->chained = true;
	int r = unwind_by_rule(w);
	if (r == STEP_CALLER && w->regs.pc - w->mapping.start < w->mapping.size)
		r = unwind_by_rule(w);
	return r == STEP_CALLER && php_is_loop_caller(w, l, w->regs.pc) ? r : TRUNCATED_RUNTIME;
}

// The native unwinder handles PCRE2 JIT code through its frame pointer.
static __always_inline int php_step_regex(struct walk *w)
{
	return STEP_NATIVE;
}

// Continues unwinding in the suspended fiber context whose registers are saved at `saved`.
static __always_inline int php_step_to_context(struct walk *w, const struct php_layout *l,
					       __u64 saved)
{
	__u64 slot = saved + PHP_FIBER_LR_OFFSET;
	return php_is_fiber_switch(w, l, php_read_stack_word(w, slot))
		       ? php_step_to_return_address(w, slot, 1, 3)
		       : TRUNCATED_RUNTIME;
}
