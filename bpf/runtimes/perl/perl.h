// Replaces the native frames of Perl's runloop, Perl_runops_standard(), with Perl frames.
//
// The runloop executes subs without recursion, and is invoked again whenever C code runs Perl code.
// The C stack does not record which contexts belong to which invocation, but the runloop's caller
// determines the type of the invocation's first context.
#pragma once

#include "bpf/runtimes/common/gap.h"
#include "bpf/runtimes/common/runtime_mappings.h"
#include "bpf/runtimes/common/tls.h"
#include "bpf/runtimes/perl/contexts.h"
#include "bpf/unwind/arch.h"
#include "bpf/unwind/rules.h"

#define PERL_UNDEF_MASK 0x080100ff // of PL_sv_undef's flags
#define PERL_UNDEF_FLAGS 0x08010000
#define PERL_HEADER_BYTES 352 // interpreter prefix, with PL_op, PL_curcop and PL_sv_undef
#define PERL_JMPENVS_MAX 1024
#define PERL_LOCALS_BYTES 224	   // maximum offset of a JMPENV in its stack frame
#define PERL_CALL_FRAME_BYTES 1024 // upper bound on the frame size of call_sv()
#define PERL_DOCATCH_FRAMES 3	   // a runloop, docatch() and the calling op

static __always_inline void perl_begin(struct walk *w)
{
	struct perl_walk *p = &w->perl;
	p->interpreter = p->first_interpreter = 0;
	p->ops_read = p->docatch_start = 0;
	p->interpreter_missing = p->in_leave_scope = p->is_misaligned = false;
	interpreter_cache_mapping(w, &p->last_thread);
}

// ---- Interpreter lookup

static __always_inline __u64 perl_read_variable(const struct perl_walk *p,
						const struct perl_layout *l,
						enum perl_variable variable)
{
	__u64 address = p->interpreter + l->variables[variable];
	return user_read_word(l->got_variable_mask >> variable & 1 ? user_read_word(address)
								   : address);
}

static __always_inline __u64 perl_get_header_word(const struct perl_walk *p, __u64 offset)
{
	barrier_var(offset);
	return ((const __u64 *)p->contexts)[offset / 8 % 64];
}

// Copies the first bytes at `address` for perl_get_header_word(). Returns whether they are those of
// an interpreter struct.
static __always_inline bool perl_load_header(struct perl_walk *p, const struct perl_layout *l,
					     __u64 address)
{
	p->window_start = p->stack.top + 1;
	return !user_read(p->contexts, PERL_HEADER_BYTES, address) &&
	       !perl_get_header_word(p, l->sv_undef_offset) &&
	       (perl_get_header_word(p, l->sv_undef_offset + 8) >> 32 & PERL_UNDEF_MASK) ==
		       PERL_UNDEF_FLAGS;
}

// Returns the thread's interpreter, or 0. Before 5.36 that is stored only in a pthread key.
// PL_curinterp is a valid substitute while the main thread runs it, which is the case if its JMPENV
// is on that thread's stack.
static __always_inline __u64 perl_get_thread_interpreter(struct walk *w,
							 const struct perl_layout *l)
{
	if (!l->first_interpreter)
		return user_read_word(tls_get_address(w, &l->current_interpreter));
	struct task_struct *task = get_sampled_task();
	if (BPF_CORE_READ(task, group_leader) != task)
		return 0;
	__u64 first = user_read_word(mapping_get_base(&w->mapping) + l->first_interpreter);
	if (first == w->perl.interpreter)
		return first;
	return user_read_word(first + l->variables[PERL_TOP_ENV]) > w->regs.values[REG_SP] ? first
											   : 0;
}

// Returns the `my_perl` argument of the current runloop invocation, or 0. Most builds hold it in a
// register that the unwinder tracks. Reading that is cheaper than reading TLS, and is correct even
// while the thread constructs or destroys another thread's interpreter.
static __always_inline __u64 perl_get_runloop_interpreter(struct walk *w,
							  const struct perl_layout *l)
{
	if (!l->sv_undef_offset)
		return mapping_get_base(&w->mapping);
	struct perl_walk *p = &w->perl;
	__u64 value = 0;
	if (!read_saved_register(&w->regs, &w->stack, SAVED_BASE_REGISTER, &value) &&
	    ((value && value == p->interpreter) || perl_load_header(p, l, value)))
		return value;
	if (!read_saved_register(&w->regs, &w->stack, SAVED_FP, &value) &&
	    perl_load_header(p, l, value))
		return value;
	value = perl_get_thread_interpreter(w, l);
	return perl_load_header(p, l, value) ? value : 0;
}

