// Replaces the native frames of the interpreter loop, execute_ex(), with PHP frames.
//
// PHP's call frames (zend_execute_data) form one linked list. Each invocation of execute_ex()
// executes a range of it, which ends at a frame with ZEND_CALL_TOP. See
// bpf/runtimes/common/interleave.h for the merge.
#pragma once

#include "bpf/runtimes/php/code_record.h"

// Placeholder that the native unwinder records for an execute_ex() frame that is in JIT code.
#define PHP_JIT_LOOP_FRAME ((struct user_frame){ FILE_ANONYMOUS, 0 })

// Maximum distance from a handler's address in execute_ex() to the end of its call instruction,
// including a leading ENDBR64.
#define PHP_HANDLER_BYTES 10

// Global registers in which a GCC build holds `execute_data` and `opline`.
#if defined(__TARGET_ARCH_x86)
#define PHP_REG_EXECUTE_DATA 14
#define PHP_REG_OPLINE 15
#else
#define PHP_REG_EXECUTE_DATA 27
#define PHP_REG_OPLINE 28
#endif

static __always_inline __u64 php_get_executor_globals(const struct php_walk *p,
						      const struct php_layout *l)
{
	return l->globals_in_got ? user_read_word(p->base + l->globals) : p->base + l->globals;
}

static __always_inline bool php_is_in_loop(const struct php_layout *l, __u64 file_off)
{
	return function_range_contains(&l->loop[0], file_off) ||
	       function_range_contains(&l->loop[1], file_off);
}

static __always_inline void php_swap_frames(struct walk *w, __u64 index_a, __u64 index_b)
{
	struct user_frame *a = walk_get_frame(w, index_a), *b = walk_get_frame(w, index_b),
			  saved_frame = *a;
	*a = *b;
	*b = saved_frame;
}

// Loads the zend_execute_data at `address` into w->php.call. Its callers are usually at slightly
// lower addresses, so the same read fills a window with them.
static __always_inline bool php_load_call(struct walk *w, __u64 address)
{
	struct php_walk *p = &w->php;
	struct php_scratch *s = php_scratch_get(w->context);
	if (!s)
		return false;
	__u64 offset = address - p->window;
	if (offset >= p->window_size) {
		offset = address % PAGE_BYTES_MIN;
		offset = offset < PHP_WINDOW_BYTES ? offset : PHP_WINDOW_BYTES;
		p->window = address - offset;
		p->window_size = offset + 1;
		if (user_read(s->window, offset + sizeof(p->call), (void *)p->window))
			return false;
	}
	barrier_var(offset);
	if (offset > PHP_WINDOW_BYTES)
		return false;
	p->call = *(struct php_execute_data *)&s->window[offset];
	return true;
}

// Records w->php.call, unless backtraces hide it. Returns STEP_CALLER or an enum truncation.
static __always_inline int php_record_call(struct walk *w, const struct php_layout *l)
{
	if (!php_resolve_call(w, l))
		return will_retry_after_copy() ? STEP_CALLER : TRUNCATED_RUNTIME;
	struct php_cache_entry *entry = &w->php.cache_entry;
	return !entry->serial || code_frame_push(w, entry->serial, entry->line) ? STEP_CALLER
										: TRUNCATED_DEPTH;
}

// ---- Generators suspended in `yield from`

static long php_reverse_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	php_swap_frames(w, w->php.first_delegator_index + index, w->record.user_frames - 1 - index);
	return 0;
}

// One placeholder frame without a function represents all delegating generators. It is embedded in
// the outermost generator, and each generator links to the next inner one, so they are recorded
// outermost first and then reversed.
static __always_inline int php_record_next_delegator(struct walk *w, const struct php_layout *l)
{
	struct php_walk *p = &w->php;
	__u64 generator = p->generator;
	p->generator = user_read_word(generator + l->offsets.generator_parent);
	if (!p->generator) { // `generator` is the running one
		struct walk *context = w;
		bpf_loop((w->record.user_frames - p->first_delegator_index) / 2,
			 php_reverse_callback, &context, 0);
		return STEP_CALLER;
	}
	bool loaded = php_load_call(w, user_read_word(generator + l->offsets.generator_frame));
	int r = loaded ? php_record_call(w, l) : TRUNCATED_RUNTIME;
	if (r != STEP_CALLER)
		w->record.user_frames = p->first_delegator_index;
	return r;
}

