// Reads the range of an interpreter's context stacks that one runloop invocation has pushed.
//
// A context holds the called sub and the caller's statement (COP). A frame therefore combines the
// sub of one context with the COP of the next inner one.
#pragma once

#include "bpf/runtimes/perl/frame_cache.h"

#define PERL_STACK_SORT 3
#define PERL_STACK_MULTICALL 10

// Each iteration returns this, STEP_CALLER to continue, or an enum truncation.
#define PERL_RANGE_END STEP_ROOT

static __always_inline bool perl_enter_stack(struct perl_walk *p, __u64 address)
{
	bool is_readable = !user_read(&p->stack, sizeof(p->stack), address);
	p->stack_address = address;
	p->window_start = p->stack.top + 1;
	return is_readable;
}

// Returns whether the entire context stack belongs to a block that is called repeatedly.
static __always_inline bool perl_is_multicall_stack(const struct perl_stack *stack)
{
	return stack->type == PERL_STACK_SORT || stack->type == PERL_STACK_MULTICALL;
}

// Returns the topmost context that has not been consumed, or NULL.
static __always_inline const struct perl_context *perl_get_top_context(struct perl_walk *p)
{
	__s64 top = p->stack.top;
	if (top < 0)
		return NULL;
	if (top < p->window_start) {
		__u64 count = top + 1;
		barrier_var(count);
		if (count > PERL_CONTEXT_WINDOW_SIZE)
			count = PERL_CONTEXT_WINDOW_SIZE;
		__u64 start = top + 1 - count;
		if (user_read(p->contexts, count * sizeof(*p->contexts),
			      p->stack.contexts + start * sizeof(*p->contexts)))
			return NULL;
		p->window_start = start;
	}
	__u64 index = top - p->window_start;
	barrier_var(index);
	return &p->contexts[index % PERL_CONTEXT_WINDOW_SIZE];
}

static __always_inline int perl_leave_stack(struct perl_walk *p)
{
	if (p->runloop_kind == PERL_RUNLOOP_BLOCK && perl_is_multicall_stack(&p->stack)) {
		p->stack.type = 0;
		return PERL_RANGE_END;
	}
	if (p->stack.previous)
		return perl_enter_stack(p, p->stack.previous) ? STEP_CALLER : TRUNCATED_RUNTIME;
	// The context at which this range should have ended has been popped.
	p->is_misaligned |= p->runloop_kind != PERL_RUNLOOP_MAIN;
	return PERL_RANGE_END;
}

// Returns whether w->perl.call is a sub that C code called, other than through the current runloop.
static __always_inline bool perl_is_foreign_entry_call(const struct perl_walk *p)
{
	if ((p->call.type & PERL_CONTEXT_MASK) != PERL_CONTEXT_SUB)
		return false;
	if (p->call.type & PERL_SUB_IS_MULTICALL)
		return p->runloop_kind != PERL_RUNLOOP_BLOCK;
	// A call that is the last op of a block has no return op either.
	return !p->call.return_op &&
	       (p->runloop_kind == PERL_RUNLOOP_MAIN || p->runloop_kind == PERL_RUNLOOP_EVAL);
}

// Returns whether w->perl.call is the context that the current runloop's C caller pushed.
static __always_inline bool perl_is_runloop_entry_call(const struct perl_walk *p)
{
	const struct perl_call *call = &p->call;
	__u8 type = call->type & PERL_CONTEXT_MASK;
	if (call->return_op)
		return false;
	if (p->runloop_kind == PERL_RUNLOOP_EVAL)
		return type == PERL_CONTEXT_EVAL && call->type & PERL_EVAL_IS_REAL;
	return p->runloop_kind == PERL_RUNLOOP_SUB && type == PERL_CONTEXT_SUB &&
	       !(call->type & PERL_SUB_IS_MULTICALL);
}

// Returns whether `call` is the eval context that call_sv() pushes around a sub for G_EVAL.
static __always_inline bool perl_is_call_sv_eval(const struct perl_context *call)
{
	return (call->type & (PERL_CONTEXT_MASK | PERL_EVAL_IS_REAL)) == PERL_CONTEXT_EVAL &&
	       !call->return_op;
}

