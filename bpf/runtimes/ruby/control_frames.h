// Replaces the native frames of vm_exec() with the thread's Ruby frames.
//
// Control frames (rb_control_frame_t) form an array. Each invocation of vm_exec() executes a range
// of it, which ends at a frame with VM_FRAME_FLAG_FINISH. See bpf/runtimes/common/interleave.h for
// the merge. Ruby tolerates a skew of one: the innermost vm_exec() has popped its last frame, or
// its first frame has been pushed before the call.
#pragma once

#include "bpf/runtimes/common/interleave.h"
#include "bpf/runtimes/common/tls.h"
#include "bpf/runtimes/ruby/code_record.h"
#include "bpf/runtimes/ruby/thread_name.h"

#define RUBY_ENVIRONMENTS_MAX 64 // block nesting depth
#define RUBY_METHOD_CACHE_ENTRIES 32

// Offsets in rb_control_frame_t.
#define RUBY_FRAME_PC_OFFSET 0
#define RUBY_FRAME_ISEQ_OFFSET 16
#define RUBY_FRAME_EP_OFFSET 32

#define RUBY_DEFINITION_ID_OFFSET 32 // original_id; method_serial follows

// VM_ENV_FLAG_*, VM_FRAME_FLAG_* and VM_FRAME_MAGIC_* of vm_core.h.
#define RUBY_ENV_FLAG_LOCAL 0x2
#define RUBY_FRAME_FLAG_FINISH 0x20
#define RUBY_MAGIC_MASK 0x7fff0001
#define RUBY_MAGIC_TOP 0x44440001
#define RUBY_MAGIC_CFUNC 0x55550001
#define RUBY_MAGIC_IFUNC 0x66660001
#define RUBY_MAGIC_EVAL 0x77770001
#define RUBY_MAGIC_RESCUE 0x78880001
#define RUBY_MAGIC_DUMMY 0x79990001

// The environment data of a frame: ep[-2], ep[-1] and ep[0].
struct ruby_environment {
	__u64 method; // method entry, cref, or an svar that holds either
	__u64 outer;  // previous ep with two tag bits; block handler if local
	__u64 flags;
};

struct ruby_stack {
	// Base of the VM stack. Values grow up from here, and control frames down from its end.
	__u64 start;
	__u64 first_frame, end; // bounds of the control frames
	__u64 frame;		// next control frame to read
	bool in_rescue;		// the previous frame represents the next one too
	bool starts_with_finish;
	struct ruby_environment environment;
	struct ruby_code code;
	struct ruby_method methods[RUBY_METHOD_CACHE_ENTRIES]; // per-sample cache
	struct stack_memory frames, values;
	struct interleave merge;
};

DEFINE_LARGE_SCRATCH(ruby_stacks, struct ruby_stack)

// ---- Control frames

static __always_inline bool ruby_window_contains(const struct ruby_stack *s, __u64 ep)
{
	return ep - 16 >= s->values.start && ep < s->values.start + s->values.size;
}

// Moves the window over the VM stack so that it ends at `ep`: the callers' environments are at
// lower addresses, unless a Proc has moved them to the heap.
static __always_inline void ruby_move_window(struct ruby_stack *s, __u64 ep)
{
	__u64 page_offset = ep % PAGE_BYTES_MIN,
	      max_distance = WINDOW_BYTES - WINDOW_BYTES_BELOW - 8;
	if (ep >= s->start && ep < s->end && !ruby_window_contains(s, ep))
		stack_fill(&s->values,
			   ep - (page_offset < max_distance ? page_offset : max_distance));
}

static __always_inline bool ruby_load_environment(struct ruby_stack *s, __u64 ep)
{
	__u64 index = (ep - 16 - s->values.start) / 8;
	barrier_var(index);
	if (index > WINDOW_BYTES / 8 - 3 || !ruby_window_contains(s, ep))
		return !user_read(&s->environment, sizeof(s->environment), (void *)(ep - 16));
	s->environment = *(struct ruby_environment *)&s->values.words[index];
	return true;
}

