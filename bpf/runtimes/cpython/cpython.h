// Replaces the native frames of CPython's eval loop with Python frames.
//
// A thread's Python frames form a linked list, and each invocation of the eval loop executes a
// range of it. From 3.11, each invocation has an entry marker on the C stack: a _PyCFrame in 3.11,
// and an entry frame from 3.12. The native frame that contains the marker is the eval loop's,
// however the compiler has split the function. Before 3.11 each invocation executes one frame, and
// the eval loop is identified by its address ranges.
#pragma once

#include "bpf/runtimes/common/runtime_mappings.h"
#include "bpf/runtimes/cpython/thread.h"
#include "bpf/runtimes/cpython/thread_name.h"
#include "bpf/unwind/arch.h"

#define CPYTHON_OWNED_BY_GENERATOR 1

// Beyond this stack depth, interpreter-internal frames between two Python frames are elided. Before
// 3.11 every call has several, and deep recursion would exceed USER_FRAMES_MAX.
#define CPYTHON_ELISION_DEPTH 256
#define CPYTHON_ELIDED_FRAMES_MAX 8

// Maximum frames in one eval loop invocation. Exceeds USER_FRAMES_MAX, because the entry frame is
// found only after all of them.
#define CPYTHON_RANGE_FRAMES_MAX (2 * USER_FRAMES_MAX)

#define CPYTHON_NESTED_INTERPRETERS_MAX 4 // after a gap

static __always_inline void cpython_begin(struct walk *w)
{
	w->cpython.started = false;
	get_process_key(w); // for w->process_key
	interpreter_cache_mapping(w, &w->cpython.last_thread);
}

// ---- Python frames

// Resolves the code object at `address` through the per-sample cache. Returns NULL if it has no
// code record.
static __always_inline const struct cpython_code *
cpython_resolve_code(struct walk *w, const struct cpython_layout *l, __u64 address)
{
	__u64 index = hash_pointer_to_index(address, CPYTHON_SAMPLE_CACHE_ENTRIES);
	struct cpython_code *code = &w->cpython.cached_codes[index];
	if (!address || w->cpython.codes[index] != address) {
		if (!cpython_load_object(w, address, l->code_size))
			return NULL;
		w->cpython.codes[index] = address;
		code->first_traceable =
			2 * (__u64)(__u32)cpython_get_member(w, l->code_first_traceable);
		code->bytecode_copies = cpython_get_member(w, l->code_bytecode_copies);
		__u64 key = cpython_get_code_key(w, l);
		code->serial =
			code_record_lookup(key) ?: cpython_send_code_record(w, l, address, key);
	}
	return code->serial ? code : NULL;
}

// Records or skips the next Python frame. Returns STEP_CALLER or an enum truncation.
BPF_GLOBAL_FUNC int cpython_record_frame(struct walk *w, const struct cpython_layout *l)
{
	if (!w || !l || !cpython_load_frame(w, l, w->cpython.frame))
		return TRUNCATED_RUNTIME;
	struct cpython_walk *py = &w->cpython;
	__u64 frame = py->frame;
	__u8 owner = cpython_get_frame_member(w, frame, l->frame_owner);

	// In 3.11, `is_entry` is the byte before `owner`.
	bool is_entry_frame = l->minor >= 12 && owner >= CPYTHON_OWNED_BY_INTERPRETER;
	py->range_ended =
		is_entry_frame || l->minor < 11 ||
		(l->minor == 11 && (__u8)cpython_get_frame_member(w, frame, l->frame_owner - 1));
	py->frame = cpython_get_frame_member(w, frame, l->frame_previous);
	if (py->frame == py->base_frame)
		py->frame = 0;
	if (is_entry_frame)
		return STEP_CALLER;
	__u64 address = cpython_get_frame_member(w, frame, l->frame_code) & ~CPYTHON_REFERENCE_TAGS;
	const struct cpython_code *code = cpython_resolve_code(w, l, address);
	if (!code)
		return will_retry_after_copy() ? STEP_CALLER : TRUNCATED_RUNTIME;

	__s64 position = cpython_get_frame_member(w, frame, l->frame_instruction);
	if (l->minor < 11) {
		position *= l->minor == 10 ? 2 : 1;
	} else {
		__u64 copy = (__u32)cpython_get_frame_member(w, frame, l->frame_bytecode_copy);
		position -= l->frame_bytecode_copy && copy
				    ? user_read_word(code->bytecode_copies + 8 + 8 * copy)
				    : address + l->code_size;
		// Tracebacks omit frames that have not started, and shim frames that never do.
		if (position < (__s64)code->first_traceable && owner != CPYTHON_OWNED_BY_GENERATOR)
			return STEP_CALLER;
	}
	py->outermost_frame = frame;
	return code_frame_push(w, code->serial, position) ? STEP_CALLER : TRUNCATED_DEPTH;
}

