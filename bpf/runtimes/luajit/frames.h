// Reads the frames of a LuaJIT stack, in the GC64 layout: each frame's function, line and name.
//
// A frame is identified by its base. The slots below it hold the function and the link, which is
// either the caller's pc, or a frame type and the distance to the caller's base.
#pragma once

#include "bpf/runtimes/lua/code_record.h"

#define LUAJIT_POINTER_BITS 47
#define LUAJIT_TAG_FUNCTION 0x1fff7 // the bits above the pointer
#define LUAJIT_TAG_THREAD 0x1fff9
#define LUAJIT_TYPE_THREAD 6
#define LUAJIT_TYPE_PROTO 7

#define LUAJIT_LINK_TYPE_MASK 3 // 0 in a pc
#define LUAJIT_LINK_C 1		// with or without the next higher bit
#define LUAJIT_LINK_FULL_TYPE_MASK 7
#define LUAJIT_LINK_CONTINUATION 2
#define LUAJIT_LINK_VARARG 3
#define LUAJIT_CONTINUATION_FFI_CALLBACK 1

#define LUAJIT_OP_MOV 18
#define LUAJIT_OP_UGET 45
#define LUAJIT_OP_GGET 54
#define LUAJIT_OP_TGETS 57
#define LUAJIT_OP_CALLM 65
#define LUAJIT_OP_ITERN 70
#define LUAJIT_OP_JMP 88
#define LUAJIT_FIRST_HEADER_TO_C_HEADER 6

#define LUAJIT_FIRST_NAME_CHARACTER 7 // lower bytes stand for the variables of a `for` loop
#define LUAJIT_SEARCH_ITERATIONS_MAX 32768

#define LUAJIT_SNAPSHOT_ENTRIES_MAX 256
#define LUAJIT_FIRST_VARIABLE_REFERENCE 0x8000

// GCfunc
struct luajit_function {
	__u8 header[10], builtin_id; // 0 for a Lua function
	__u64 unused[2], code;
};

// GCproto, which the bytecode follows.
struct luajit_proto {
	__u8 header[9], type;
	__u32 code_count;
	__u64 unused[2], constants, unused_upvalues, unused_counts;
	__u32 size;
	__u64 source;
	__u32 first_line, line_count;
	__u64 lines, upvalue_names, local_names;
};

// lua_State
struct luajit_state {
	__u8 header[9], type;
	__u64 global, unused, base, top, stack_end, stack, unused_more[2], cframe;
};

// The start of a C frame.
struct luajit_cframe {
	__u64 unused;
	__s32 result_count; // negative in a protected call of a C function
	__u64 state, pc, previous;
};

enum luajit_frame_kind {
	LUAJIT_FRAME_INVALID, // unreadable, or being pushed or popped
	LUAJIT_FRAME_BOTTOM,  // below the first frame
	LUAJIT_FRAME_LUA_WITHOUT_PC,
	LUAJIT_FRAME_C,
	LUAJIT_FRAME_LUA,
};

enum luajit_name_phase {
	LUAJIT_IN_UPVALUE_NAME,
	LUAJIT_AT_LOCAL_NAME,
	LUAJIT_IN_LOCAL_NAME,
	LUAJIT_IN_START_INDEX,
	LUAJIT_IN_INDEX_COUNT,
};

struct luajit_scratch {
	struct chunk_scratch chunk;

	// The current C frame and its state.
	__u64 cframe, state_address;
	struct luajit_cframe members;
	struct luajit_state state;
	__u64 cursor_base; // 0 in the state's innermost C frame
	__u64 running_trace_base;
	__u64 rbx, rbp; // the interpreter's pc, and its only other callee-saved variable
	bool is_in_transition, is_in_exit; // in luajit_layout.entry or .exit; in the latter
	bool is_in_trace;

	__u32 result;	 // of the last iteration over the frames
	bool is_visible; // the frame that it records

	// The frame that was loaded last.
	__u32 kind;  // enum luajit_frame_kind
	__u32 index; // of its current instruction
	__u64 base, link, code;
	struct luajit_proto proto;

	// A trace keeps the frames from this base on only in its snapshots. 0 outside a trace.
	__u64 trace_base;
	__u64 trace_constants;
	__u32 snapshot_entry_count;
	__u32 snapshot_entries[LUAJIT_SNAPSHOT_ENTRIES_MAX + 2];

