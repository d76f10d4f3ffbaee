// The fast path for the most common frames: native frames with a simple rule (SHORT_IS_SIMPLE).
//
// It has the same result as unwind_frame(), with a fraction of the code. Most samples need only
// this path.
#pragma once

#include "bpf/unwind/mappings.h"
#include "bpf/unwind/rules.h"

#define FAST_PATH_FRAMES_MAX 16

static __always_inline bool mapping_allows_fast_path(const struct mapping *m)
{
	const __u32 runtimes = 1 << RUNTIME_NONE | 1 << RUNTIME_GO | 1 << RUNTIME_OTEL;
	return m->state == TABLE_READY && runtimes >> m->descriptor.runtime & 1 &&
	       m->file != FILE_VDSO;
}

static __always_inline void fast_path_restore(struct frame_registers *regs, union short_rule rule,
					      enum saved which, __u64 cfa)
{
	if (rule.flags & SHORT_LOCATION(which, LOCATION_AT_CFA))
		regs->saved_at[which] = cfa + 8 * (__s64)rule.saved_words[which];
	if (rule.flags & SHORT_LOCATION(which, LOCATION_UNDEFINED))
		regs->saved_at[which] = SAVED_LOST;
}

// Steps to the caller. On failure, returns false and leaves the registers unchanged.
static __always_inline bool fast_path_step(struct walk *w, union short_rule rule)
{
	struct frame_registers *regs = &w->regs;
	__u64 cfa = regs->values[REG_SP], caller;
	if (unlikely(rule.cfa_reg == REG_FP)) {
		cfa = regs->values[REG_FP];
		if (regs->saved_at[SAVED_FP] &&
		    !stack_peek(&w->stack, regs->saved_at[SAVED_FP], &cfa))
			return false;
	}
	cfa += rule.cfa_off;
	if (unlikely(!stack_read(&w->stack, cfa + 8 * (__s64)rule.saved_words[SAVED_RA], &caller)))
		return false;
	fast_path_restore(regs, rule, SAVED_FP, cfa);
	fast_path_restore(regs, rule, SAVED_BASE_REGISTER, cfa);
	regs->values[REG_SP] = cfa;
	regs->pc = caller & ~regs->signature_bits;
	return true;
}

// Records up to FAST_PATH_FRAMES_MAX frames. Returns STEP_NATIVE if the current frame needs
// unwind_frame().
BPF_GLOBAL_FUNC int unwind_fast_path(struct walk *w)
{
	struct rule_cache_sets *cache = w ? rule_cache_get(w->context) : NULL;
	if (!cache || w->chained || w->on_new_stack ||
	    w->record.user_frames > USER_FRAMES_MAX - FAST_PATH_FRAMES_MAX)
		return STEP_NATIVE;
	__u64 address = frame_get_code_address(w);
	if ((address - w->mapping.start >= w->mapping.size && !mapping_find(w, address)) ||
	    !mapping_allows_fast_path(&w->mapping))
		return STEP_NATIVE;

#pragma nounroll
	for (int i = 0; i < FAST_PATH_FRAMES_MAX && address - w->mapping.start < w->mapping.size;
	     i++) {
		__u64 key = make_rule_key(w, address - mapping_get_base(&w->mapping));
		union short_rule rule = short_rule_find(w, cache, key);
		*(__u64 *)walk_get_frame(w, w->record.user_frames) = key;
		if (unlikely(!(rule.flags & SHORT_IS_SIMPLE) || !fast_path_step(w, rule))) {
			w->record.user_frames += rule.kind == RULE_ROOT;
			return rule.kind == RULE_ROOT ? STEP_ROOT : STEP_NATIVE;
		}
		w->record.user_frames += rule.flags >> SHORT_IS_VISIBLE_BIT | w->regs.interrupted;
		w->regs.interrupted = w->in_syscall = false;
		address = w->regs.pc - 1;
	}
	return w->regs.pc ? STEP_CALLER : STEP_ROOT;
}
