// Unwinds the frames of a PHP process that have no CFI, on x86-64: JIT code, PCRE2 JIT code and
// fiber switches.
#pragma once

#include "bpf/runtimes/php/unwind.h"
#include "bpf/unwind/rules.h"

// ---- JIT code

static __always_inline int php_is_loop_cfa(struct walk *w, const struct php_layout *l,
					   __u64 address)
{
	return php_is_loop_caller(w, l, php_read_stack_word(w, address - 8));
}

// JIT code runs in the frame of execute_ex(), so the unwind rule of that function's body applies.
// JIT stubs lower the stack pointer further: by a few words, or by the size of all registers at a
// trace exit. `stub_frame_sizes` lists the candidates.
BPF_GLOBAL_FUNC int php_step_jit(struct walk *w, const struct php_layout *l)
{
	static const __u16 stub_frame_sizes[] = { 0, 8, 16, 24, 32, 48, 256, 272 };
	if (!w || !l)
		return TRUNCATED_RUNTIME;
	w->mapping = w->jit;
	w->regs.interrupted = w->chained = false;
	rule_find(w, l->loop[0].file_off + l->loop[0].size / 2);
	__u64 end;
	if (w->rule.kind != RULE_CFA || compute_cfa(&w->regs, &w->stack, &w->rule, &end))
		return TRUNCATED_RUNTIME;
	for (__u64 i = 0; i < sizeof(stub_frame_sizes) / sizeof(*stub_frame_sizes); i++) {
		if (php_is_loop_cfa(w, l, end + stub_frame_sizes[i])) {
			w->regs.values[REG_SP] += stub_frame_sizes[i];
			return unwind_by_rule(w);
		}
	}
	return TRUNCATED_RUNTIME;
}

// ---- Regular expressions

#define PHP_REGEX_SEARCH_WORDS 12
#define PHP_REGEX_SAVED_FP 5 // words below the return address

// PCRE2 JIT code holds the address of its argument struct in rbp, and that struct is near the top
// of the caller's frame. Returns the stack address of the return address, which must follow an
// indirect call, or 0.
static __always_inline __u64 php_find_regex_return_slot(struct walk *w)
{
	if (check_frame_pointer(&w->regs, &w->stack, false))
		return 0;
	__u64 arguments = w->regs.values[REG_FP];
	__u64 position = php_read_stack_word(w, arguments + 8),
	      begin = php_read_stack_word(w, arguments + 16);
	if (!begin || position < begin || position > php_read_stack_word(w, arguments + 24))
		return 0;
	for (__u64 i = 1; i <= PHP_REGEX_SEARCH_WORDS; i++) {
		__u64 address = php_read_stack_word(w, arguments - 8 * i);
		if (address >= PAGE_BYTES_MIN && (user_read_word(address - 2) & 0xf8ff) == 0xd0ff)
			return arguments - 8 * i;
	}
	return 0;
}

BPF_GLOBAL_FUNC int php_step_regex(struct walk *w)
{
	__u64 slot = w ? php_find_regex_return_slot(w) : 0;
	if (!w || !slot)
		return STEP_NATIVE;
	__u64 key = hash_word(settings.hash_seed, PHP_REGEX), serial = code_record_lookup(key);
	if (!serial) {
		code_begin(w, FRAME_PHP);
		code_put(w, PHP_REGEX, 8); // also line 0 and three empty strings
		serial = code_send(w, key);
	}
	if (!serial)
		return TRUNCATED_RUNTIME;
	return code_frame_push(w, serial, 0)
		       ? php_step_to_return_address(w, slot, PHP_REGEX_SAVED_FP, 1)
		       : TRUNCATED_DEPTH;
}

// ---- Fibers

// The size of the area that jump_fcontext() saves below its return address depends on the build.
// Its last word is always rbp.
#define PHP_FIBER_SAVED_MIN 7 // words
#define PHP_FIBER_SAVED_MAX 10

// Continues unwinding in the suspended fiber context whose registers are saved at `saved`.
static __always_inline int php_step_to_context(struct walk *w, const struct php_layout *l,
					       __u64 saved)
{
	for (__u64 i = PHP_FIBER_SAVED_MIN; i <= PHP_FIBER_SAVED_MAX; i++)
		if (php_is_fiber_switch(w, l, php_read_stack_word(w, saved + 8 * i)))
			return php_step_to_return_address(w, saved + 8 * i, 1, 1);
	return TRUNCATED_RUNTIME;
}
