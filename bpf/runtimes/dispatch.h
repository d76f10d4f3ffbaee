// Dispatches from the native unwinder to the hooks of the language runtimes.
#pragma once

#include "bpf/abi/runtime_list.h"
#include "bpf/runtimes/beam/beam.h"
#include "bpf/runtimes/common/code_records.h"
#include "bpf/runtimes/common/gap.h"
#include "bpf/runtimes/common/runtime_mappings.h"
#include "bpf/runtimes/cpython/cpython.h"
#include "bpf/runtimes/dotnet/dotnet.h"
#include "bpf/runtimes/go/go.h"
#include "bpf/runtimes/hotspot/hotspot.h"
#include "bpf/runtimes/lua/lua.h"
#include "bpf/runtimes/luajit/luajit.h"
#include "bpf/runtimes/otel/otel.h"
#include "bpf/runtimes/perl/perl.h"
#include "bpf/runtimes/php/php.h"
#include "bpf/runtimes/ruby/ruby.h"
#include "bpf/runtimes/v8/v8.h"

// Called before the first frame.
static __always_inline void runtimes_begin(struct walk *w)
{
	w->code_bytes = 0;
	w->process_key = 0;
	w->jit_lookup_done = false;
	w->jit.descriptor.runtime = RUNTIME_NONE;
	w->runtimes_entered = 0;
	go_begin(w);
}

// The recorder redirects calls to the functions of unloaded runtimes to this stub, which it finds
// by name (recorder/sampler/bpf_object.c).
BPF_GLOBAL_FUNC int unloaded_runtime_stub(void)
{
	return 0;
}

// A load-time constant, so the verifier skips the code of an unloaded runtime as dead.
#define RUNTIME_IS_LOADED(runtime) (settings.runtimes & RUNTIME_BIT(runtime))
#define RUNTIME_WAS_ENTERED(w, runtime) \
	(RUNTIME_IS_LOADED(runtime) && (w)->runtimes_entered & RUNTIME_BIT(runtime))

// Returns the runtime of the current frame. If that runtime has a JIT, w->jit is its mapping.
static __always_inline enum runtime frame_get_runtime(struct walk *w)
{
	if (w->mapping.file == FILE_ANONYMOUS) {
		if (!w->jit_lookup_done)
			jit_lookup_cached(w);
		return w->jit.descriptor.runtime;
	}
	if (w->mapping.state != TABLE_READY)
		return RUNTIME_NONE;
	if (w->mapping.descriptor.runtime == RUNTIME_READY_TO_RUN)
		return RUNTIME_DOTNET;
	// Ahead-of-time compiled code does not indicate where its runtime is mapped.
	if (mapping_has_runtime(&w->mapping, RUNTIMES_WITH_JIT) && w->rule.kind < RULE_RUNTIME &&
	    (!w->jit.descriptor.runtime || w->jit.file != w->mapping.file))
		jit_cache_mapping(w);
	return w->mapping.descriptor.runtime;
}

#define ENTER_RUNTIME(id, name)                               \
	do {                                                  \
		if (!(w->runtimes_entered & RUNTIME_BIT(id))) \
			name##_begin(w);                      \
		w->runtimes_entered |= RUNTIME_BIT(id);       \
	} while (0)

// A runtime is loaded before any unwind table refers to it, but the running program may be from the
// previous load.
#define RUNTIME_FRAME_CASE(id, name, on_demand, ...) \
	RUNTIME_IF(on_demand, CALL_FRAME_HOOK(id, name))
#define CALL_FRAME_HOOK(id, name)                       \
	case id:                                        \
		if (!RUNTIME_IS_LOADED(id))             \
			return TRUNCATED_TABLE_PENDING; \
		ENTER_RUNTIME(id, name);                \
		return name##_frame(w, address);

// Called for a frame in a runtime's file or in anonymous memory, before it is recorded. The runtime
// may record its own frames, and then either steps to the caller or returns STEP_NATIVE.
static __always_inline int runtimes_frame(struct walk *w, __u64 address)
{
	switch (frame_get_runtime(w)) {
		EACH_RUNTIME(RUNTIME_FRAME_CASE)
	default:
		return STEP_NATIVE;
	}
}

// Called for a frame in non-executable memory. YJIT's code pages are not executable while it writes
// to them.
static __always_inline int runtimes_unmapped_frame(struct walk *w)
{
	int r = RUNTIME_WAS_ENTERED(w, RUNTIME_RUBY) ? ruby_jit_frame(w) : STEP_NATIVE;
	return r == STEP_NATIVE ? TRUNCATED_NO_MAPPING : r;
}

// Steps over a frame whose rule is RULE_RUNTIME or above.
static __always_inline int runtimes_step(struct walk *w)
{
	return w->mapping.descriptor.runtime == RUNTIME_GO ? go_step(w) : TRUNCATED_UNSUPPORTED;
}

// Sets w->mapping, and w->jit for a JIT, to the file of `runtime`. Returns false if the sampled
// process does not have it.
static __always_inline bool runtimes_select(struct walk *w, enum runtime runtime)
{
	if (!(RUNTIMES_WITH_JIT & RUNTIME_BIT(runtime)))
		return runtime_find_mapping(w, runtime);
	if (!w->jit_lookup_done && runtime_find_mapping(w, RUNTIME_NONE))
		w->jit = w->mapping;
	w->jit_lookup_done = true;
	w->mapping = w->jit;
	return w->jit.descriptor.runtime == runtime;
}

#define CALL_RESUME_HOOK(id, name, on_demand, has_jit, has_end_hook, can_resume, ...) \
	RUNTIME_IF(                                                                   \
		can_resume, if (RUNTIME_IS_LOADED(id) && runtimes_select(w, id)) {    \
			ENTER_RUNTIME(id, name);                                      \
			int r = name##_resume(w);                                     \
			if (r != STEP_NATIVE)                                         \
				return r;                                             \
		})

// Called when a step has returned w->result, which is neither STEP_CALLER nor STEP_ROOT. Returns
// the result that replaces it.
//
// NAME_resume() gets the leaf's stack pointer, because the last one may be invalid. It returns
// STEP_NATIVE if the thread has no further frames of that runtime. Otherwise it records a gap, and
// either records those frames and returns a truncation, or sets w->regs and returns STEP_CALLER.
BPF_GLOBAL_FUNC int runtimes_resume(struct walk *w)
{
	if (!w || !is_native_failure(w->result))
		return w ? w->result : TRUNCATED_UNSUPPORTED;
	w->go.failed_sp = w->regs.values[REG_SP];
	w->regs.values[REG_SP] = cpu_read_stack_pointer(w->user_regs);
	EACH_RUNTIME(CALL_RESUME_HOOK)
	return go_select_mapping(w) && go_resume(w) == STEP_CALLER ? STEP_CALLER : w->result;
}

#define CALL_END_HOOK(id, name, on_demand, has_jit, has_end_hook, ...) \
	RUNTIME_IF(has_end_hook, if (RUNTIME_WAS_ENTERED(w, id)) name##_end(w);)

// Called after the last frame. Runs the end hooks and adds labels.
static __always_inline void runtimes_end(struct walk *w, struct task_struct *task)
{
	EACH_RUNTIME(CALL_END_HOOK)
	struct otel_process *otel = otel_get_process(w);
	bool published = otel && otel->header && otel_push_context(w, otel->header);
	go_end(w);
	if (otel)
		otel_end(w, otel, published);
}