	// State of a search.
	__u64 address, value;
	__u32 phase; // enum luajit_name_phase
	__u32 remaining, shift, start_index, end_index, code_offset;
	__u64 local_name;
};

DEFINE_SCRATCH(luajit_scratch, struct luajit_scratch)

struct luajit_context {
	struct walk *walk;
	struct luajit_scratch *scratch;
};

static __always_inline bool luajit_stack_contains(const struct luajit_scratch *s, __u64 address)
{
	return address % 8 == 0 && address >= s->state.stack && address <= s->state.stack_end;
}

// ---- The frames of a trace

static long luajit_slot_callback(__u32 index, struct luajit_scratch **context)
{
	struct luajit_scratch *s = *context;
	__u64 entry_index = index;
	barrier_var(entry_index);
	__u32 entry = s->snapshot_entries[entry_index % LUAJIT_SNAPSHOT_ENTRIES_MAX];
	if (s->trace_base - 16 + 8 * (entry >> 24) != s->address)
		return 0;
	if ((__u16)entry < LUAJIT_FIRST_VARIABLE_REFERENCE)
		s->value = s->trace_constants + 8 * ((__u16)entry + 1);
	return 1;
}

// Returns the link or continuation in the stack slot at `address`, or 0.
BPF_GLOBAL_FUNC __u64 luajit_read_slot(struct luajit_scratch *s, __u64 address)
{
	if (!s)
		return 0;
	s->value = s->address = address;
	if (s->trace_base && address >= s->trace_base) {
		struct luajit_scratch *context = s;
		s->value = 0;
		bpf_loop(s->snapshot_entry_count, luajit_slot_callback, &context, 0);
	}
	return user_read_word(s->value);
}

// Searches backwards from s->address for a function's header, and sets s->value to its opcode.
static long luajit_header_callback(__u32 index, struct luajit_context *c)
{
	struct luajit_scratch *s = c->scratch;
	s->address -= 4;
	// An aligned block does not extend into another page.
	if ((!index || (s->address + 4) % CHUNK_BUFFER_BYTES == 0) &&
	    !chunk_copy(&s->chunk, s->address & -CHUNK_BUFFER_BYTES, CHUNK_BUFFER_BYTES))
		return 1;
	s->value = (__u8)*chunk_get_element(&s->chunk, __u32, s->address / 4);
	return s->value >= c->walk->luajit.layout.first_header_opcode;
}

// Sets s->code for a frame that a trace has inlined, whose function may be in a register.
static __always_inline enum luajit_frame_kind
luajit_find_inlined_code(struct walk *w, struct luajit_scratch *s, __u64 pc)
{
	s->link = luajit_read_slot(s, s->base - 8);
	if (!pc)
		return LUAJIT_FRAME_C;
	s->address = pc;
	s->value = 0;
	bpf_loop(LUAJIT_SEARCH_ITERATIONS_MAX, luajit_header_callback,
		 &(struct luajit_context){ w, s }, 0);
	s->code = s->address;
	return s->value >= w->luajit.layout.first_header_opcode + LUAJIT_FIRST_HEADER_TO_C_HEADER
		       ? LUAJIT_FRAME_C
		       : LUAJIT_FRAME_LUA;
}

// ---- Frames

static __always_inline enum luajit_frame_kind luajit_find_code(struct luajit_scratch *s)
{
	__u64 *slots = s->chunk.words;
	user_read(slots, 16, s->base - 16);
	s->link = slots[1];
	__u64 tag = slots[0] >> LUAJIT_POINTER_BITS, object = slots[0] ^ tag << LUAJIT_POINTER_BITS;
	if (tag == LUAJIT_TAG_THREAD && object == s->state_address) // a placeholder of an error
		return LUAJIT_FRAME_C;
	struct luajit_function *function = (void *)s->chunk.bytes;
	if (tag != LUAJIT_TAG_FUNCTION || user_read(function, sizeof(*function), object))
		return LUAJIT_FRAME_INVALID;
	s->code = function->code;
	return function->builtin_id ? LUAJIT_FRAME_C : LUAJIT_FRAME_LUA;
}

// Returns whether the frame at s->base is known only from the snapshot. Its first two slots change
// in a tail call.
static __always_inline bool luajit_is_inlined(const struct luajit_scratch *s)
{
	return s->trace_base &&
	       (s->base > s->trace_base || (s->base == s->trace_base && s->snapshot_entry_count &&
					    s->snapshot_entries[0] >> 24 <= 1));
}