// ---- Call frames

// The VM saves the innermost frame's opline only when it may need it. The interpreter has the
// current value in a register; in JIT code it is unavailable.
static __always_inline void php_read_innermost_opline(struct walk *w)
{
	struct php_walk *p = &w->php;
	if (p->in_jit)
		p->call.opline = 0;
	else if (w->regs.values[PHP_REG_EXECUTE_DATA] == p->innermost_call)
		p->live_opline = w->regs.values[PHP_REG_OPLINE];
}

// From PHP 8.4, a frameless opcode calls an internal function without pushing a call frame. Records
// a frame for that function, as the callee of the frame that was just recorded.
static __always_inline int php_record_frameless(struct walk *w, const struct php_layout *l,
						bool is_innermost)
{
	struct php_opline opline;
	struct php_walk *p = &w->php;
	if (user_read(&opline, sizeof(opline),
		      (void *)(p->cache_entry.oplines +
			       p->cache_entry.opline_index * sizeof(opline))))
		return TRUNCATED_RUNTIME;
	// The saved opline may be stale. It is current only if execute_ex() is in its handler's
	// call.
	if (is_innermost && p->base + p->loop_file_off - opline.handler > PHP_HANDLER_BYTES)
		return STEP_CALLER;

	__u64 function = user_read_word(user_read_word(p->base + l->frameless) +
					8 * (__u64)opline.extended_value);
	p->call = (struct php_execute_data){ .function = function };
	int r = php_record_call(w, l);
	if (r == STEP_CALLER && p->cache_entry.serial)
		php_swap_frames(w, w->record.user_frames - 1, w->record.user_frames - 2);
	return r;
}

// Records the next call frame of the current range, and advances to its caller.
static __always_inline int php_record_next_call(struct walk *w, struct interleave *m,
						const struct php_layout *l)
{
	struct php_walk *p = &w->php;
	__u64 address = p->next_call;
	if (!php_load_call(w, address))
		return TRUNCATED_RUNTIME;
	p->next_call = p->call.previous;
	p->in_jit = p->loop_in_jit && m->range_count >= m->extra_ranges;
	if (!p->call.function) {
		if (p->call.object + l->offsets.generator_placeholder == address)
			p->generator = p->call.object;
		p->first_delegator_index = w->record.user_frames;
		return STEP_CALLER;
	}

	if (address == p->innermost_call)
		php_read_innermost_opline(w);
	int r = php_record_call(w, l);
	p->live_opline = 0;
	if (!p->cache_entry.serial && !p->next_call)
		return TRUNCATED_RUNTIME; // a suspending fiber has no link to its caller
	if (r != STEP_CALLER || !p->cache_entry.oplines)
		return r;
	if (p->in_jit)
		p->loop_in_jit = false; // unknown for the callers
	if (p->call.flags & PHP_CALL_TOP) {
		// A call without a loop has not started or has ended, and is no caller of the leaf.
		if (m->range_count < m->extra_ranges)
			w->record.user_frames = p->range_start_index;
		interleave_end_range(m);
	}

	bool is_frameless = p->call.opline - p->globals >= PHP_GLOBALS_BYTES &&
			    p->cache_entry.opcode >= PHP_OP_FRAMELESS_FIRST &&
			    p->cache_entry.opcode <= PHP_OP_FRAMELESS_LAST && l->frameless;
	// With an observer extension, a frameless function does get a call frame.
	if (is_frameless && w->record.user_frames == p->range_start_index + 1)
		return php_record_frameless(w, l, address == p->innermost_call);
	return STEP_CALLER;
}