static long cpython_record_callback(__u32 index, struct cpython_context *c)
{
	struct cpython_walk *py = &c->walk->cpython;
	py->result = cpython_record_frame(c->walk, c->layout);
	return py->result != STEP_CALLER || (py->range_ended && !py->is_after_gap) || !py->frame;
}

static long cpython_entry_frame_callback(__u32 index, struct cpython_context *c)
{
	return !cpython_advance_entry_marker(c->walk, c->layout);
}

// Finds the first frame and the entry marker of the next eval loop invocation.
BPF_GLOBAL_FUNC int cpython_begin_next_range(struct walk *w, const struct cpython_layout *l)
{
	if (!w || !l)
		return 0;
	struct cpython_walk *py = &w->cpython;
	py->unmatched_index = 0;
	if (!py->frame) {
		if (py->next_interpreter)
			cpython_find_frames(w, l);
	} else if (l->minor == 11) {
		py->entry_marker = cpython_get_cframe_previous(py->entry_marker);
	} else if (l->minor >= 12) {
		py->entry_marker = py->frame;
		bpf_loop(CPYTHON_RANGE_FRAMES_MAX, cpython_entry_frame_callback,
			 &(struct cpython_context){ w, l }, 0);
	}
	return 0;
}

// Finds the thread's innermost frame. w->mapping must be the interpreter's. Searching the states of
// other threads is expensive, so that is done only if the interpreter is known to be `on_stack`.
static __always_inline void cpython_start(struct walk *w, const struct cpython_layout *l,
					  bool on_stack)
{
	struct cpython_walk *py = &w->cpython;
	__builtin_memset(py, 0, __builtin_offsetof(struct cpython_walk, last_thread));
	py->started = true;
	py->table_offset = w->mapping.table_offset;
	__u64 first = user_read_word(mapping_get_base(&w->mapping) + l->interpreters);
	py->next_interpreter = first;
	py->searches_all_states = on_stack && l->minor == 9;
	cpython_begin_next_range(w, l);
	if (unlikely(!py->frame) && on_stack && !py->searches_all_states) {
		py->searches_all_states = true;
		py->next_interpreter = first;
		cpython_begin_next_range(w, l);
	}
}

// ---- Native frames

static __always_inline int cpython_elide_internal_frames(struct walk *w)
{
	__u32 first = w->cpython.range_end_index, count = w->record.user_frames - first;
	if (first < CPYTHON_ELISION_DEPTH || count > CPYTHON_ELIDED_FRAMES_MAX)
		return 0;
	for (__u32 i = 0; i < CPYTHON_ELIDED_FRAMES_MAX && i < count; i++)
		if (walk_get_frame(w, first + i)->file != w->mapping.file)
			return 0;
	w->record.user_frames = first;
	return 0;
}

static long cpython_shift_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	struct user_frame *frame = walk_get_frame(w, index), saved_frame = *frame;
	if (saved_frame.file % FILE_SLOTS == FILE_CODE) {
		*frame = w->cpython.innermost;
		w->cpython.innermost = saved_frame;
	}
	return 0;
}

// Before 3.11, a surplus eval loop frame means that the innermost invocation had not yet linked its
// Python frame, or had already unlinked it. Moves each recorded Python frame outward by one
// invocation, so that the last one replaces the current native frame.
static __always_inline int cpython_shift_frames(struct walk *w)
{
	struct walk *context = w;
	bpf_loop(w->record.user_frames, cpython_shift_callback, &context, 0);
	struct user_frame last = w->cpython.innermost;
	w->cpython.innermost.file = 0;
	return frame_push(w, last.file, last.file_off) ? unwind_by_rule(w) : TRUNCATED_DEPTH;
}

static __always_inline bool cpython_is_in_eval_loop(const struct cpython_layout *l, __u32 file_off)
{
	return function_range_contains(&l->loop[0], file_off) ||
	       function_range_contains(&l->loop[1], file_off);
}

static __always_inline int cpython_frame_contains_entry_marker(struct walk *w)
{
	__u64 end;
	return w->cpython.frame && w->cpython.entry_marker >= w->regs.values[REG_SP] &&
	       !compute_cfa(&w->regs, &w->stack, &w->rule, &end) && w->cpython.entry_marker < end;
}

