// The PHP layout that the examiner passes to BPF, the Zend structs that are the same in all
// versions, and the per-sample state.
#pragma once

#include "bpf/abi/runtimes/range.h"
#include "bpf/abi/shared_state.h"

#define PHP_LOOP_CALLERS 3
#define PHP_RELEASE_FUNCTIONS 3

// Offsets that differ between versions.
struct php_offsets {
	__u16 globals_frame, globals_fiber;
	__u16 op_array_last, op_array_opcodes, op_array_filename; // line_start follows the filename
	__u16 generator_frame, generator_parent, generator_placeholder;
	__u16 fiber_stack, fiber_caller; // relative to zend_fiber_context
};

struct php_layout {
	// Offsets from the file's load base. All but the first may be 0.
	__s64 globals;	    // executor_globals, or its GOT slot if `globals_in_got`
	__s64 request_time; // SG(global_request_time)
	__s64 frameless;    // zend_flf_functions

	struct function_range loop[2]; // execute_ex() and its cold part
	struct function_range loop_callers[PHP_LOOP_CALLERS];
	// Functions that can run PHP code when a value is released.
	struct function_range release_functions[PHP_RELEASE_FUNCTIONS];
	struct function_range fiber_start, fiber_switch;

	struct php_offsets offsets;
	__u32 globals_in_got;
};

_Static_assert(sizeof(struct php_layout) <= 4 * RUNTIME_LAYOUT_WORDS, "layout exceeds its slot");

// The leading members of zend_execute_data.
struct php_execute_data {
	__u64 opline, pending_call, return_value, function, object;
	__u32 flags, argument_count;
	__u64 previous;
};

#define PHP_CALL_TOP (1 << 17) // ZEND_CALL_TOP: called from C

// The leading members of zend_function.
struct php_function {
	__u8 type, argument_flags[3];
	__u32 flags;
	__u64 name, class_entry;
};

#define PHP_TYPE_INTERNAL 1
#define PHP_TYPE_USER 2
#define PHP_TYPE_EVAL 4
#define PHP_FUNCTION_TRAMPOLINE (1 << 18)
#define PHP_CALL_CLOSURE (1 << 22)
#define PHP_FUNCTION_BYTES 184 // prefix of zend_op_array that BPF reads
#define PHP_CLASS_NAME_OFFSET 8

// zend_op.
struct php_opline {
	__u64 handler;
	__u32 operands[3], extended_value, line;
	__u8 opcode, operand_types[3];
};

#define PHP_OP_INCLUDE_OR_EVAL 73
#define PHP_OP_FRAMELESS_FIRST 204
#define PHP_OP_FRAMELESS_LAST 207

// The header of zend_string. The characters follow.
struct php_string {
	__u64 refcount, hash, size;
};

// Frame cache entry: a function, and the opline at which it was last sampled.
struct php_cache_entry {
	__u64 key;
	__u64 serial;  // of the code record; 0 for a hidden frame
	__u64 oplines; // 0 for an internal function
	__u32 opline_count, opline_index;
	__u32 line, opcode;
};

struct php_walk {
	// Set during native unwinding, which records one frame for each execute_ex() invocation.
	__u64 base, globals, stack_pointer;
	__u32 file, table_offset;
	__u32 loop_count, first_loop_index;
	__u32 loop_caller_index; // in the sample, of the last execute_ex() frame's caller
	// Whether an outer loop may have no range, and whether an outer range may have no loop.
	__u8 may_have_empty_loop, may_have_extra_range;
	__u64 fiber; // zend_fiber_context being unwound; 0 for the running one

	// Used while PHP frames are merged with the native frames.
	__u64 request_key; // 0 if requests are indistinguishable
	__u64 innermost_call, next_call;
	__u64 window, window_size;
	__u64 generator;
	__u64 live_opline; // opline read from its register, or 0
	// The last class and file name, with their hashes: adjacent frames often share them.
	__u64 class_entry, class_name, class_key, file_name, file_key;
	struct php_execute_data call;
	struct php_cache_entry cache_entry;
	__u32 loop_file_off; // file offset of the current execute_ex() frame
	__u32 range_start_index, first_delegator_index; // indexes of recorded frames
	__u8 loop_in_jit, in_jit, is_cacheable;
	__u8 has_gap; // the last recorded frame is a gap frame
};
