// The LuaJIT layout that the examiner passes to BPF, and the per-sample state.
#pragma once

#include "bpf/abi/runtimes/range.h"
#include "bpf/abi/shared_state.h"

// The native frame of the interpreter, including its return address. LuaJIT calls it a C frame.
#define LUAJIT_CFRAME_BYTES 80

struct luajit_layout {
	struct function_range interpreter;
	struct function_range entry;	  // vm_resume to vm_cpcall, before the first call
	struct function_range exit;	  // vm_return, after it has popped the last frame
	struct function_range trace_exit; // vm_exit_handler, while the trace's frame exists

	// Offsets from the global_State.
	__u32 dispatch, vm_state, trace_base, traces;

	__u32 first_header_opcode; // BC_FUNCF
};

_Static_assert(sizeof(struct luajit_layout) <= 4 * RUNTIME_LAYOUT_WORDS, "layout exceeds its slot");

#define LUAJIT_CURSORS 8

// The position in the frames of a lua_State that has a further C frame.
struct luajit_cursor {
	__u64 cframe, base;
};

struct luajit_walk {
	struct luajit_layout layout;
	struct luajit_cursor cursors[LUAJIT_CURSORS];
	__u32 file;
};