static __always_inline enum luajit_frame_kind luajit_read_frame(struct walk *w,
								struct luajit_scratch *s, __u64 pc)
{
	if (!luajit_stack_contains(s, s->base))
		return LUAJIT_FRAME_INVALID;
	if (s->base <= s->state.stack + 16)
		return LUAJIT_FRAME_BOTTOM;
	enum luajit_frame_kind kind =
		luajit_is_inlined(s) ? luajit_find_inlined_code(w, s, pc) : luajit_find_code(s);
	if (kind != LUAJIT_FRAME_LUA)
		return kind;
	if (user_read(&s->proto, sizeof(s->proto), s->code - sizeof(s->proto)) ||
	    s->proto.type != LUAJIT_TYPE_PROTO)
		return LUAJIT_FRAME_INVALID;
	__u64 offset = pc - s->code;
	s->index = offset / 4 - (offset != 0);
	return offset % 4 || offset / 4 > s->proto.code_count ? LUAJIT_FRAME_LUA_WITHOUT_PC
							      : LUAJIT_FRAME_LUA;
}

// Loads the frame at `base`. `pc` is the successor of its current instruction, or 0. Returns its
// enum luajit_frame_kind.
BPF_GLOBAL_FUNC int luajit_load_frame(struct walk *w, struct luajit_scratch *s, __u64 base,
				      __u64 pc)
{
	if (!w || !s)
		return LUAJIT_FRAME_INVALID;
	s->base = base;
	s->link = 0;
	return s->kind = luajit_read_frame(w, s, pc);
}

// Returns the line of the loaded frame's current instruction, or 0.
static __always_inline __u32 luajit_get_line(struct luajit_scratch *s)
{
	const struct luajit_proto *p = &s->proto;
	if (s->kind != LUAJIT_FRAME_LUA || !p->lines)
		return 0;
	__u64 size = p->line_count < 256 ? 1 : p->line_count < 65536 ? 2 : 4;
	s->chunk.code[0] = 0;
	if (s->index) // the header has no entry
		chunk_copy(&s->chunk, p->lines + size * (s->index - 1), size);
	return p->first_line + s->chunk.code[0];
}

// ---- Names

// Parses a byte of the locals' names, each of which is followed by two ULEB128 numbers: its start,
// relative to the previous one's, and the number of instructions for which it is live. Returns
// whether the search is complete.
static __always_inline bool luajit_parse_local(struct luajit_scratch *s, __u64 address, __u8 byte)
{
	if (s->phase == LUAJIT_AT_LOCAL_NAME) {
		s->local_name = byte < LUAJIT_FIRST_NAME_CHARACTER ? 0 : address;
		s->phase = s->local_name ? LUAJIT_IN_LOCAL_NAME : LUAJIT_IN_START_INDEX;
		return !byte;
	}
	if (s->phase == LUAJIT_IN_LOCAL_NAME) {
		s->phase = byte ? LUAJIT_IN_LOCAL_NAME : LUAJIT_IN_START_INDEX;
		return false;
	}
	__u32 number = s->value |= (byte & 0x7f) << s->shift % 32;
	s->shift += 7;
	if (byte & 0x80)
		return false;
	s->value = s->shift = 0;
	if (s->phase == LUAJIT_IN_START_INDEX) {
		s->start_index += number;
		s->phase = LUAJIT_IN_INDEX_COUNT;
		return s->start_index > s->chunk.loader_index;
	}
	s->phase = LUAJIT_AT_LOCAL_NAME;
	if (s->chunk.loader_index >= s->start_index + number || s->remaining--)
		return false;
	s->chunk.name = s->local_name;
	return true;
}

// Skips s->remaining upvalues, or locals that are live at the loader, in the names at s->address.
static long luajit_name_callback(__u32 index, struct luajit_scratch **context)
{
	struct luajit_scratch *s = *context;
	__u64 address = s->address + index;
	__u64 size = s->code - sizeof(s->proto) + s->proto.size - address;
	if (!size || (index % CHUNK_BUFFER_BYTES == 0 && !chunk_copy(&s->chunk, address, size)))
		return 1;
	__u8 byte = *chunk_get_element(&s->chunk, __u8, index);
	if (s->phase != LUAJIT_IN_UPVALUE_NAME)
		return luajit_parse_local(s, address, byte);
	if (!s->remaining)
		s->chunk.name = address;
	s->remaining -= !byte;
	return s->chunk.name != 0;
}

