// Reads the CallInfo list of a lua_State: each call's function, line and name.
#pragma once

#include "bpf/arch/cpu.h"
#include "bpf/runtimes/common/interleave.h"
#include "bpf/runtimes/lua/code_record.h"

// Lua limits nested C calls to 200.
#define LUA_STATES_MAX 256
#define LUA_RUNS_MAX 256

#define LUA_OBJECT_BYTES 256 // of the copy of a struct: its offsets in the layout have 8 bits
#define LUA_PROTO_BYTES 120
#define LUA_LOCALS_MAX 4096
#define LUA_LINE_BASES_MAX 32
#define LUA_LINE_DELTAS_MAX 136

// Offsets that are the same in every version, or that only one version needs.
#define LUA_CALL_PREVIOUS 16
#define LUA_CALL_TAIL_COUNT_5_1 36
#define LUA_CLOSURE_IS_C_5_1 10
#define LUA_PROTO_LINE_BASE_COUNT_5_4 40
#define LUA_PROTO_LINE_BASES_5_4 96

#define LUA_TYPE_STRING 4
#define LUA_TYPE_FUNCTION 6 // with a variant of 0, a Lua function
#define LUA_TYPE_MASK 0x0f
#define LUA_VARIANT_MASK 0x30

// TValue
struct lua_value {
	__u64 object;
	__u8 tag;
};

// LocVar
struct lua_local {
	__u64 name;
	__u32 start_index, end_index;
};

// AbsLineInfo
struct lua_line_base {
	__s32 index, line;
};

enum lua_call_kind {
	LUA_CALL_INVALID, // unreadable, or being pushed or popped
	LUA_CALL_BASE,	  // the sentinel that ends the list
	LUA_CALL_C,
	LUA_CALL_LUA,
};

// A lua_State that is running on the sampled thread.
struct lua_state {
	__u64 next_error_jump; // the lua_longjmp in its next luaD_rawrunprotected() frame
	__u64 top_call, next_call;
	__u64 base_call, top_pc; // in 5.1
	__u32 loop_count, remaining_loop_count, range_count;
	__u8 extra_range_count; // innermost ranges that have no loop frame
	__u8 pass;		// of the merge that has visited it last
	bool is_coroutine;
};

// Consecutive loop frames of one state.
struct lua_run {
	__u32 state_index, loop_count;
};

struct lua_scratch {
	struct chunk_scratch chunk;

	// The call that was loaded last.
	__u64 call_address, previous_call;
	__u32 kind;  // enum lua_call_kind
	__u32 index; // of its current instruction
	__u8 call[LUA_OBJECT_BYTES + 8], proto[LUA_OBJECT_BYTES + 8];

	// Of the call before it.
	__u32 callee_kind;
	bool is_fresh, has_name;

	__u32 local_register;
	__u64 search_start, search_end; // the native frame that lua_find_state() searches
	bool is_protected;

	// The position of the merge.
	__u32 pass, run_index, run_loop_index, state_index;
	__s32 skew;
	struct lua_state states[LUA_STATES_MAX];
	struct lua_run runs[LUA_RUNS_MAX];
	struct interleave merge;
};

DEFINE_LARGE_SCRATCH(lua_scratch, struct lua_scratch)

struct lua_context {
	struct walk *walk;
	struct lua_scratch *scratch;
};

#define lua_get_call_field(w, s, type, field) \
	(*(const type *)((s)->call + (w)->lua.layout.call.field))
#define lua_get_proto_field(w, s, type, field) \
	(*(const type *)((s)->proto + (w)->lua.layout.proto.field))

static __always_inline struct lua_state *lua_get_state(struct lua_scratch *s, __u64 index)
{
	barrier_var(index);
	return &s->states[index % LUA_STATES_MAX];
}

// Sets s->index, and returns true, if `pc` is the successor of an instruction of the loaded call.
static __always_inline bool lua_select_pc(struct walk *w, struct lua_scratch *s, __u64 pc)
{
	__u64 offset = pc - lua_get_proto_field(w, s, __u64, code);
	if ((offset >> 2 | offset << 62) > lua_get_proto_field(w, s, __u32, code_count))
		return false;
	s->index = offset / 4 - (offset != 0);
	return true;
}

