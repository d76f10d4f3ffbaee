// Finds the rule of a frame that has none in an unwind table, or whose rule needs a register that
// is not tracked. A guess is used only if the stack and the code confirm it.
#pragma once

#include "bpf/unwind/return_address.h"

#ifdef __TARGET_ARCH_x86
#include "bpf/unwind/emulator_x86_64.h"
#endif

#define GUESS_KEY_WORDS 4	     // of code at the pc, which identify it in the rule cache
#define FRAME_SEARCH_WORDS_MAX 256   // of one frame
#define CALLEE_SEARCH_WORDS_MAX 2048 // of all frames that a frame has called

// Returns the union short_rule that follows from the current frame's code.
static __always_inline __u64 guess_rule_from_code(struct walk *w, bool chained)
{
#ifdef __TARGET_ARCH_x86
	struct rule_cache_sets *cache = rule_cache_get(w->context);
	if (!cache)
		return GUESS_NONE.bits;
	// A JIT reuses addresses, so the key also covers the code. Unreadable code reads as zeros.
	__u64 *code = w->vma.words, bits;
	user_read(code, 8 * GUESS_KEY_WORDS, (void *)w->regs.pc);
	__u64 key = hash_word(hash_word(settings.hash_seed, w->regs.pc), w->mm);
	for (int i = 0; i < GUESS_KEY_WORDS; i++)
		key = hash_word(key, code[i]);
	struct rule_cache_set *set = rule_cache_get_set(cache, key);
	if (cache_lookup(set->ways, RULE_CACHE_WAYS, CACHE_PER_CPU, key, &bits))
		return bits;
	return cpu_derive_rule(w, set, key);
#else
	// The procedure call standard requires frame records, and only generated code omits them.
	// After a frame pointer step, the stack pointer is too inexact for a search of the frame.
	return w->mapping.file != FILE_ANONYMOUS || chained ? GUESS_OWNS_FRAME_POINTER.bits
							    : GUESS_NONE.bits;
#endif
}

static long find_return_address_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	__u64 address = w->regs.values[REG_SP] + 8 * index;
	if (is_executable_return_address(w, user_read_word(address)))
		w->search_result = address;
	return w->search_result != 0;
}

// Code that does not set the frame pointer inherits that of an outer frame, and a step by it would
// skip the callers in between. Returns whether their return addresses are absent.
static __always_inline bool frame_pointer_skips_no_caller(struct walk *w)
{
	__u64 word_count = (w->regs.values[REG_FP] - w->regs.values[REG_SP]) / 8;
	return word_count <= FRAME_SEARCH_WORDS_MAX &&
	       !walk_search(w, word_count, find_return_address_callback);
}

// Returns whether w->rule, which is based on the stack or frame pointer, yields a return address.
BPF_GLOBAL_FUNC int guessed_rule_is_valid(struct walk *w)
{
	if (!w)
		return false;
	__u64 base = w->regs.values[REG_SP], caller;
	if (w->rule.cfa_reg == REG_FP) {
		if (check_frame_pointer(&w->regs, &w->stack, false))
			return false;
		base = w->regs.values[REG_FP];
	}
	__u64 address = base + w->rule.cfa_off + 8 * (__s64)w->rule.saved_words[SAVED_RA];
#ifndef __TARGET_ARCH_x86
	// A file's frame records are reliable, so a caller whose code is paged out is accepted. The
	// next step requires it to be in an executable mapping.
	if (w->mapping.file != FILE_ANONYMOUS && stack_read(&w->stack, address, &caller) &&
	    !user_read_word((caller & ~w->regs.signature_bits) - 8))
		return caller >= PAGE_BYTES_MIN;
#endif
	return stack_read(&w->stack, address, &caller) &&
	       is_return_address(caller & ~w->regs.signature_bits);
}

// Returns whether the frame that was just recorded is the root of a thread or a fiber.
static __always_inline bool match_stack_root(struct walk *w)
{
	if (w->regs.interrupted || w->mapping.file == FILE_ANONYMOUS ||
	    !cpu_is_at_stack_root(w->regs.pc))
		return false;
	// Without a call, the byte before the return address is part of other code.
	walk_get_frame(w, w->record.user_frames - 1)->file_off += !follows_call(w->regs.pc);
	return true;
}