#define perl_get_header_variable(p, l, variable)                                  \
	((l)->sv_undef_offset ? perl_get_header_word(p, (l)->variables[variable]) \
			      : perl_read_variable(p, l, variable))

// Starts reading the contexts of `interpreter`, which perl_get_runloop_interpreter() has just
// returned. Returns false on failure.
BPF_GLOBAL_FUNC int perl_enter_interpreter(struct walk *w, const struct perl_layout *l,
					   __u64 interpreter)
{
	// Only one position in the contexts is stored, so an interpreter cannot be resumed.
	if (!w || !l || interpreter == w->perl.first_interpreter)
		return false;
	struct perl_walk *p = &w->perl;
	if (!p->first_interpreter) {
		p->first_interpreter = interpreter;
		p->first_frame_index = w->record.user_frames;
	}
	p->interpreter = interpreter;
	p->op = perl_get_header_variable(p, l, PERL_OP);
	p->cop_address = perl_get_header_variable(p, l, PERL_CURCOP);
	p->return_op = p->jmpenv = 0;
	p->innermost = true;
	p->runloop_kind = PERL_RUNLOOP_NO_CONTEXT;
	p->is_synced = p->outside_compilation = false;

	// A new interpreter can reuse the addresses and cop_seq values of a destroyed one. A
	// constructed interpreter has a new random seed, and a cloned one has a new thread.
	p->key = hash_word(hash_word(w->record.thread, interpreter),
			   perl_read_variable(p, l, PERL_RANDOM_STATE));
	return perl_enter_stack(p, perl_get_header_variable(p, l, PERL_CURSTACKINFO));
}

// ---- Runloop invocations

static long perl_jmpenv_callback(__u32 index, struct perl_callback_context *c)
{
	struct perl_walk *p = &c->walk->perl;
	if (!p->jmpenv || p->jmpenv >= c->walk->regs.values[REG_SP])
		return 1;
	p->jmpenv = user_read_word(p->jmpenv);
	return 0;
}

// Returns whether the current frame, at `file_off`, executes a defer block. Only then is its caller
// leave_scope().
static __always_inline bool perl_is_defer_frame(struct walk *w, const struct perl_layout *l,
						__u32 file_off)
{
	__u64 cfa, caller;
	rule_find(w, file_off);
	if (w->rule.kind != RULE_CFA || compute_cfa(&w->regs, &w->stack, &w->rule, &cfa) ||
	    !stack_read(&w->stack, get_saved_register_address(&w->regs, &w->rule, SAVED_RA, cfa),
			&caller))
		return false;
	caller &= ~w->regs.signature_bits;
	return function_range_contains(&l->leave_scope, caller - 1 - mapping_get_base(&w->mapping));
}

// Returns the enum perl_runloop_kind. The unwinder must have stepped to the runloop's caller.
static __always_inline int perl_classify_runloop(struct walk *w, const struct perl_layout *l)
{
	if (w->regs.pc - w->mapping.start >= w->mapping.size)
		return PERL_RUNLOOP_BLOCK;
	__u64 caller = w->regs.pc - 1 - mapping_get_base(&w->mapping);
	if (function_range_contains(&l->perl_run, caller))
		return PERL_RUNLOOP_MAIN;
	if (function_range_contains(&l->call_sv, caller) ||
	    function_range_contains(&l->amagic_call, caller))
		return PERL_RUNLOOP_SUB;
	if (function_range_contains(&l->eval_sv, caller))
		return PERL_RUNLOOP_EVAL;

	// The other callers are not exported. Those that execute no block have a JMPENV in their
	// frame, and from 5.42 so does the one for defer.
	struct perl_walk *p = &w->perl;
	p->jmpenv = p->jmpenv ?: perl_read_variable(p, l, PERL_TOP_ENV);
	bpf_loop(PERL_JMPENVS_MAX, perl_jmpenv_callback, &(struct perl_callback_context){ w, l },
		 0);
	bool has_jmpenv = p->jmpenv - w->regs.values[REG_SP] < PERL_LOCALS_BYTES;
	return has_jmpenv && !perl_is_defer_frame(w, l, caller) ? PERL_RUNLOOP_NO_CONTEXT
								: PERL_RUNLOOP_BLOCK;
}

