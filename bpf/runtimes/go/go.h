// Unwinds Go code across stack switches.
//
// A thread has a system stack, for the scheduler and C code, and runs each goroutine on a separate
// stack. A switch saves the stack pointer of the old stack in its g, and loads the saved stack
// pointer of the new stack. At any instruction, a frame's stack pointer therefore shows whether its
// function has already switched.
#pragma once

#include "bpf/runtimes/common/gap.h"
#include "bpf/runtimes/common/runtime_mappings.h"
#include "bpf/runtimes/go/labels.h"
#include "bpf/runtimes/go/thread.h"
#include "bpf/unwind/rules.h"

// Maximum distance between the saved system stack pointer and the stack pointer of a function that
// has just switched. Its callees are further away.
#define GO_SWITCH_SLACK 16

#define GO_SYSCALL_SP 16 // offset of g.syscallsp from g.sched.lr

static __always_inline void go_begin(struct walk *w)
{
	w->go.loaded = false;
	w->go.rescheduled = false;
}

// Fills in w->go, and returns whether the runtime's layout is known.
static __always_inline bool go_load_stacks(struct walk *w)
{
	const struct go_layout *layout = go_get_layout(&w->mapping);
	if (!layout)
		return false;
	struct go_stacks *s = &w->go;
	if (s->loaded)
		return true;

	struct go_g g = {};
	__u64 m = go_get_current_m(w, &w->mapping, layout);
	s->system_sp = m ? user_read_word(user_read_word(m) + offsetof(struct go_g, sched_sp)) : 0;
	s->goroutine = m ? user_read_word(m + layout->m_curg) : 0;
	if (s->goroutine)
		user_read(&g, sizeof(g), (void *)s->goroutine);
	s->low = g.stack_low;
	s->high = g.stack_high;
	s->goroutine_sp = g.sched_sp;
	s->mapping_start = w->mapping.start;
	s->is_in_callback = s->has_resumed = false;
	s->loaded = true;
	return true;
}

// Returns whether the current frame is the first on the system stack and uses at most `size` bytes
// of it.
static __always_inline bool go_is_first_system_frame(const struct walk *w, __u64 size)
{
	return w->go.system_sp - w->regs.values[REG_SP] <= size + GO_SWITCH_SLACK;
}

// Unwinds a frame that spans both stacks. Its return address is on the stack that it switched from,
// where its stack pointer was `sp`.
static __always_inline int go_step_at(struct walk *w, __u64 sp)
{
	w->regs.values[REG_SP] = sp;
	return sp ? unwind_by_rule(w) : TRUNCATED_BAD_FRAME;
}

// morestack never returns: the goroutine restarts in the prologue that called it.
static __always_inline int go_unwind_morestack(struct walk *w, const struct go_layout *layout)
{
	const struct go_stacks *s = &w->go;
	if (!s->goroutine || s->rescheduled)
		return STEP_ROOT;
	w->regs.pc = user_read_word(s->goroutine + offsetof(struct go_g, sched_pc)) - 1;
	w->regs.interrupted = true;
	w->regs.values[REG_SP] = s->goroutine_sp;
	w->regs.saved_at[SAVED_FP] = w->regs.saved_at[SAVED_BASE_REGISTER] = SAVED_LOST;
	go_cpu_set_link(w, user_read_word(s->goroutine + layout->g_sched_lr));
	return STEP_CALLER;
}

static __always_inline int go_unwind_asmcgocall(struct walk *w, const struct go_layout *layout)
{
	if (w->go.goroutine && go_is_first_system_frame(w, layout->cgo_frame_size))
		return go_step_at(w, w->go.goroutine_sp);

	// It was called on the system stack or in a signal handler, and only aligned the stack.
	__u64 sp = w->regs.values[REG_SP];
	if (w->regs.interrupted)
		return TRUNCATED_UNSUPPORTED;
	return go_step_at(w, user_read_word(sp + layout->cgo_saved_sp));
}

// cgocallback has a frame of the same size on each stack. The callers of its goroutine frame are
// the frames that called C. Its system frame holds the system stack pointer from that earlier call.
static __always_inline int go_unwind_cgocallback(struct walk *w, bool on_goroutine)
{
	struct go_stacks *s = &w->go;
	__u64 sp = w->regs.values[REG_SP];
	if (on_goroutine) {
		s->goroutine_sp = sp + w->rule.cfa_off;
		s->is_in_callback = true;
		sp = s->system_sp;
	}
	if (sp == s->system_sp)
		s->system_sp = user_read_word(sp + GO_CALLBACK_SAVED_SP);
	return go_step_at(w, sp);
}