// Sets s->code.method from the loaded environment. Returns STEP_CALLER on success, STEP_ROOT if the
// environment has no method entry, or TRUNCATED_RUNTIME.
static __always_inline int ruby_load_method(struct ruby_stack *s)
{
	__u64 address = s->environment.method;
	struct ruby_method *cached =
		&s->methods[hash_pointer_to_index(address, RUBY_METHOD_CACHE_ENTRIES)];
	s->code.in_eval |= (s->environment.flags & RUBY_MAGIC_MASK) == RUBY_MAGIC_EVAL;
	if (!address)
		return STEP_ROOT;
	if (cached->address != address) {
		__u64 *words = s->code.body;
		user_read(words, 40, (void *)address);
		if ((words[0] & RUBY_IMEMO_MASK) == RUBY_IMEMO_SVAR) {
			if (!words[1])
				return STEP_ROOT;
			user_read(words, 40, (void *)words[1]);
		}
		if ((words[0] & RUBY_IMEMO_MASK) == RUBY_IMEMO_CREF)
			return STEP_ROOT;
		if ((words[0] & RUBY_IMEMO_MASK) != RUBY_IMEMO_MENT ||
		    user_read(words, 16, (void *)(words[2] + RUBY_DEFINITION_ID_OFFSET)))
			return TRUNCATED_RUNTIME;
		*cached = (struct ruby_method){ address, words[4], words[0], words[1] };
	}
	s->code.method = *cached;
	return STEP_CALLER;
}

BPF_GLOBAL_FUNC int ruby_load_outer_method(struct ruby_stack *s)
{
	return s && ruby_load_environment(s, s->environment.outer & ~3ULL) ? ruby_load_method(s)
									   : TRUNCATED_RUNTIME;
}

// Searches the enclosing environments too, because a block has no method entry of its own.
static __always_inline bool ruby_find_method(struct ruby_stack *s)
{
	s->code.in_eval = false;
	s->code.method = (struct ruby_method){};
	int r = ruby_load_method(s);
	for (int i = 0; r == STEP_ROOT && !(s->environment.flags & RUBY_ENV_FLAG_LOCAL); i++)
		r = i < RUBY_ENVIRONMENTS_MAX ? ruby_load_outer_method(s) : TRUNCATED_RUNTIME;
	return r == STEP_CALLER || (r == STEP_ROOT && s->code.iseq);
}

// Records the next control frame, unless backtraces omit it.
static __always_inline int ruby_record_control_frame(struct walk *w, struct interleave *m,
						     struct ruby_stack *s)
{
	if (s->frame >= s->end) {
		m->in_range = false;
		return STEP_CALLER;
	}
	__u64 ep;
	if (!stack_read(&s->frames, s->frame + RUBY_FRAME_PC_OFFSET, &s->code.pc) ||
	    !stack_read(&s->frames, s->frame + RUBY_FRAME_ISEQ_OFFSET, &s->code.iseq) ||
	    !stack_read(&s->frames, s->frame + RUBY_FRAME_EP_OFFSET, &ep))
		return TRUNCATED_RUNTIME;
	ruby_move_window(s, ep);
	if (!ruby_load_environment(s, ep) || !(s->environment.flags & 1))
		return TRUNCATED_RUNTIME;
	__u64 flags = s->environment.flags, magic = flags & RUBY_MAGIC_MASK;
	s->starts_with_finish |= s->frame == s->first_frame && flags & RUBY_FRAME_FLAG_FINISH;
	// JIT code stores the pc only before a call.
	bool is_pc_stale = w->ruby.is_in_jit_code && s->frame == s->first_frame;
	s->frame += w->ruby.layout.control_frame_size;
	m->is_exhausted = m->has_gap && s->frame >= s->end;

	// The frames that are pushed to load a file have the FINISH flag, but no vm_exec()
	// invocation.
	if (magic == RUBY_MAGIC_DUMMY || magic == RUBY_MAGIC_IFUNC ||
	    (magic == RUBY_MAGIC_TOP && !s->code.pc))
		return STEP_CALLER;
	if (flags & RUBY_FRAME_FLAG_FINISH)
		interleave_end_range(m);
	bool hidden = s->in_rescue;
	s->in_rescue = magic == RUBY_MAGIC_RESCUE && w->ruby.layout.version >= 34;
	if (hidden)
		return STEP_CALLER;