// A context can be pushed before or after its runloop is invoked, and popped before or after that
// returns. Compensates for this at the innermost runloop, and returns whether it has any contexts.
BPF_GLOBAL_FUNC int perl_sync_innermost_runloop(struct walk *w, bool is_leaf)
{
	if (!w)
		return false;
	struct perl_walk *p = &w->perl;
	const struct perl_context *top = perl_get_top_context(p);
	bool leaving = is_leaf && !p->op;
	p->is_synced = true;
	p->frame_op = 0;
	if (top && p->stack.top > p->stack.top_call) {
		__u8 type = top->type & PERL_CONTEXT_MASK;
		if (type == PERL_CONTEXT_SUB) {
			// The context is partly pushed or popped, so PL_curcop may be another
			// frame's.
			leaving |= !top->return_op && !(top->type & PERL_SUB_IS_MULTICALL);
			if (top->cop_address != p->cop_address)
				p->cop_address = 0;
		} else if (type != PERL_CONTEXT_SUBSTITUTION) {
			p->frame_op = top->cop_address;
		}
	}

	// A repeated block's context stack stays in place between two calls.
	if (perl_is_multicall_stack(&p->stack) && p->stack.top <= 0 &&
	    (p->runloop_kind != PERL_RUNLOOP_BLOCK || (!p->op && !is_leaf))) {
		if (top && p->stack.top_call == 0)
			p->cop_address = top->cop_address;
		p->stack.top = p->stack.top_call = -1;
		p->stack.type = 0;
	}

	// call_sv() uses an op on its C stack. For an XSUB, no other op is executed.
	__u64 distance = p->op - w->regs.values[REG_SP];
	p->entering = distance + 16 * PERL_CALL_FRAME_BYTES < 17 * PERL_CALL_FRAME_BYTES;
	return p->runloop_kind != PERL_RUNLOOP_SUB ||
	       !(leaving || distance < PERL_CALL_FRAME_BYTES);
}

// An eval in a callback gets a nested runloop from docatch(), which then executes the remainder of
// the callback too. Its native frames are removed, because they have no single position among the
// Perl frames.
static __always_inline void perl_drop_docatch_frames(struct walk *w)
{
	__u32 start_index = w->perl.docatch_start - 1;
	if (w->perl.docatch_start && w->record.user_frames - start_index <= PERL_DOCATCH_FRAMES)
		w->record.user_frames = start_index;
	w->perl.docatch_start = 0;
}

BPF_GLOBAL_FUNC int perl_unwind_runloop_frame(struct walk *w, const struct perl_layout *l,
					      __u32 file_off)
{
	if (!w || !l)
		return TRUNCATED_RUNTIME;
	struct perl_walk *p = &w->perl;
	bool is_leaf = w->regs.interrupted;
	__u64 interpreter = perl_get_runloop_interpreter(w, l);
	if (!interpreter ||
	    (interpreter != p->interpreter && !perl_enter_interpreter(w, l, interpreter))) {
		p->interpreter_missing |= !is_leaf; // a leaf may be in its prologue or epilogue
		return STEP_NATIVE;
	}
	int step = unwind_by_rule(w);
	if (step != STEP_CALLER)
		return step;

	perl_drop_docatch_frames(w);
	__u32 start_index = w->record.user_frames;
	p->runloop_kind = perl_classify_runloop(w, l);
	if (p->runloop_kind == PERL_RUNLOOP_NO_CONTEXT) {
		p->docatch_start = start_index + 1;
	} else if (p->is_synced || perl_sync_innermost_runloop(w, is_leaf)) {
		int r = perl_record_frame_range(w, l);
		if (r)
			return r;
	}
	if (w->record.user_frames == start_index && !frame_push(w, w->mapping.file, file_off))
		return TRUNCATED_DEPTH;
	return STEP_CALLER;
}