static __always_inline enum lua_call_kind lua_read_call(struct walk *w, struct lua_scratch *s)
{
	const struct lua_layout *l = &w->lua.layout;
	const struct lua_state *state = lua_get_state(s, s->state_index);
	if (user_read(s->call, l->call.size, (void *)s->call_address))
		return LUA_CALL_INVALID;
	s->previous_call = l->version == 51 ? s->call_address - l->call.size
					    : *(__u64 *)(s->call + LUA_CALL_PREVIOUS);
	if (!s->previous_call || s->call_address == state->base_call)
		return LUA_CALL_BASE;

	struct lua_value *function = (void *)s->chunk.bytes;
	user_read(function, sizeof(*function), lua_get_call_field(w, s, __u64, function));
	if ((function->tag & LUA_TYPE_MASK) != LUA_TYPE_FUNCTION)
		return LUA_CALL_INVALID;
	if (function->tag & LUA_VARIANT_MASK)
		return LUA_CALL_C;
	user_read(s->proto, l->closure_proto + 8, (void *)function->object);
	if (l->version == 51 && s->proto[LUA_CLOSURE_IS_C_5_1])
		return LUA_CALL_C;
	if (user_read(s->proto, LUA_PROTO_BYTES, *(__u64 *)(s->proto + l->closure_proto)))
		return LUA_CALL_INVALID;
	__u64 pc = l->version == 51 && s->call_address == state->top_call
			   ? state->top_pc
			   : lua_get_call_field(w, s, __u64, saved_pc);
	return lua_select_pc(w, s, pc) ? LUA_CALL_LUA : LUA_CALL_INVALID;
}

// Loads the CallInfo at `address`, of the state s->state_index.
BPF_GLOBAL_FUNC int lua_load_call(struct walk *w, struct lua_scratch *s, __u64 address)
{
	if (!w || !s)
		return 0;
	s->call_address = address;
	s->previous_call = 0;
	s->kind = lua_read_call(w, s);
	return 0;
}

// ---- Lines

// Lua 5.4 stores a line as a signed byte that is relative to the previous instruction's, except in
// an array of bases that are at most 128 instructions apart.
static __always_inline __u32 lua_sum_line_deltas(struct walk *w, struct lua_scratch *s)
{
	struct chunk_scratch *c = &s->chunk;
	struct lua_line_base base = { -1, lua_get_proto_field(w, s, __s32, first_line) };
	__u32 first = s->index < 128 ? 0 : s->index / 128 - 1;
	__u32 count = *(__u32 *)(s->proto + LUA_PROTO_LINE_BASE_COUNT_5_4) - first;
	if (count) {
		__u64 bases = *(__u64 *)(s->proto + LUA_PROTO_LINE_BASES_5_4);
		chunk_copy(c, bases + sizeof(base) * first, sizeof(base) * count);
		const struct lua_line_base *copies = (void *)c->bytes;
		for (__u32 i = 0; i < count && (__u32)copies[i].index <= s->index; i++) {
			if (i == LUA_LINE_BASES_MAX)
				return 0;
			base = copies[i];
		}
	}

	c->text_size = s->index - base.index;
	c->line = base.line;
	if (READ_ONCE(c->text_size) > LUA_LINE_DELTAS_MAX ||
	    !chunk_copy(c, lua_get_proto_field(w, s, __u64, lines) + base.index + 1, c->text_size))
		return 0;
	const __u64 even_bytes = 0x00ff00ff00ff00ff;
	for (__u32 i = 0; i < LUA_LINE_DELTAS_MAX / 8 && 8 * i < READ_ONCE(c->text_size); i++) {
		__u64 biased = c->words[i] ^ 0x8080808080808080;
		__u64 sums = (biased & even_bytes) + (biased >> 8 & even_bytes);
		c->line += (sums * 0x0001000100010001 >> 48) - 8 * 0x80;
	}
	return c->line;
}

