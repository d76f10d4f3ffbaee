// Adds the frames of Lua 5.1 to 5.4, which replace the native frames of luaV_execute().
//
// No variable refers to the running lua_State. However, each protected call, and therefore each
// coroutine, has a luaD_rawrunprotected() frame that contains both the state's address and the
// lua_longjmp to which the state refers. The loop frames that it encloses belong to that state.
#pragma once

#include "bpf/runtimes/lua/calls.h"

#define LUA_TYPE_THREAD 8
#define LUA_STATE_BYTES 176
#define LUA_STATE_TYPE 8
#define LUA_STATE_SAVED_PC_5_1 48
#define LUA_STATE_BASE_CALL_5_1 80

#define LUA_FRAME_WORDS_MAX 64
#define LUA_CALLEE_WORDS 24 // a callee saves the register that has the state's address
#define LUA_LOOP_FRAME_BYTES 256
#define LUA_RETURN_DEPTH 2 // of the native calls of a loop that has popped its last call

static __always_inline void lua_begin(struct walk *w)
{
	const struct lua_layout *layout = mapping_get_layout(&w->mapping);
	w->lua = (struct lua_walk){ .file = w->mapping.file };
	if (layout)
		w->lua.layout = *layout;
}

// ---- States

static __always_inline bool lua_matches_frame(const struct lua_scratch *s, __u64 error_jump)
{
	return s->is_protected ? error_jump >= s->search_start && error_jump < s->search_end
			       : !error_jump;
}

// Adds the lua_State at `address` if it is one, and belongs to the frame that is being searched.
static __always_inline bool lua_try_state(struct walk *w, struct lua_scratch *s, __u64 address)
{
	const struct lua_layout *l = &w->lua.layout;
	if (address % 8 || address < PAGE_BYTES_MIN ||
	    user_read(s->proto, LUA_STATE_BYTES, (void *)address) ||
	    s->proto[LUA_STATE_TYPE] != LUA_TYPE_THREAD)
		return false;
	__u64 error_jump = *(__u64 *)(s->proto + l->state.error_jump);
	if (!lua_matches_frame(s, error_jump))
		return false;
	*lua_get_state(s, w->lua.state_count) = (struct lua_state){
		.next_error_jump = error_jump,
		.top_call = *(__u64 *)(s->proto + l->state.call),
		.base_call = l->version == 51 ? *(__u64 *)(s->proto + LUA_STATE_BASE_CALL_5_1) : 0,
		.top_pc = *(__u64 *)(s->proto + LUA_STATE_SAVED_PC_5_1),
	};
	w->search_result = ++w->lua.state_count;
	return true;
}

// Tries the known states, the words of the frame, and then the words below it. Sets
// w->search_result to the index of the matching state plus 1.
static long lua_state_callback(__u32 index, struct lua_context *c)
{
	struct walk *w = c->walk;
	struct lua_scratch *s = c->scratch;
	if (index < w->lua.state_count) {
		const struct lua_state *state = lua_get_state(s, index);
		if (!state->is_coroutine && lua_matches_frame(s, state->next_error_jump))
			w->search_result = index + 1;
		return w->search_result != 0;
	}
	__u64 offset = 8 * (index - w->lua.state_count), word;
	__u64 address = s->search_start + offset;
	if (address >= s->search_end)
		address = s->search_start - 8 - (address - s->search_end);
	return stack_read(&w->stack, address, &word) && lua_try_state(w, s, word);
}

// Assigns the pending loop frames to the state of the native frame from `start` to `end`: that of a
// protected call, or else that of a loop which no protected call encloses.
BPF_GLOBAL_FUNC int lua_find_state(struct walk *w, __u64 start, __u64 end, bool is_protected)
{
	struct lua_scratch *s = w ? lua_scratch_get(w->context) : NULL;
	if (!s)
		return 0;
	struct lua_walk *v = &w->lua;
	s->search_start = start;
	s->search_end = end;
	s->is_protected = is_protected;
	w->search_result = 0;
	if (end - start <= 8 * LUA_FRAME_WORDS_MAX && v->state_count < LUA_STATES_MAX)
		bpf_loop(v->state_count + (end - start) / 8 + LUA_CALLEE_WORDS, lua_state_callback,
			 &(struct lua_context){ w, s }, 0);
	v->last_state_index = w->search_result - 1;
	__u64 run_index = v->run_count;
	if (!w->search_result || run_index >= LUA_RUNS_MAX) {
		v->has_unknown_state |= v->pending_loop_count;
		return 0;
	}

	struct lua_state *state = lua_get_state(s, v->last_state_index);
	state->next_error_jump = is_protected ? user_read_word(state->next_error_jump) : 0;
	state->loop_count += v->pending_loop_count;
	s->runs[run_index] = (struct lua_run){ v->last_state_index, v->pending_loop_count };
	v->run_count += v->pending_loop_count != 0;
	v->pending_loop_count = 0;
	return 0;
}