	if (magic == RUBY_MAGIC_CFUNC)
		s->code.iseq = 0;
	if (magic == RUBY_MAGIC_CFUNC || is_pc_stale)
		s->code.pc = 0;
	int r = ruby_find_method(s) ? ruby_record_frame(w, &s->code) : TRUNCATED_RUNTIME;
	return r == TRUNCATED_RUNTIME && will_retry_after_copy() ? STEP_CALLER : r;
}

// ---- Merging with the native frames

static __always_inline bool ruby_match_loop_frame(const struct walk *w, const struct ruby_stack *s,
						  struct user_frame frame)
{
	return frame.file == w->ruby.file &&
	       function_range_contains(&w->ruby.layout.exec, frame.file_off);
}

DEFINE_INTERLEAVE(ruby, ruby_match_loop_frame, ruby_record_control_frame)

static __always_inline void ruby_merge(struct walk *w, struct ruby_stack *s, int skew)
{
	interleave_reset(w, &s->merge, w->ruby.exec_count, skew);
	s->frame = s->first_frame;
	s->in_rescue = s->starts_with_finish = false;
	ruby_interleave(w, &s->merge, s);
}

// Locates the thread's control frames. Returns false if there are none, or if they belong to a
// different native stack.
BPF_GLOBAL_FUNC int ruby_find_frames(struct walk *w, struct ruby_stack *s)
{
	if (!w || !s)
		return false;
	const struct ruby_walk *rb = &w->ruby;
	w->mapping = (struct mapping){ rb->text_start, rb->text_size, rb->text_start - rb->base };
	__u64 context =
		user_read_word(tls_get_address(w, &rb->layout.context) + rb->layout.context_offset);
	struct {
		__u64 stack, words, frame, tag;
	} ec;
	if (user_read(&ec, sizeof(ec), (void *)context) || !ec.stack)
		return false;
	w->ruby.context = context;
	s->start = ec.stack;
	s->first_frame = ec.frame + (rb->is_pushing_frame ? rb->layout.control_frame_size : 0);
	s->end = ec.stack + 8 * ec.words - rb->layout.control_frame_size; // without the dummy frame

	// A fiber becomes current before the native stacks are switched, so check that ec->tag is
	// on the unwound stack. The leaf frame may be on an alternate signal stack.
	__u64 root = w->regs.values[REG_SP], leaf = rb->leaf_sp <= root ? rb->leaf_sp : 0;
	return w->result != STEP_ROOT || (ec.tag >= leaf && ec.tag < root);
}

// Records a gap frame, after which ruby_end() adds the remaining control frames.
BPF_GLOBAL_FUNC int ruby_resume(struct walk *w)
{
	struct ruby_stack *s = w ? ruby_stacks_get(w->context) : NULL;
	if (!s || !ruby_find_frames(w, s))
		return STEP_NATIVE;
	w->ruby.has_gap = gap_push(w);
	return w->result;
}

BPF_GLOBAL_FUNC int ruby_end(struct walk *w)
{
	struct ruby_stack *s = w ? ruby_stacks_get(w->context) : NULL;
	if (!s || (!w->ruby.exec_count && !w->ruby.has_gap))
		return 0;
	struct interleave *m = &s->merge;
	if (!ruby_find_frames(w, s) || !interleave_save_native_frames(w, m, 0, w->ruby.has_gap)) {
		if (w->result == STEP_ROOT)
			w->result = TRUNCATED_RUNTIME;
		return 0;
	}
	s->frames.size = s->values.size = s->code.path = 0;
	for (int i = 0; i < RUBY_METHOD_CACHE_ENTRIES; i++)
		s->methods[i].address = 0;
	get_process_key(w);
	ruby_update_thread_name(w);

	ruby_merge(w, s, 0);
	if (interleave_is_skewed(w, m, w->ruby.exec_count)) {
		bool is_returning = m->range_count + 1 == w->ruby.exec_count;
		bool is_starting =
			m->range_count == w->ruby.exec_count + 1 && s->starts_with_finish;
		s->first_frame += is_starting ? w->ruby.layout.control_frame_size : 0;
		m->result = TRUNCATED_RUNTIME;
		if (is_returning || is_starting)
			ruby_merge(w, s, is_returning);
	}
	if (m->result != STEP_ROOT)
		w->result = m->result;
	return 0;
}
