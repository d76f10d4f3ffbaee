// The V8 layout that the examiner passes to BPF, and the per-sample state.
#pragma once

#include "bpf/abi/runtimes/tls.h"
#include "bpf/abi/unwind_table.h"

#define V8_BYTECODES_MAX 214

// Offsets are in bytes from the start of an object. Those that are the same in all supported
// versions are constants in bpf/runtimes/v8/heap.h.
struct v8_layout {
	// The thread-local g_current_isolate_, as a struct tls_variable and an offset to add to it.
	__s32 isolate_offset;
	__u16 isolate_addend;
	__u8 isolate_model, isolate_musl;
	__u16 isolate_exit_fp; // offset of c_entry_fp_ in Isolate; 0 if the isolate is unknown

	__u16 type_shared, type_scope, type_script, type_debug_info;

	__u8 function_shared;
	__u8 shared_name, shared_script, shared_flags;
	__u8 bytecode_data, bytecode_positions;
	__u8 code_data, code_positions, code_flags, code_size;
	__u8 code_header;	       // size of the InstructionStream header
	__u8 kind_baseline;	       // the optimized CodeKind values follow it
	__u8 deopt_literals, deopt_id; // indexes in DeoptimizationData

	__u8 scope_flags, scope_locals;
	__u8 scope_start;	 // 0 if the start position follows the names
	__u8 scope_module;	 // scope type that has an extra word before its locals
	__u8 position_flag_bits; // bits below the code offset in a position table entry
	__u8 maglev_translated;	 // Maglev code has no source position table
	__u8 maglev_safepoints;	 // the format is the one that maglev.h decodes

	// Bytecode size | number of scalable operands << 4. All zeros if unknown.
	__u8 bytecode_sizes[V8_BYTECODES_MAX];
};

_Static_assert(sizeof(struct v8_layout) <= 4 * RUNTIME_LAYOUT_WORDS, "layout exceeds its slot");

// A SharedFunctionInfo that has a script.
struct v8_function {
	__u64 shared, data, script;
	__u64 script_key, key;
};

// A baseline or optimized Code object.
struct v8_code {
	__u64 object, start, size;
	__u64 data; // DeoptimizationData, or the BytecodeArray
	__u32 optimized, maglev;
};

#define V8_WINDOW_BYTES 1024
#define V8_VARINT_BYTES 8

// Buffered sequential reader of a byte array in the V8 heap.
struct v8_stream {
	__u64 address, end, window_start;
	__u8 window[V8_WINDOW_BYTES + 16];
};

#define V8_TRANSLATED_MAX 16

// An interpreter frame in a deoptimization translation: two literal indexes and a bytecode offset.
struct v8_translated {
	__u16 function, bytecode;
	__s32 offset;
};

#define V8_CACHE_ENTRY_FRAMES 8
#define V8_OBJECT_WORDS 16
#define V8_SAMPLE_CACHE_ENTRIES 8 // entries in each per-sample cache
#define V8_STRING_DEPTH 16

// Frame cache entry: the functions and lines at one code offset, innermost first.
struct v8_cache_entry {
	__u64 key;
	__u64 oldest_serial;
	__u64 expires_ns; // finite if some data was unreadable

	// For compiled code, the values that validate the entry. Otherwise zeros.
	__u64 address, code, function, shared;
	__u32 offset, optimized;

	__u64 frames[V8_CACHE_ENTRY_FRAMES]; // each a struct user_frame, or 0
};

// The fixed slots below the frame pointer. A slot that is outside the frame is 0.
struct v8_slots {
	__u64 offset, bytecode, argument_count, function;
	__u64 context; // a Smi marker in a non-JavaScript frame
};

// Per-sample caches.
struct v8_recent {
	__u64 types[V8_SAMPLE_CACHE_ENTRIES]; // map << 16 | instance type
	__u64 scripts[V8_SAMPLE_CACHE_ENTRIES];
	__u64 validated[2 * V8_SAMPLE_CACHE_ENTRIES]; // entry key ^ validated JSFunction
};

// The execution tier of the current frame, which determines the meaning of `offset`.
enum v8_tier {
	V8_TIER_UNKNOWN,
	V8_TIER_INTERPRETED,
	V8_TIER_BASELINE,
	V8_TIER_OPTIMIZED,
};

// The function whose frame the frame pointer refers to at the sampled instruction.
enum v8_frame_owner {
	V8_OWNER_UNKNOWN,
	V8_OWNER_LEAF,
	V8_OWNER_CALLER,
};

// Includes the state of bpf_loop() callbacks, because the Linux 6.1 verifier mishandles it on the
// stack.
struct v8_walk {
	__u64 thread_key;      // identifies the isolate
	__u32 iteration_count; // iterations that this sample has spent on line lookups
	__u16 is_uncacheable;  // the current entry must not be cached
	__u16 read_failed;     // memory that the current entry needs was unreadable

	struct v8_recent recent;
	__u64 script_keys[V8_SAMPLE_CACHE_ENTRIES];
	__u64 interpreter_pc; // return address of interpreter frames, or 0
	__u64 result;	      // of the last step over cached callers
	__u64 object[V8_OBJECT_WORDS];

	__u64 last_fp;			   // of the last frame that missed the frame cache, or 0
	__u64 return_address, return_slot; // of frameless code, or 0
	__u64 frame_owner;		   // enum v8_frame_owner
	struct tls_variable isolate;

	struct v8_slots slots;
	__u32 tier;
	__s32 offset;
	__u64 bytecode;
	struct v8_function function, inlined;
	struct v8_code code;
	struct v8_cache_entry cache_entry;
	__u64 frame_count;

	struct v8_stream table, bytecodes;
	__s64 table_offset, target;
	__u64 position, found;

	struct v8_translated translated[V8_TRANSLATED_MAX]; // outermost first
	__u64 translated_count, remaining_frames, repeats, safepoint_sizes;

	__u64 characters, character_shift, length; // of a flat string
	__u64 strings[V8_STRING_DEPTH], string_count;
	__u64 chunk, line_breaks, after_cr;
};