// ---- Merging with the native frames

// Returns whether `frame` is one of execute_ex(), and if so, makes it the current one.
static __always_inline bool php_match_loop_frame(struct walk *w, const struct php_layout *l,
						 struct user_frame frame)
{
	struct php_walk *p = &w->php;
	bool in_jit = frame.file == PHP_JIT_LOOP_FRAME.file &&
		      frame.file_off == PHP_JIT_LOOP_FRAME.file_off;
	if (!in_jit && (frame.file != p->file || !php_is_in_loop(l, frame.file_off)))
		return false;
	p->loop_in_jit = in_jit;
	p->loop_file_off = frame.file_off;
	p->range_start_index = w->record.user_frames;
	return true;
}

static __always_inline int php_record_next_frame(struct walk *w, struct interleave *m,
						 const struct php_layout *l)
{
	struct php_walk *p = &w->php;
	int r = p->generator ? php_record_next_delegator(w, l) : php_record_next_call(w, m, l);
	if (!p->next_call && !p->generator) {
		m->in_range = false;
		m->is_exhausted = true;
	}
	return r;
}

DEFINE_INTERLEAVE(php, php_match_loop_frame, php_record_next_frame)

BPF_GLOBAL_FUNC int php_merge(struct walk *w, struct interleave *m, const struct php_layout *l,
			      int skew)
{
	if (!w || !m || !l)
		return 0;
	struct php_walk *p = &w->php;
	interleave_reset(w, m, p->loop_count, skew);
	p->next_call = p->innermost_call;
	p->generator = 0;
	m->is_exhausted = !p->next_call;
	php_interleave(w, m, (void *)l);
	return 0;
}

// Returns whether only the innermost loop or range can be the cause of `skew`.
static __always_inline bool php_is_innermost_skew(const struct php_walk *p, int skew)
{
	if (skew == 1)
		return !p->may_have_empty_loop || p->loop_count == 1;
	return skew == -1 && !p->may_have_extra_range;
}

// Replaces the saved native frames with a gap, which all call frames then follow.
static __always_inline void php_discard_native_frames(struct walk *w, struct interleave *m)
{
	struct php_walk *p = &w->php;
	w->result = TRUNCATED_RUNTIME;
	w->record.user_frames = p->first_loop_index;
	p->range_start_index = p->first_loop_index + 1;
	p->loop_count = p->loop_file_off = p->loop_in_jit = 0;
	bool has_gap = gap_push(w);
	m->native_frames[0] = *walk_get_frame(w, p->first_loop_index);
	m->native_count = m->has_gap = has_gap;
}

BPF_GLOBAL_FUNC int php_end(struct walk *w)
{
	if (!w || (!w->php.loop_count && !w->php.has_gap))
		return 0;
	struct php_walk *p = &w->php;
	struct php_scratch *s = php_scratch_get(w->context);
	const struct php_layout *l = (void *)table_get_words(p->table_offset, RUNTIME_LAYOUT_WORDS);
	if (!s || !l ||
	    !interleave_save_native_frames(w, &s->merge, p->first_loop_index, p->has_gap))
		return 0;
	p->globals = php_get_executor_globals(p, l);
	p->innermost_call = user_read_word(p->globals + l->offsets.globals_frame);
	p->window_size = p->live_opline = p->class_entry = p->file_name = 0;
	__u64 request = l->request_time ? user_read_word(p->base + l->request_time) : 0;
	p->request_key = request ? hash_word(get_process_key(w), request) : 0;

	struct interleave *m = &s->merge;
	php_merge(w, m, l, 0);
	if (interleave_is_skewed(w, m, p->loop_count)) {
		int skew = p->loop_count - m->range_count;
		if (!php_is_innermost_skew(p, skew)) {
			php_discard_native_frames(w, m);
			skew = 0;
		}
		php_merge(w, m, l, skew);
	}
	if (m->result != STEP_ROOT)
		w->result = m->result;
	return 0;
}
