// .NET: unwinds JIT-compiled code, ReadyToRun code and the stubs between them.
//
// Small methods have no frame pointer, so every step uses the runtime's unwind data. For ReadyToRun
// code, that is in the file's unwind table. The runtime itself is unwound like any native code.
#pragma once

#ifdef __TARGET_ARCH_x86
#include "bpf/runtimes/common/runtime_mappings.h"
#include "bpf/runtimes/dotnet/code_record.h"
#include "bpf/runtimes/dotnet/resume.h"

#define DOTNET_EPILOGUE_BYTES 16
#define DOTNET_POPS_MAX 6
#define DOTNET_STUB_PUSHES_MAX 2

static __always_inline void dotnet_begin(struct walk *w)
{
	w->dotnet.range_map = w->dotnet.last_cfa = w->dotnet.unwound_sp = 0;
	get_process_key(w); // for dotnet_make_key()
}

// Returns whether `code` starts with a return or a tail call. A REX.W prefix marks an indirect jump
// through a register as a tail call.
static __always_inline bool dotnet_is_exit(const struct walk *w, __u64 code)
{
	const struct dotnet_walk *d = &w->dotnet;
	__u64 target = w->regs.pc + 5 + (__s32)(code >> 8);
	if ((__u8)code == 0xe9)
		return w->mapping.file == FILE_ANONYMOUS &&
		       (target < d->function_start || target >= d->function_end);
	return (__u8)code == 0xc3 || (__u16)code == 0x25ff || (code & 0x38fff8) == 0x20ff48;
}

// Unwind data does not describe epilogues. After its first instruction, an epilogue consists of
// pops, which occur nowhere else, and a return or tail call.
BPF_GLOBAL_FUNC int dotnet_adjust_rule_for_epilogue(struct walk *w)
{
	if (!w)
		return 0;
	struct dotnet_walk *d = &w->dotnet;
	if (user_read(d->bytes, DOTNET_EPILOGUE_BYTES, (void *)w->regs.pc))
		user_read(d->bytes, 1, (void *)w->regs.pc);
	struct dotnet_prologue p = {};
	for (__u64 i = 0, offset = 0; i < DOTNET_POPS_MAX; i++, p.stack_offset += 8) {
		__u64 has_rex_b = d->bytes[offset % DOTNET_EPILOGUE_BYTES] == 0x41;
		__u8 opcode = d->bytes[(offset + has_rex_b) % DOTNET_EPILOGUE_BYTES];
		if ((opcode & ~7) != 0x58)
			break;
		if (!has_rex_b && (opcode & 7) == DOTNET_RBP) {
			p.fp_saved = true;
			p.saved_fp_offset = p.stack_offset;
		}
		offset += has_rex_b + 1;
	}
	if (p.stack_offset || dotnet_is_exit(w, d->words[0]))
		w->rule = dotnet_make_rule(&p, w->rule.kind);
	return 0;
}

static __always_inline bool dotnet_callee_is_managed(const struct walk *w)
{
	return w->regs.values[REG_SP] == w->dotnet.last_cfa;
}

// Pushes a managed frame to the sample and unwinds it. `rule` comes from dotnet_make_rule(), so
// this needs only a subset of step_by_rule().
static __always_inline int dotnet_step(struct walk *w, __u64 frame, const struct unwind_rule *rule)
{
	// A method calls its finally funclets. As in a stack trace, the two frames are merged.
	bool is_recorded =
		dotnet_callee_is_managed(w) && w->dotnet.last_rule_kind == DOTNET_RULE_HANDLER;
	if (!is_recorded && !dotnet_push_frame(w, frame))
		return TRUNCATED_DEPTH;
	if (rule->kind < RULE_RUNTIME)
		return TRUNCATED_RUNTIME;

	struct frame_registers *regs = &w->regs;
	__u64 cfa = regs->values[REG_SP];
	if (rule->cfa_reg == REG_FP && read_saved_register(regs, &w->stack, SAVED_FP, &cfa))
		return TRUNCATED_STACK_READ;
	cfa += rule->cfa_off;
	if (!stack_read(&w->stack, cfa - 8, &regs->pc))
		return TRUNCATED_STACK_READ;
	if (rule->saved_words[SAVED_FP])
		regs->saved_at[SAVED_FP] = cfa + 8 * (__s64)rule->saved_words[SAVED_FP];
	regs->saved_at[SAVED_BASE_REGISTER] = SAVED_LOST;
	regs->values[REG_SP] = w->dotnet.last_cfa = cfa;
	regs->interrupted = w->chained = false;
	w->dotnet.last_rule_kind = rule->kind;
	return STEP_CALLER;
}

static long dotnet_cached_frame_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	const struct dotnet_cache_entry *entry = &w->dotnet.entry;
	if (!dotnet_cache_lookup(w, dotnet_make_key(w, DOTNET_KEY_RETURN_ADDRESS, w->regs.pc)) ||
	    !dotnet_frame_is_valid(entry->frame))
		return 1;
	w->search_result = dotnet_step(w, entry->frame, &entry->rule);
	return w->search_result != STEP_CALLER;
}

// Unwinds consecutive frames whose return addresses are cached. That needs no mapping, no unwind
// table and no process memory except the stack.
BPF_GLOBAL_FUNC int dotnet_unwind_cached(struct walk *w)
{
	return !w || w->regs.interrupted
		       ? STEP_CALLER
		       : walk_search(w, USER_FRAMES_MAX, dotnet_cached_frame_callback);
}