static __always_inline int perl_frame(struct walk *w, __u64 address)
{
	const struct perl_layout *l = mapping_get_layout(&w->mapping);
	__u64 file_off = address - mapping_get_base(&w->mapping);
	if (!l)
		return STEP_NATIVE;
	w->perl.in_leave_scope |= function_range_contains(&l->leave_scope, file_off);
	if (w->rule.kind != RULE_CFA || w->perl.interpreter_missing ||
	    !(function_range_contains(&l->runloops[0], file_off) ||
	      function_range_contains(&l->runloops[1], file_off)))
		return STEP_NATIVE;
	int r = cpu_prepare_step(w, w->chained);
	w->chained = false;
	return r ?: perl_unwind_runloop_frame(w, l, file_off);
}

// ---- After a failure of native unwinding

// Starts reading the contexts of the thread's interpreter, if one of its JMPENVs is on this stack.
static __always_inline bool perl_enter_thread_interpreter(struct walk *w,
							  const struct perl_layout *l)
{
	struct perl_walk *p = &w->perl;
	__u64 interpreter = l->sv_undef_offset ? perl_get_thread_interpreter(w, l)
					       : mapping_get_base(&w->mapping);
	return (!l->sv_undef_offset || perl_load_header(p, l, interpreter)) &&
	       perl_enter_interpreter(w, l, interpreter) &&
	       stack_contains(w, perl_read_variable(p, l, PERL_TOP_ENV));
}

// Returns whether the outermost context is the main program's block. In another thread, in END and
// during compilation it is a call, or there is none. All contexts must have been consumed.
static __always_inline bool perl_is_in_main_program(struct perl_walk *p)
{
	return perl_enter_stack(p, p->stack_address) && p->stack.top >= 0 &&
	       (user_read_word(p->stack.contexts) & PERL_CONTEXT_MASK) == PERL_CONTEXT_BLOCK;
}

// Records a gap frame and all remaining Perl frames.
BPF_GLOBAL_FUNC int perl_resume(struct walk *w)
{
	const struct perl_layout *l = w ? mapping_get_layout(&w->mapping) : NULL;
	if (!l || w->perl.interpreter_missing)
		return STEP_NATIVE;
	struct perl_walk *p = &w->perl;
	if (p->interpreter ? p->runloop_kind == PERL_RUNLOOP_MAIN
			   : !perl_enter_thread_interpreter(w, l))
		return STEP_NATIVE;
	if (!gap_push(w))
		return w->result;

	__u32 first_index = w->record.user_frames;
	p->runloop_kind = PERL_RUNLOOP_NO_CONTEXT;
	if (!p->is_synced)
		perl_sync_innermost_runloop(w, false);
	int r = perl_record_frame_range(w, l);
	if (!r && perl_is_in_main_program(p))
		perl_record_main(w, l);
	if (first_index && w->record.user_frames == first_index)
		w->record.user_frames--;
	return r == TRUNCATED_DEPTH ? r : w->result;
}

// Replaces all frames from the innermost runloop on with a gap and the Perl frames. `die` pops the
// contexts of callbacks before their native frames, whose positions are then unknown.
static __always_inline void perl_discard_native_frames(struct walk *w)
{
	w->result = TRUNCATED_RUNTIME;
	w->record.user_frames = w->perl.first_frame_index;
	w->regs.values[REG_SP] = w->leaf_sp;
	w->perl.interpreter = w->perl.first_interpreter = 0;
	if (runtime_find_mapping(w, RUNTIME_PERL) && perl_resume(w) == TRUNCATED_DEPTH)
		w->result = TRUNCATED_DEPTH;
}

// Marks the stack as truncated if the call contexts do not match the runloops.
static __always_inline void perl_end(struct walk *w)
{
	struct perl_walk *p = &w->perl;
	if (w->result != STEP_ROOT)
		return;
	if (p->interpreter && p->stack.top_call < 0 && p->stack.previous)
		perl_enter_stack(p, p->stack.previous);
	if (p->interpreter_missing || (p->interpreter && p->stack.top_call >= 0))
		w->result = TRUNCATED_RUNTIME;
	else if (unlikely(p->is_misaligned) && !w->record.truncated)
		perl_discard_native_frames(w);
}