static __always_inline int perl_consume_call(struct walk *w, const struct perl_layout *l,
					     const struct perl_context *context)
{
	struct perl_walk *p = &w->perl;
	struct perl_call *call = &p->call;
	*call = (struct perl_call){ context->type, context->cop_address, context->return_op,
				    context->sub };
	p->stack.top_call = context->previous_call;
	if ((call->type & (PERL_CONTEXT_MASK | PERL_SUB_IS_FAKE)) ==
	    (PERL_CONTEXT_SUB | PERL_SUB_IS_FAKE))
		return STEP_CALLER;

	// A returning sub has already cleared its context's CV pointer.
	bool is_eval = (call->type & PERL_CONTEXT_MASK) == PERL_CONTEXT_EVAL;
	int r = PERL_HIDDEN;
	if (is_eval ? !p->innermost || p->cop_address != call->cop_address : call->sub)
		r = perl_record_frame(w, l, is_eval ? PERL_CODE_EVAL : PERL_CODE_SUB);
	if (r != STEP_CALLER && r != PERL_HIDDEN)
		return r;

	p->is_misaligned |= r != PERL_HIDDEN && perl_is_foreign_entry_call(p);
	bool had_entry_call = p->entry_call_seen;
	p->entry_call_seen = perl_is_runloop_entry_call(p) && !(r == PERL_HIDDEN && p->entering);
	p->cop_address = call->cop_address;
	p->return_op = call->return_op;
	p->outside_compilation |= is_eval && call->type & PERL_EVAL_IS_REAL;
	p->innermost = p->entering = false;
	return had_entry_call || (p->entry_call_seen && is_eval) ? PERL_RANGE_END : STEP_CALLER;
}

static __always_inline int perl_consume_context(struct walk *w, const struct perl_layout *l)
{
	struct perl_walk *p = &w->perl;
	struct perl_stack *stack = &p->stack;
	if (p->entry_call_seen && (stack->top < 0 || stack->top != stack->top_call))
		return PERL_RANGE_END;
	// The si_cxsubix chain skips all other contexts. Of those, only a defer block's is
	// relevant.
	if (p->runloop_kind != PERL_RUNLOOP_BLOCK && stack->top > stack->top_call)
		stack->top = stack->top_call;
	if (stack->top < 0)
		return perl_leave_stack(p);

	const struct perl_context *context = perl_get_top_context(p);
	if (!context)
		return TRUNCATED_RUNTIME;
	if (p->entry_call_seen && !perl_is_call_sv_eval(context))
		return PERL_RANGE_END;
	if (stack->top-- == stack->top_call)
		return perl_consume_call(w, l, context);
	return (context->type & PERL_CONTEXT_MASK) == PERL_CONTEXT_DEFER ? PERL_RANGE_END
									 : STEP_CALLER;
}

static long perl_context_callback(__u32 index, struct perl_callback_context *c)
{
	c->walk->perl.result = perl_consume_context(c->walk, c->layout);
	return c->walk->perl.result != STEP_CALLER;
}

BPF_GLOBAL_FUNC int perl_record_main(struct walk *w, const struct perl_layout *l)
{
	if (!w || !l)
		return TRUNCATED_RUNTIME;
	w->perl.call.cop_address = -1; // no caller
	return perl_record_frame(w, l, PERL_CODE_MAIN);
}

// Records the Perl frames of the current runloop invocation. Returns 0 or an enum truncation.
static __always_inline int perl_record_frame_range(struct walk *w, const struct perl_layout *l)
{
	struct perl_walk *p = &w->perl;
	p->entry_call_seen = false;
	bpf_loop(8 * USER_FRAMES_MAX, perl_context_callback,
		 &(struct perl_callback_context){ w, l }, 0);
	if (p->result != PERL_RANGE_END)
		return p->result ?: TRUNCATED_DEPTH;
	return p->runloop_kind == PERL_RUNLOOP_MAIN ? perl_record_main(w, l) : 0;
}