// Unwinds a newly resolved `frame` with w->rule.
static __always_inline int dotnet_unwind_resolved(struct walk *w, __u64 frame)
{
	if (!frame)
		return TRUNCATED_RUNTIME;
	w->dotnet.entry.frame = frame;
	w->dotnet.entry.rule = w->rule;
	if (!w->regs.interrupted && w->rule.kind >= RULE_RUNTIME)
		dotnet_cache_insert(w, dotnet_make_key(w, DOTNET_KEY_RETURN_ADDRESS, w->regs.pc));
	else if (w->rule.kind == DOTNET_RULE_METHOD || w->rule.kind == DOTNET_RULE_HANDLER)
		dotnet_adjust_rule_for_epilogue(w);
	return dotnet_step(w, frame, &w->rule);
}

// A stub only jumps to its target, and may have pushed some immediates. Sets w->rule and returns
// true if the return address is found. Code outside the runtime's range map, such as the write
// barrier, is treated as a stub only if its caller is managed code.
BPF_GLOBAL_FUNC int dotnet_find_stub_rule(struct walk *w, bool is_known_stub)
{
	if (!w || !w->regs.interrupted)
		return false;
	for (int i = 0; i <= DOTNET_STUB_PUSHES_MAX; i++) {
		__u64 caller = user_read_word(w->regs.values[REG_SP] + 8 * i) - 1;
		if (!(is_known_stub || dotnet_range_find(w, caller)) || !mapping_find(w, caller))
			continue;
		w->rule = dotnet_make_rule(&(struct dotnet_prologue){ .stack_offset = 8 * i },
					   DOTNET_RULE_STUB);
		return true;
	}
	return false;
}

static __always_inline int dotnet_unwind_stub(struct walk *w, bool is_known_stub)
{
	return dotnet_find_stub_rule(w, is_known_stub)
		       ? dotnet_unwind_resolved(w, dotnet_get_stub_frame(w))
		       : STEP_NATIVE;
}

static __always_inline int dotnet_unwind_jit_code(struct walk *w, __u64 address)
{
	enum dotnet_code_kind code_kind = dotnet_method_find(w, address);
	if (code_kind == DOTNET_UNREADABLE)
		return TRUNCATED_RUNTIME;
	if (code_kind == DOTNET_IN_IMAGE_COPY)
		return STEP_NATIVE;
	if (code_kind != DOTNET_IN_METHOD)
		return dotnet_unwind_stub(w, code_kind == DOTNET_IN_STUB);

	struct dotnet_cache_entry *entry = &w->dotnet.entry;
	__u64 key = dotnet_make_key(w, DOTNET_KEY_METHOD, w->dotnet.method_start);
	if (!dotnet_cache_lookup(w, key) || !dotnet_frame_is_valid(entry->frame)) {
		entry->frame = dotnet_get_method_frame(w);
		dotnet_cache_insert(w, key);
	}
	return dotnet_unwind_resolved(w, entry->frame);
}

static __always_inline int dotnet_unwind_precompiled(struct walk *w, __u64 address)
{
	if (w->rule.kind == DOTNET_RULE_STUB)
		return dotnet_unwind_stub(w, true);
	w->dotnet.is_permanent = true; // a collectible assembly runs only JIT-compiled code
	return dotnet_unwind_resolved(w, (address - mapping_get_base(&w->mapping)) << 32 |
						 w->mapping.file);
}

static __always_inline int dotnet_check_native_frame(struct walk *w)
{
	// The cached JIT mapping may be that of an assembly in the same single-file app.
	if (mapping_has_runtime(&w->mapping, RUNTIMES_WITH_JIT) && w->jit.start != w->mapping.start)
		jit_cache_mapping(w);
	// To suspend a thread, the garbage collector hijacks a return address with the start of a
	// function. The code before that address has no frame, so it cannot be a caller.
	bool has_frame = w->rule.cfa_reg == REG_FP || w->rule.cfa_off > 8;
	return dotnet_callee_is_managed(w) && (w->rule.kind == RULE_NONE || !has_frame)
		       ? TRUNCATED_RUNTIME
		       : STEP_NATIVE;
}

// Inlined because BPF limits the call depth to 8.
static __always_inline int dotnet_frame(struct walk *w, __u64 address)
{
	bool is_jit_code = w->mapping.file == FILE_ANONYMOUS;
	if (!is_jit_code && w->rule.kind < RULE_RUNTIME)
		return dotnet_check_native_frame(w);
	__u64 sp = w->regs.values[REG_SP];
	int r = dotnet_unwind_cached(w);
	if (r || w->regs.values[REG_SP] != sp)
		return r;
	r = is_jit_code ? dotnet_unwind_jit_code(w, address)
			: dotnet_unwind_precompiled(w, address);
	return r ?: dotnet_unwind_cached(w);
}
#else
#include "bpf/unwind/context.h"

static __always_inline void dotnet_begin(struct walk *w)
{
}

static __always_inline int dotnet_resume(struct walk *w)
{
	return STEP_NATIVE;
}

// The examiner supports .NET only on x86-64.
static __always_inline int dotnet_frame(struct walk *w, __u64 address)
{
	return STEP_NATIVE;
}
#endif