BPF_GLOBAL_FUNC int go_step_over_switch(struct walk *w, __u32 kind)
{
	if (!w)
		return TRUNCATED_UNSUPPORTED;
	const struct go_layout *layout = go_get_layout(&w->mapping);
	if (!layout || !go_load_stacks(w))
		return kind == GO_RULE_MCALL ? STEP_ROOT : TRUNCATED_UNSUPPORTED;

	const struct go_stacks *s = &w->go;
	bool on_goroutine = w->regs.values[REG_SP] - s->low < s->high - s->low;
	if (kind == GO_RULE_CGOCALLBACK)
		return go_unwind_cgocallback(w, on_goroutine);

	// mcall, gogo and morestack make calls without a frame, which overwrites the link register.
	if (!CALL_PUSHES_RETURN_ADDRESS && (kind == GO_RULE_MCALL || kind == GO_RULE_GOGO))
		return STEP_ROOT;
	if (!CALL_PUSHES_RETURN_ADDRESS && kind == GO_RULE_MORESTACK && on_goroutine)
		return TRUNCATED_UNSUPPORTED;
	if (on_goroutine)
		return kind == GO_RULE_GOGO ? STEP_ROOT : unwind_by_rule(w);

	switch (kind) {
	case GO_RULE_SYSTEMSTACK:
		return go_is_first_system_frame(w, 0) ? go_step_at(w, s->goroutine_sp)
						      : unwind_by_rule(w);
	case GO_RULE_MORESTACK:
		return go_unwind_morestack(w, layout);
	case GO_RULE_ASMCGOCALL:
		return go_unwind_asmcgocall(w, layout);
	case GO_RULE_CLONE: // a new thread has no saved system stack pointer yet
		return s->system_sp ? unwind_by_rule(w) : STEP_ROOT;
	case GO_RULE_GOGO:
		return unwind_by_rule(w);
	default: // after mcall, the goroutine may be running elsewhere
		return STEP_ROOT;
	}
}

static __always_inline int go_step(struct walk *w)
{
	__u32 kind = w->rule.kind;
	w->rule.kind = RULE_CFA;
	if (kind == GO_RULE_WRAPPER)
		w->record.user_frames -= !w->regs.interrupted;
	else if (kind == GO_RULE_SCHEDULE)
		w->go.rescheduled = true;
	else if (kind != GO_RULE_INJECTED)
		return go_step_over_switch(w, kind);

	int r = unwind_by_rule(w);
	if (r != STEP_CALLER || kind != GO_RULE_INJECTED)
		return r;
	w->regs.interrupted = true;
	return go_cpu_unwind_injected_call(w) ? STEP_CALLER : TRUNCATED_STACK_READ;
}

// Returns whether s->goroutine_sp is that of an asmcgocall() frame that has not been unwound. A cgo
// call first saves its own stack pointer as g.syscallsp.
static __always_inline bool go_is_in_cgo_call(const struct go_stacks *s,
					      const struct go_layout *layout)
{
	if (!s->goroutine || s->is_in_callback)
		return s->goroutine;
	return !s->has_resumed &&
	       s->goroutine_sp < user_read_word(s->goroutine + layout->g_sched_lr + GO_SYSCALL_SP);
}

// Sets w->mapping to the file that has the Go runtime, and returns whether there is one.
static __always_inline bool go_select_mapping(struct walk *w)
{
	return w->go.loaded ? mapping_find(w, w->go.mapping_start)
			    : runtime_find_mapping(w, RUNTIME_GO);
}

// Called after a failure of native unwinding. If that was in C code that a goroutine
// has called, records a gap frame, and continues in the goroutine. Otherwise returns STEP_NATIVE.
BPF_GLOBAL_FUNC int go_resume(struct walk *w)
{
	if (!w)
		return STEP_NATIVE;
	struct go_stacks *s = &w->go;
	const struct go_layout *layout = go_get_layout(&w->mapping);
	if (!layout || !layout->cgo_body || !go_load_stacks(w) ||
	    s->failed_sp - s->low < s->high - s->low || !go_is_in_cgo_call(s, layout))
		return STEP_NATIVE;
	s->is_in_callback = false;
	s->has_resumed = true;

	gap_continue_at(w, 0, s->goroutine_sp, 0);
	rule_find(w, layout->cgo_body);
	if (w->rule.kind != GO_RULE_ASMCGOCALL)
		return STEP_NATIVE;
	w->rule.kind = RULE_CFA;
	// The goroutine of a thread that C created has no caller.
	return unwind_by_rule(w) == STEP_CALLER &&
			       w->regs.pc - w->mapping.start < w->mapping.size && gap_push(w)
		       ? STEP_CALLER
		       : STEP_NATIVE;
}

// Lets the scan of parked goroutines find a runtime that is in a library.
static __always_inline void go_cache_runtime(struct walk *w, const struct mapping *mapping)
{
	const struct go_layout *layout = go_get_layout(mapping);
	if (!layout || !layout->allgs || w->record.kind == SAMPLE_GOROUTINE)
		return;
	w->mapping = *mapping;
	runtime_cache_mapping(w);
}

// Adds the goroutine's labels, using the layout of any Go file among the walk's mappings.
static __always_inline void go_end(struct walk *w)
{
#pragma nounroll
	for (__u32 i = 0; i < WALK_MAPPINGS_MAX && i < w->mapping_count; i++) {
		const struct mapping *mapping = &w->mappings[i];
		if (mapping->descriptor.runtime != RUNTIME_GO || mapping->state != TABLE_READY)
			continue;
		if (settings.goroutines)
			go_cache_runtime(w, mapping);
		if (go_add_labels(w, i))
			return;
	}
}