static __always_inline bool lua_is_in_loop(const struct lua_layout *l, __u32 file_off)
{
	return function_range_contains(&l->loop[0], file_off) ||
	       function_range_contains(&l->loop[1], file_off);
}

BPF_GLOBAL_FUNC int lua_frame(struct walk *w, __u64 address)
{
	if (!w || w->mapping.file != w->lua.file)
		return STEP_NATIVE;
	struct lua_walk *v = &w->lua;
	__u32 file_off = address - mapping_get_base(&w->mapping);
	__u64 cfa;
	if (lua_is_in_loop(&v->layout, file_off)) {
		if (!v->loop_count++)
			v->first_loop_index = w->record.user_frames;
		v->pending_loop_count++;
		v->last_loop_sp = w->regs.values[REG_SP];
	} else if (function_range_contains(&v->layout.protected_call, file_off)) {
		if (w->rule.kind == RULE_CFA && !compute_cfa(&w->regs, &w->stack, &w->rule, &cfa))
			lua_find_state(w, w->regs.values[REG_SP], cfa, true);
	} else if (function_range_contains(&v->layout.resume, file_off) &&
		   v->last_state_index < v->state_count) {
		struct lua_scratch *s = lua_scratch_get(w->context);
		if (s)
			lua_get_state(s, v->last_state_index)->is_coroutine = true;
	}
	return STEP_NATIVE;
}

// ---- Merging with the native frames

// Selects the state of the next loop frame, and rewinds it if this pass has not visited it yet.
BPF_GLOBAL_FUNC int lua_select_next_loop(struct walk *w, struct lua_scratch *s)
{
	if (!w || !s)
		return 0;
	s->merge.is_exhausted = s->run_index >= w->lua.run_count;
	if (s->merge.is_exhausted)
		return 0;
	const struct lua_run *run = &s->runs[READ_ONCE(s->run_index) % LUA_RUNS_MAX];
	struct lua_state *state = lua_get_state(s, s->state_index = run->state_index);
	if (state->pass != s->pass) {
		state->pass = s->pass;
		state->next_call = state->top_call;
		state->range_count = 0;
		state->extra_range_count = !s->run_index && s->skew < 0;
		// A truncated native stack may have more loop frames beyond its end.
		state->remaining_loop_count =
			state->loop_count + (w->result != STEP_ROOT && !state->is_coroutine);
	}
	state->remaining_loop_count--;
	if (++s->run_loop_index == run->loop_count) {
		s->run_index++;
		s->run_loop_index = 0;
	}
	return 0;
}

// Returns whether `frame` is a loop frame, and if so, selects its state.
static __always_inline bool lua_match_loop_frame(struct walk *w, struct lua_scratch *s,
						 struct user_frame frame)
{
	if (frame.file != w->lua.file || !lua_is_in_loop(&w->lua.layout, frame.file_off))
		return false;
	lua_select_next_loop(w, s);
	return true;
}

// Returns whether the loaded call has its own loop frame, if its caller is a Lua function. Lua 5.1
// has no flag for that.
static __always_inline bool lua_has_fresh_status(struct walk *w, const struct lua_scratch *s)
{
	const struct lua_layout *l = &w->lua.layout;
	return l->call.fresh_mask &&
	       (lua_get_call_field(w, s, __u8, status) & l->call.fresh_mask) == l->call.fresh_value;
}

static __always_inline bool lua_is_tail_call(struct walk *w, const struct lua_scratch *s)
{
	const struct lua_layout *l = &w->lua.layout;
	return l->version == 51 ? *(const __u32 *)(s->call + LUA_CALL_TAIL_COUNT_5_1) &&
					  s->kind == LUA_CALL_LUA
				: lua_get_call_field(w, s, __u8, status) & l->call.tail_mask;
}

// Describes the loaded call in s->chunk, and loads its caller. Sets s->is_fresh if the call is the
// outermost one of a loop frame.
static __always_inline void lua_describe_call(struct walk *w, struct lua_scratch *s)
{
	struct chunk_scratch *c = &s->chunk;
	c->source = chunk_get_text(lua_get_proto_field(w, s, __u64, source));
	c->first_line = s->kind == LUA_CALL_LUA ? lua_get_proto_field(w, s, __u32, first_line)
						: LUA_C_FUNCTION;
	c->line = s->kind == LUA_CALL_LUA ? lua_get_line(w, s) : 0;
	c->name = 0;
	s->is_fresh = lua_has_fresh_status(w, s);
	s->has_name = s->kind != LUA_CALL_INVALID && !lua_is_tail_call(w, s);

	lua_load_call(w, s, s->previous_call);
	const struct lua_layout *l = &w->lua.layout;
	bool is_called = s->kind == LUA_CALL_LUA &&
			 !(lua_get_call_field(w, s, __u16, status) & l->call.interrupted_mask) &&
			 chunk_find_loader(c, lua_get_proto_field(w, s, __u64, code), s->index);
	s->is_fresh |= !is_called;
	if (is_called && s->has_name && c->has_loader)
		lua_find_name(w, s);
}