// Sets s->chunk.name from the loader that chunk_find_loader() has found in the loaded frame.
static __always_inline void luajit_find_name(struct luajit_scratch *s)
{
	__u8 opcode = s->chunk.loader;
	__u32 operand = s->chunk.loader >> 16;
	if (opcode == LUAJIT_OP_GGET || opcode == LUAJIT_OP_TGETS) {
		__u64 index = opcode == LUAJIT_OP_GGET ? operand : (__u8)operand;
		s->chunk.name = chunk_get_text(user_read_word(s->proto.constants - 8 - 8 * index));
	} else if (opcode == LUAJIT_OP_MOV || opcode == LUAJIT_OP_UGET) {
		struct luajit_scratch *context = s;
		s->address =
			opcode == LUAJIT_OP_MOV ? s->proto.local_names : s->proto.upvalue_names;
		s->phase = opcode == LUAJIT_OP_MOV ? LUAJIT_AT_LOCAL_NAME : LUAJIT_IN_UPVALUE_NAME;
		s->remaining = operand;
		s->value = s->shift = s->start_index = 0;
		bpf_loop(LUAJIT_SEARCH_ITERATIONS_MAX, luajit_name_callback, &context, 0);
	}
}

// ---- Steps

// Loads the caller of the loaded frame. Returns STEP_ROOT if that belongs to another C frame, and
// then only sets s->base.
static __always_inline int luajit_load_caller(struct walk *w, struct luajit_scratch *s)
{
	if ((s->link & LUAJIT_LINK_FULL_TYPE_MASK) == LUAJIT_LINK_VARARG) {
		s->base -= s->link - LUAJIT_LINK_VARARG;
		s->link = luajit_read_slot(s, s->base - 8);
	}
	__u64 link = s->link, pc = 0, distance = link & ~LUAJIT_LINK_FULL_TYPE_MASK;
	bool is_last = (link & LUAJIT_LINK_TYPE_MASK) == LUAJIT_LINK_C;
	if (!(link & LUAJIT_LINK_TYPE_MASK)) {
		pc = link;
		if (!chunk_copy(&s->chunk, pc - 4, 4))
			return TRUNCATED_RUNTIME;
		distance = 16 + 8 * s->chunk.bytes[1];
	} else if ((link & LUAJIT_LINK_FULL_TYPE_MASK) == LUAJIT_LINK_CONTINUATION) {
		pc = luajit_read_slot(s, s->base - 24);
		is_last = luajit_read_slot(s, s->base - 32) == LUAJIT_CONTINUATION_FFI_CALLBACK;
	}
	s->base -= distance;
	if (!distance || !luajit_stack_contains(s, s->base))
		return TRUNCATED_RUNTIME;
	if (is_last)
		return STEP_ROOT;
	return luajit_load_frame(w, s, s->base, pc) >= LUAJIT_FRAME_C ? STEP_CALLER
								      : TRUNCATED_RUNTIME;
}

// Records the loaded frame, unless it is invalid, and loads its caller.
static long luajit_frame_callback(__u32 index, struct luajit_context *context)
{
	struct luajit_scratch *s = context->scratch;
	struct chunk_scratch *c = &s->chunk;
	bool is_lua = s->kind == LUAJIT_FRAME_LUA || s->kind == LUAJIT_FRAME_LUA_WITHOUT_PC;
	s->is_visible = s->kind != LUAJIT_FRAME_INVALID;
	c->source = chunk_get_text(s->proto.source);
	c->first_line = is_lua ? s->proto.first_line : LUA_C_FUNCTION;
	c->line = luajit_get_line(s);
	c->name = 0;

	s->result = luajit_load_caller(context->walk, s);
	if (s->result == STEP_CALLER && s->is_visible && s->kind == LUAJIT_FRAME_LUA &&
	    chunk_find_loader(c, s->code, s->index) && c->has_loader)
		luajit_find_name(s);
	s->result = chunk_push_frame(context->walk, c, FRAME_LUAJIT) ?: s->result;
	return s->result != STEP_CALLER;
}
