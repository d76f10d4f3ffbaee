// Architecture-independent helpers for unwinding through PHP's JIT code and fibers.
#pragma once

#include "bpf/unwind/context.h"

// Returns 0 if `address` is unreadable.
static __always_inline __u64 php_read_stack_word(struct walk *w, __u64 address)
{
	__u64 word;
	return stack_read(&w->stack, address, &word) ? word : 0;
}

// Unwinds to the return address stored at `slot`. The caller's frame pointer is saved
// `fp_words_below` words below `slot`, and its stack pointer is `sp_words_above` words above.
static __always_inline int php_step_to_return_address(struct walk *w, __u64 slot,
						      __u64 fp_words_below, __u64 sp_words_above)
{
	w->regs.pc = php_read_stack_word(w, slot);
	w->regs.values[REG_SP] = slot + 8 * sp_words_above;
	w->regs.saved_at[SAVED_FP] = slot - 8 * fp_words_below;
	w->regs.saved_at[SAVED_BASE_REGISTER] = SAVED_LOST;
	w->regs.interrupted = w->chained = false;
	return STEP_CALLER;
}

static __always_inline bool php_is_loop_caller(const struct walk *w, const struct php_layout *l,
					       __u64 address)
{
	bool found = false;
	for (int i = 0; i < PHP_LOOP_CALLERS; i++)
		found |= function_range_contains(&l->loop_callers[i], address - w->php.base);
	return found;
}

static __always_inline bool php_is_fiber_switch(const struct walk *w, const struct php_layout *l,
						__u64 address)
{
	return function_range_contains(&l->fiber_switch, address - w->php.base);
}
