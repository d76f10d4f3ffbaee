// The Lua layout that the examiner passes to BPF, and the per-sample state.
#pragma once

#include "bpf/abi/runtimes/range.h"
#include "bpf/abi/shared_state.h"

#define LUA_NO_OPCODE 0xff

// The parts of an instruction set that locate the instruction which loads a call's function.
struct lua_instruction_set {
	__u32 jump_bias;
	__u8 opcode_mask, a_shift, jump_shift;
	__u8 call; // the first of two opcodes

	// The A field of these is not a register: `jump_count` opcodes from `jump` on, and the
	// last.
	__u8 jump, jump_count, extra_argument;

	__u8 closure; // in 5.1, where pseudo-instructions follow it
};

struct lua_layout {
	struct function_range loop[2];	      // luaV_execute() and its .cold part
	struct function_range protected_call; // luaD_rawrunprotected()
	struct function_range resume;	      // lua_resume()
	struct lua_instruction_set instructions;
	__u8 version; // 54 for Lua 5.4
	__u8 closure_proto, upvalue_size;
	struct {
		__u8 move, get_upvalue, get_global, get_field, self;
	} opcodes;
	struct {
		__u8 call, error_jump;
	} state; // lua_State
	struct {
		__u8 size, function, saved_pc, status;
		__u8 fresh_mask, fresh_value; // of the status of a call that started a loop
		__u8 tail_mask;
		__u16 interrupted_mask; // a hook or a finalizer is running
	} call;				// CallInfo
	struct {
		__u8 constants, code, lines, locals, upvalues, source, first_line;
		__u8 code_count, line_count, local_count, upvalue_count;
	} proto;
};

_Static_assert(sizeof(struct lua_layout) <= 4 * RUNTIME_LAYOUT_WORDS, "layout exceeds its slot");

// State that native unwinding collects for lua_end().
struct lua_walk {
	struct lua_layout layout;
	__u64 last_loop_sp;
	__u32 file;
	__u32 first_loop_index;		      // in the sample
	__u32 loop_count, pending_loop_count; // the pending ones have no lua_State yet
	__u32 state_count, run_count;
	__u32 last_state_index; // of the last luaD_rawrunprotected() frame
	__u32 has_unknown_state;
};