// Records the next call of the current state, and advances to its caller.
static __always_inline int lua_record_next_call(struct walk *w, struct interleave *m,
						struct lua_scratch *s)
{
	struct lua_state *state = lua_get_state(s, s->state_index);
	if (s->call_address != state->next_call)
		lua_load_call(w, s, state->next_call);
	s->callee_kind = s->kind;
	if (s->kind == LUA_CALL_BASE) {
		m->in_range = false;
		return STEP_CALLER;
	}
	if (s->kind == LUA_CALL_INVALID && !will_retry_after_copy() &&
	    s->call_address != state->top_call)
		return TRUNCATED_RUNTIME;
	if (!s->previous_call)
		return TRUNCATED_RUNTIME;

	lua_describe_call(w, s);
	state->next_call = s->call_address;
	if (s->callee_kind == LUA_CALL_LUA && s->is_fresh &&
	    ++state->range_count > state->extra_range_count && state->remaining_loop_count)
		m->in_range = false;
	return chunk_push_frame(w, &s->chunk, FRAME_LUA);
}

DEFINE_INTERLEAVE(lua, lua_match_loop_frame, lua_record_next_call)

// `skew` is the innermost state's number of loop frames minus its number of ranges.
BPF_GLOBAL_FUNC int lua_merge(struct walk *w, struct lua_scratch *s, int skew)
{
	if (!w || !s)
		return 0;
	interleave_reset(w, &s->merge, w->lua.loop_count, 0);
	s->merge.empty_loops = skew > 0;
	s->skew = skew;
	s->run_index = s->run_loop_index = 0;
	s->pass++;
	s->call_address = 0;
	lua_interleave(w, &s->merge, s);
	return 0;
}

// Returns the number of the state's loop frames minus that of its ranges. A coroutine can have more
// ranges, because it loses its native frames when it yields.
static __always_inline int lua_get_skew(const struct lua_state *state)
{
	int skew = state->loop_count - state->range_count;
	return state->is_coroutine && skew < 0 ? 0 : skew;
}

static long lua_skew_callback(__u32 index, struct lua_context *c)
{
	const struct lua_state *state = lua_get_state(c->scratch, index);
	if (state->loop_count && index != c->scratch->runs[0].state_index && lua_get_skew(state))
		c->scratch->merge.result = TRUNCATED_RUNTIME;
	return 0;
}

BPF_GLOBAL_FUNC int lua_end(struct walk *w)
{
	struct lua_scratch *s = w && w->lua.loop_count ? lua_scratch_get(w->context) : NULL;
	if (!s)
		return 0;
	struct lua_walk *v = &w->lua;
	struct interleave *m = &s->merge;
	if (v->pending_loop_count && !v->has_unknown_state && w->result == STEP_ROOT)
		lua_find_state(w, v->last_loop_sp, v->last_loop_sp + LUA_LOOP_FRAME_BYTES, false);
	if (v->has_unknown_state && w->result == STEP_ROOT)
		w->result = TRUNCATED_RUNTIME;
	if (v->has_unknown_state || !v->run_count ||
	    !interleave_save_native_frames(w, m, v->first_loop_index, false))
		return 0;
	s->chunk.instructions = v->layout.instructions;
	s->chunk.hashed_source = s->chunk.source_hash = s->pass = 0;

	// The innermost loop frame is pushed after its first call, and popped after its last.
	lua_merge(w, s, 0);
	if (w->result == STEP_ROOT && m->result == STEP_ROOT) {
		int skew = lua_get_skew(lua_get_state(s, s->runs[0].state_index));
		bpf_loop(v->state_count, lua_skew_callback, &(struct lua_context){ w, s }, 0);
		if (m->result != STEP_ROOT || skew < -1 ||
		    skew > (v->first_loop_index <= LUA_RETURN_DEPTH)) {
			// An unprotected call into another state, or an error that is being caught.
			w->record.user_frames = v->first_loop_index;
			m->result = TRUNCATED_RUNTIME;
		} else if (skew) {
			lua_merge(w, s, skew);
		}
	}
	if (m->result != STEP_ROOT)
		w->result = m->result;
	return 0;
}