// V8's stubs and WebAssembly code have frame pointers, and its unwinder has already handled the
// instructions at which they are not set up.
static __always_inline bool runtime_keeps_frame_pointer(const struct walk *w)
{
	const struct mapping *m = w->mapping.file == FILE_ANONYMOUS ? &w->jit : &w->mapping;
	return m->descriptor.runtime == RUNTIME_V8;
}

// Sets w->rule for a frame that has none. Returns 0, STEP_ROOT or an enum truncation. `chained`:
// the frame was reached by a frame pointer.
BPF_GLOBAL_FUNC int guess_rule(struct walk *w, bool chained)
{
	if (!w)
		return TRUNCATED_NO_RULE;
	int fp_result = check_frame_pointer(&w->regs, &w->stack, chained);
	if (runtime_keeps_frame_pointer(w)) {
		w->rule = RULE_FRAME_POINTER;
		w->chained = true;
		return fp_result;
	}
	if (match_stack_root(w))
		return STEP_ROOT;
	// A root's code runs only when the fiber ends, so it may not be mapped. Its frame pointer
	// belongs to another stack.
	if (CALL_PUSHES_RETURN_ADDRESS && !w->regs.interrupted &&
	    w->mapping.file != FILE_ANONYMOUS && !user_read_word(w->regs.pc))
		return TRUNCATED_NO_RULE;
	// Generated code can inherit a frame pointer of 0 from a program that never sets it.
	if (fp_result && w->mapping.file == FILE_ANONYMOUS)
		fp_result = TRUNCATED_NO_RULE;
	union short_rule rule = { guess_rule_from_code(w, chained) };
	if (rule.kind == RULE_CFA) {
		rule_expand(rule, &w->rule);
		w->chained = rule.saved_words[SAVED_FP] == -2;
		return guessed_rule_is_valid(w) ? 0 : TRUNCATED_NO_RULE;
	}
	if (fp_result)
		return fp_result;
	w->rule = RULE_FRAME_POINTER;
	w->chained = true;
	if (!guessed_rule_is_valid(w))
		return TRUNCATED_NO_RULE;
	return rule.bits == GUESS_OWNS_FRAME_POINTER.bits || frame_pointer_skips_no_caller(w)
		       ? 0
		       : TRUNCATED_NO_RULE;
}

// ---- A CFA that is based on an untracked register

static __always_inline bool rule_needs_untracked_register(const struct walk *w)
{
	__u8 reg = w->rule.cfa_reg;
	return reg != REG_SP && reg != REG_FP && reg != REG_BASE && !w->regs.interrupted;
}

// Tries the register's current value, and then each word of the callees' frames. Lowers
// w->search_result to the resulting CFA if there is a return address below that CFA.
static long find_cfa_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	__u64 reg = w->rule.cfa_reg;
	barrier_var(reg);
	__u64 value = reg < REG_COUNT ? w->regs.values[reg] : 0;
	if (index && !stack_read(&w->stack, w->leaf_sp + 8 * (index - 1), &value)) {
		w->search_result = 0;
		return 1;
	}
	__u64 cfa = value + w->rule.cfa_off;
	__u64 address = cfa + 8 * (__s64)w->rule.saved_words[SAVED_RA];
	if (address >= w->regs.values[REG_SP] && cfa < w->search_result &&
	    is_executable_return_address(w, user_read_word(address)))
		w->search_result = cfa;
	return 0;
}

// Rewrites w->rule to use the stack pointer. Returns 0 or an enum truncation.
//
// The callees have preserved the register, so its value is either still in it or in one of their
// frames. Other candidates that yield a return address point into outer frames, and the lowest CFA
// is therefore this frame's.
BPF_GLOBAL_FUNC int guess_cfa_register(struct walk *w)
{
	if (!w)
		return TRUNCATED_UNSUPPORTED;
	__u64 sp = w->regs.values[REG_SP], word_count = (sp - w->leaf_sp) / 8;
	__u64 limit = sp + FRAME_POINTER_REACH;
	if (word_count > CALLEE_SEARCH_WORDS_MAX ||
	    rule_get_location(&w->rule, SAVED_RA) != LOCATION_AT_CFA)
		return TRUNCATED_UNSUPPORTED;

	struct walk *context = w;
	w->search_result = limit;
	bpf_loop(1 + word_count, find_cfa_callback, &context, 0);
	if (!w->search_result || w->search_result == limit)
		return TRUNCATED_UNSUPPORTED;
	w->rule.cfa_reg = REG_SP;
	w->rule.cfa_off = w->search_result - sp;
	return 0;
}