static __always_inline int cpython_record_frame_range(struct walk *w,
						      const struct cpython_layout *l)
{
	struct cpython_walk *py = &w->cpython;
	cpython_elide_internal_frames(w);
	__u32 start_index = w->record.user_frames;
	bpf_loop(CPYTHON_RANGE_FRAMES_MAX, cpython_record_callback,
		 &(struct cpython_context){ w, l }, 0);
	if (py->result != STEP_CALLER)
		return py->result;
	py->range_end_index = w->record.user_frames;
	if (l->minor != 9) // whose next state can be identified only at its eval loop
		cpython_begin_next_range(w, l);
	return py->range_end_index == start_index ? STEP_NATIVE : unwind_by_rule(w);
}

BPF_GLOBAL_FUNC int cpython_frame(struct walk *w, __u64 address)
{
	const struct cpython_layout *l = w ? mapping_get_layout(&w->mapping) : NULL;
	if (!l || (w->rule.kind != RULE_CFA && w->rule.kind != RULE_CFA_LOADED))
		return STEP_NATIVE;
	int r = cpu_prepare_step(w, w->chained);
	w->chained = false;
	__u64 base = mapping_get_base(&w->mapping);
	if (r || (l->minor < 11 && !cpython_is_in_eval_loop(l, address - base)))
		return r ?: STEP_NATIVE;

	struct cpython_walk *py = &w->cpython;
	// In 3.9, an eval loop that is starting or returning may not refer to the thread's state.
	if (!py->started || (l->minor == 9 && !py->frame && !py->outermost_frame)) {
		cpython_start(w, l, true);
		if (l->minor < 11 && py->frame)
			py->innermost = (struct user_frame){ w->mapping.file, address - base };
	} else if (l->minor == 9 && !py->frame) {
		cpython_begin_next_range(w, l);
	}
	if (l->minor < 11 ? py->frame : cpython_frame_contains_entry_marker(w))
		return cpython_record_frame_range(w, l);
	// Finalization frees the states of daemon threads.
	py->lacks_frames |= !py->frame && !py->outermost_frame && w->record.user_frames &&
			    cpython_is_in_eval_loop(l, address - base);
	if (l->minor >= 11 && !py->unmatched_index && py->entry_marker < w->regs.values[REG_SP])
		py->unmatched_index = w->record.user_frames;
	return py->innermost.file ? cpython_shift_frames(w) : STEP_NATIVE;
}

// ---- After a failure of native unwinding

// Records a gap frame and all remaining Python frames.
BPF_GLOBAL_FUNC int cpython_resume(struct walk *w)
{
	const struct cpython_layout *l = w ? mapping_get_layout(&w->mapping) : NULL;
	if (!l)
		return STEP_NATIVE;
	struct cpython_walk *py = &w->cpython;
	if (l->minor == 9)
		py->searches_all_states = false; // the next eval loop's frame is unknown
	if (!py->started)
		cpython_start(w, l, false);
	else if (l->minor == 9 && !py->frame)
		cpython_begin_next_range(w, l);
	if (!py->frame || w->record.user_frames < py->range_end_index)
		return STEP_NATIVE;
	// Native frames beyond the entry marker are callers of the next Python frame.
	if (py->unmatched_index && py->unmatched_index < w->record.user_frames)
		w->record.user_frames = py->unmatched_index;
	if (!gap_push(w))
		return w->result;

	py->is_after_gap = true;
	py->result = STEP_CALLER;
#pragma unroll
	for (int i = 0; i < CPYTHON_NESTED_INTERPRETERS_MAX && py->frame && !py->result; i++) {
		bpf_loop(CPYTHON_RANGE_FRAMES_MAX, cpython_record_callback,
			 &(struct cpython_context){ w, l }, 0);
		cpython_begin_next_range(w, l);
	}
	return py->result == TRUNCATED_DEPTH ? TRUNCATED_DEPTH : w->result;
}

// Marks a stack that lacks Python frames. If some remain at the root, native unwinding has skipped
// their eval loop.
static __always_inline void cpython_end(struct walk *w)
{
	if (!w->cpython.started)
		return;
	if (!w->cpython.frame && w->cpython.outermost_frame)
		cpython_update_thread_name(w);
	if (!unlikely((w->cpython.frame || w->cpython.lacks_frames) && w->result == STEP_ROOT))
		return;
	w->result = TRUNCATED_RUNTIME;
	if (w->cpython.unmatched_index && !w->record.truncated &&
	    runtime_find_mapping(w, RUNTIME_CPYTHON) && cpython_resume(w) == TRUNCATED_DEPTH)
		w->result = TRUNCATED_DEPTH;
}
