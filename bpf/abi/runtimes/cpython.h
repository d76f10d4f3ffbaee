// The CPython struct offsets that the examiner passes to BPF, and the per-sample state.
#pragma once

#include "bpf/abi/runtimes/range.h"
#include "bpf/abi/shared_state.h"

// Maximum number of bytes that BPF reads of a frame or a code object.
#define CPYTHON_OBJECT_BYTES 256
#define CPYTHON_WINDOW_BYTES 1024
#define CPYTHON_SAMPLE_CACHE_ENTRIES 8

struct cpython_layout {
	__s64 interpreters; // offset of the interpreter list's head from the load base

	// The eval loop and, before 3.11, its cold part.
	struct function_range loop[2];

	__u16 minor; // minor version
	__u16 interpreter_next, interpreter_threads;
	__u16 thread_next, thread_interpreter, thread_id;
	__u16 thread_frame;	 // points to a _PyCFrame in 3.11 and 3.12
	__u16 thread_cframe;	 // in 3.10
	__u16 thread_base_frame; // from 3.15

	__u16 frame_size, frame_previous, frame_code, frame_instruction, frame_owner;
	__u16 frame_locals;
	__u16 frame_bytecode_copy, code_bytecode_copies; // 0 without thread-local bytecode

	__u16 object_type; // ob_type, last in PyObject; ob_size or a length follows
	__u16 code_size;   // tp_basicsize, which is also the offset of the bytecode
	__u16 code_name, code_file, code_lines, code_first_line;
	__u16 code_version, code_first_traceable; // 0 if the version lacks the member

	__u16 type_keys; // ht_cached_keys, from 3.11
	__u16 bytes_data;
	__u16 string_state, string_kind_shift;
	__u16 string_ascii_data, string_compact_data;
};

_Static_assert(sizeof(struct cpython_layout) <= 4 * RUNTIME_LAYOUT_WORDS,
	       "layout exceeds its slot");

// The values of a code object that recording a frame requires.
struct cpython_code {
	__u64 serial, first_traceable, bytecode_copies;
};

// State of the search for an attribute of an object.
struct cpython_attributes {
	__u64 keys, values, entries, entry_size;
	__u64 reference; // address of the pointer to the attribute's value, or 0
};

// The unwinder's position in the thread's Python frames.
struct cpython_walk {
	__u64 next_interpreter;			      // next one to search for the thread's frames
	__u64 interpreter, candidate, thread_pointer; // state of the PyThreadState search
	__u64 outermost_frame;			      // the last frame that was recorded
	__u64 state;				      // the PyThreadState that has `frame`
	__u64 base_frame; // from 3.15, the sentinel at the end of the state's frames
	__u64 frame;	  // next frame to record, or 0

	// The C stack address of the entry marker of the invocation that executes `frame`, or 0.
	__u64 entry_marker;

	__u64 window_start, window_end; // address range copied to `window`

	// Keys of the per-sample caches `cached_codes` and `file_keys`.
	__u64 codes[CPYTHON_SAMPLE_CACHE_ENTRIES], files[CPYTHON_SAMPLE_CACHE_ENTRIES];

	struct user_frame innermost; // before 3.11: innermost eval loop frame, or zeros
	__u32 range_end_index;	     // number of recorded frames at the end of the last range, or 0
	__u32 unmatched_index; // number of recorded frames when `entry_marker` was passed, or 0
	__u32 result;	       // of the last bpf_loop() iteration
	__u8 started;	       // the other members are initialized
	__u8 range_ended;      // the last frame read is the outermost of its range
	__u8 has_subinterpreters;
	__u8 has_own_thread_id;	  // `state` was created on the sampled thread
	__u8 is_verified;	  // `state` is in use on the sampled thread
	__u8 searches_all_states; // also those that were created on other threads
	__u8 lacks_frames;	  // the eval loop is on the stack, but the thread has no frames
	__u8 is_after_gap;	  // all remaining frames form one range

	// All members above are zeroed for each sample.
	__u32 last_thread;  // for interpreter_cache_mapping()
	__u32 table_offset; // of the layout
	struct cpython_attributes attributes;
	struct cpython_code cached_codes[CPYTHON_SAMPLE_CACHE_ENTRIES];
	__u64 file_keys[CPYTHON_SAMPLE_CACHE_ENTRIES];
	__u64 window[CPYTHON_WINDOW_BYTES / 8];
};