// Lua 5.1 and 5.4 keep the innermost call's pc in a callee-saved register, and store it only before
// an operation that can fail.
static __always_inline void lua_select_live_pc(struct walk *w, struct lua_scratch *s)
{
	__u64 *registers = s->chunk.words;
	bpf_probe_read_kernel(registers, 8 * CPU_CALLEE_SAVED_COUNT,
			      (__u64 *)w->user_regs + CPU_CALLEE_SAVED_INDEX);
	__u64 code = lua_get_proto_field(w, s, __u64, code);
	for (int i = 0; i < CPU_CALLEE_SAVED_COUNT; i++)
		if (registers[i] != code && lua_select_pc(w, s, registers[i]))
			break;
}

// Returns the current line of the loaded call, or 0.
BPF_GLOBAL_FUNC __u32 lua_get_line(struct walk *w, struct lua_scratch *s)
{
	if (!w || !s)
		return 0;
	if (s->call_address == lua_get_state(s, s->runs[0].state_index)->top_call)
		lua_select_live_pc(w, s);
	if (READ_ONCE(s->index) >= lua_get_proto_field(w, s, __u32, line_count))
		return 0;
	if (w->lua.layout.version >= 54)
		return lua_sum_line_deltas(w, s);
	user_read(&s->chunk.line, 4, lua_get_proto_field(w, s, __u64, lines) + 4ULL * s->index);
	return s->chunk.line;
}

// ---- Names

// Searches the local variables for the one that is in s->local_register at the loader.
static long lua_local_callback(__u32 index, struct lua_context *context)
{
	struct walk *w = context->walk;
	struct lua_scratch *s = context->scratch;
	struct chunk_scratch *c = &s->chunk;
	const __u64 size = sizeof(struct lua_local);
	__u32 remaining = lua_get_proto_field(w, s, __u32, local_count) - index;
	if (!remaining || (index % (CHUNK_BUFFER_BYTES / size) == 0 &&
			   !chunk_copy(c, lua_get_proto_field(w, s, __u64, locals) + size * index,
				       size * remaining)))
		return 1;
	const struct lua_local *local = chunk_get_element(c, struct lua_local, index);
	if (local->start_index > c->loader_index)
		return 1;
	if (c->loader_index >= local->end_index || s->local_register--)
		return 0;
	c->name = chunk_get_text(local->name);
	return 1;
}

// Returns the index of the constant that is the key of the table access `instruction`, or -1.
static __always_inline __s64 lua_get_key_index(const struct lua_layout *l, __u32 instruction)
{
	__u8 opcode = instruction & l->instructions.opcode_mask;
	if (opcode != l->opcodes.get_global && opcode != l->opcodes.get_field &&
	    opcode != l->opcodes.self)
		return -1;
	if (l->version >= 54)
		return opcode != l->opcodes.self || instruction >> 15 & 1 ? instruction >> 24
									  : -1LL;
	if (l->version == 51 && opcode == l->opcodes.get_global)
		return instruction >> 14;
	return instruction >> 22 & 1 ? instruction >> 14 & 0xff : -1LL;
}

// Sets s->chunk.name from the loader that chunk_find_loader() has found in the loaded call.
static __always_inline void lua_find_name(struct walk *w, struct lua_scratch *s)
{
	const struct lua_layout *l = &w->lua.layout;
	struct chunk_scratch *c = &s->chunk;
	__u8 opcode = c->loader & l->instructions.opcode_mask;
	__u32 b = l->version >= 54 ? c->loader >> 16 & 0xff : c->loader >> 23;
	if (opcode == l->opcodes.move) {
		s->local_register = b;
		bpf_loop(LUA_LOCALS_MAX, lua_local_callback, &(struct lua_context){ w, s }, 0);
	} else if (opcode == l->opcodes.get_upvalue) {
		__u64 upvalues = lua_get_proto_field(w, s, __u64, upvalues);
		if (b < lua_get_proto_field(w, s, __u32, upvalue_count))
			c->name = chunk_get_text(user_read_word(upvalues + b * l->upvalue_size));
	} else {
		__s64 index = lua_get_key_index(l, c->loader);
		struct lua_value *key = (void *)c->bytes;
		__u64 constants = lua_get_proto_field(w, s, __u64, constants);
		if (index >= 0 && !user_read(key, sizeof(*key), constants + index * sizeof(*key)) &&
		    (key->tag & LUA_TYPE_MASK) == LUA_TYPE_STRING)
			c->name = chunk_get_text(key->object);
	}
}
