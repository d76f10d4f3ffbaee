// Finds the innermost Python frame of the sampled thread.
//
// CPython finds a PyThreadState through libc's thread-local storage. This searches the
// interpreters' thread lists instead, which do not depend on the libc or on how CPython is linked.
//
// A state's thread_id is that of the thread that created it, and a server such as uWSGI uses it on
// another. From 3.10, a state therefore belongs to the thread whose stack has its entry marker. In
// 3.9 it belongs to the thread whose eval loop refers to both the state and its innermost frame.
#pragma once

#include "bpf/runtimes/common/gap.h"
#include "bpf/runtimes/cpython/frame_window.h"

#define CPYTHON_SEARCH_MAX 16384 // threads, interpreters, and frames up to an entry frame
#define CPYTHON_THREAD_CACHE_ENTRIES 2048
#define CPYTHON_CALLEE_SAVED_BYTES 128 // below a frame, where its callee saves its registers
#define CPYTHON_FIRST_STATE 1	       // as `candidate`: the head of the list has not been read yet

// Cache of PyThreadState addresses. An entry is validated against the memory that it points to.
DEFINE_CACHE(cpython_thread_cache, __u64, CPYTHON_THREAD_CACHE_ENTRIES)

// Accessors for _PyCFrame.
static __always_inline __u64 cpython_get_cframe_frame(const struct cpython_layout *l, __u64 cframe)
{
	return user_read_word(cframe + (l->minor == 11 ? 8 : 0));
}

static __always_inline __u64 cpython_get_cframe_previous(__u64 cframe)
{
	return user_read_word(cframe + 16);
}

// Sets `frame` to the innermost one of `state` if that can be in use on the sampled thread.
static __always_inline void cpython_load_state(struct cpython_walk *py,
					       const struct cpython_layout *l, __u64 state,
					       bool accepts_any_thread_id)
{
	py->has_own_thread_id =
		py->thread_pointer - user_read_word(state + l->thread_id) <= PTHREAD_DISTANCE_MAX;
	if ((!py->has_own_thread_id && !accepts_any_thread_id) ||
	    user_read_word(state + l->thread_interpreter) != py->interpreter)
		return;
	py->state = state;
	py->frame = py->entry_marker = user_read_word(state + l->thread_frame);
	if (l->thread_base_frame)
		py->base_frame = user_read_word(state + l->thread_base_frame);
	if (py->frame == py->base_frame)
		py->frame = 0;
	if (l->minor < 11)
		py->entry_marker = l->thread_cframe ? user_read_word(state + l->thread_cframe) : 0;
	else if (l->minor <= 12)
		py->frame = cpython_get_cframe_frame(l, py->entry_marker);
	if (l->minor == 12)
		py->entry_marker = py->frame;
}

// Copies the stack around the current native frame, an eval loop's, into the window. Its arguments
// are in that frame, in its caller's, or among the registers that its callee has saved.
static __always_inline void cpython_load_eval_loop_stack(struct walk *w)
{
	struct cpython_walk *py = &w->cpython;
	py->window_end = 0;
	user_read(py->window, sizeof(py->window),
		  w->regs.values[REG_SP] - CPYTHON_CALLEE_SAVED_BYTES);
}

// Returns whether the window has the addresses of the loaded state and of its innermost frame.
// Either can be stale, because a thread creates states for others, and frames are reused.
static __always_inline bool cpython_eval_loop_refers_to_state(const struct cpython_walk *py)
{
	__u64 lacks_state = ~0ULL, lacks_frame = ~0ULL;
	// The sign bit of `x | -x` is set unless x is 0. The verifier has no branches to explore.
	for (int i = 0; i < CPYTHON_WINDOW_BYTES / 8; i++) {
		__u64 state = py->window[i] ^ py->state, frame = py->window[i] ^ py->frame;
		lacks_state &= state | -state;
		lacks_frame &= frame | -frame;
	}
	return !((lacks_state | lacks_frame) >> 63);
}

// Returns whether the loaded state is in use on the sampled thread.
static __always_inline bool cpython_owns_state(struct walk *w, const struct cpython_layout *l)
{
	const struct cpython_walk *py = &w->cpython;
	if (l->minor == 9 && py->searches_all_states)
		return cpython_eval_loop_refers_to_state(py);
	// A thread's stack ends at its TCB, and the main thread's is above all other mappings.
	__u64 sp = w->regs.values[REG_SP],
	      end = py->thread_pointer > sp ? py->thread_pointer : ~0ULL;
	bool is_in_range = py->entry_marker >= sp && py->entry_marker < end;
	if (is_in_range == py->has_own_thread_id || !py->entry_marker)
		return py->has_own_thread_id;

	// On a fiber's stack or a signal stack, that range means nothing. The main thread's stack
	// contains the environment.
	__u64 stack_end = stack_find_end(w, sp);
	if (is_in_range)
		return py->entry_marker < stack_end;
	struct mm_struct *mm = (void *)w->mm;
	return stack_end != py->thread_pointer &&
	       BPF_CORE_READ(mm, env_start) - sp >= stack_end - sp;
}

static long cpython_search_callback(__u32 index, struct cpython_context *c)
{
	struct cpython_walk *py = &c->walk->cpython;
	const struct cpython_layout *l = c->layout;
	if (py->frame && l->minor >= 12 && cpython_advance_entry_marker(c->walk, l))
		return 0;
	__u64 interpreter = py->frame || py->candidate ? py->interpreter : py->next_interpreter;
	__u64 *slot = cpython_thread_cache_at(hash_word(py->thread_pointer, interpreter));
	if (!slot)
		return 1;
	if (py->frame) {
		py->is_verified = cpython_owns_state(c->walk, l);
		if (py->is_verified && READ_ONCE(*slot) != py->state)
			*slot = py->state;
		if (!py->is_verified)
			py->frame = 0;
		return py->is_verified;
	}

	__u64 state = py->candidate;
	if (state == CPYTHON_FIRST_STATE) {
		py->candidate = user_read_word(py->interpreter + l->interpreter_threads);
	} else if (state) {
		cpython_load_state(py, l, state, py->searches_all_states);
		py->candidate = user_read_word(state + l->thread_next);
	} else {
		py->interpreter = py->next_interpreter;
		if (!py->interpreter)
			return 1;
		py->next_interpreter = user_read_word(py->interpreter + l->interpreter_next);
		py->has_subinterpreters |= py->next_interpreter != 0;
		py->candidate = CPYTHON_FIRST_STATE;
		state = READ_ONCE(*slot);
		if (state)
			cpython_load_state(py, l, state, true);
	}
	return 0;
}

// Advances to the next interpreter in which the thread has frames, and sets `frame` and
// `entry_marker`. The list is ordered newest first, and a newer interpreter is the callee of an
// older one.
static __always_inline void cpython_find_frames(struct walk *w, const struct cpython_layout *l)
{
	struct cpython_walk *py = &w->cpython;
	py->thread_pointer = cpu_get_thread_pointer();
	py->candidate = py->is_verified = 0;
	if (l->minor == 9 && py->searches_all_states)
		cpython_load_eval_loop_stack(w);
	bpf_loop(CPYTHON_SEARCH_MAX, cpython_search_callback, &(struct cpython_context){ w, l }, 0);
	// The loop ends before the entry frame in a deep recursion.
	if (!py->is_verified && !py->has_own_thread_id)
		py->frame = 0;
}
