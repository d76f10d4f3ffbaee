// The CRuby layout that the examiner passes to BPF, and the per-sample state.
#pragma once

#include "bpf/abi/runtimes/range.h"
#include "bpf/abi/runtimes/tls.h"
#include "bpf/abi/shared_state.h"

struct ruby_layout {
	struct tls_variable context; // ruby_current_ec is `context_offset` bytes after this
	__s64 ids;		     // offset of the ID table pointer from the load base
	__s64 vm;		     // likewise for ruby_current_vm_ptr, in 3.2

	struct function_range exec; // vm_exec(), which executes one range of control frames
	struct function_range loop; // vm_exec_core(), the interpreter loop

	__u32 context_offset;
	__u16 version; // 34 for Ruby 3.4
	__u16 control_frame_size;
	__u16 body_lines, body_parent; // offsets of insns_info and parent_iseq
	__u16 singleton_flag;
	__u16 class_path, class_path_is_permanent, class_attached; // from 3.3
};

_Static_assert(sizeof(struct ruby_layout) <= 4 * RUNTIME_LAYOUT_WORDS, "layout exceeds its slot");

// Indexes of the most recent consecutive recorded frames of one kind.
struct ruby_frame_range {
	__u32 start, end;
};

// State that native unwinding collects for ruby_end().
struct ruby_walk {
	struct ruby_layout layout;
	__u64 text_start, text_size, base; // of the interpreter's mapping
	__u64 leaf_sp;
	__u64 context;	     // the thread's rb_execution_context_t
	__u64 thread_member; // position of the search for the thread's name
	__u32 file;
	__u32 last_file_off;	// of the previous frame in `file`
	__u32 exec_count;	// number of vm_exec() frames
	__u16 is_in_jit_code;	// the innermost control frame's pc is stale
	__u16 is_pushing_frame; // the innermost control frame is not initialized yet
	__u32 has_gap;		// the last recorded frame is a gap frame

	struct ruby_frame_range internal_frames; // interpreter-internal functions
	struct ruby_frame_range jit_frames;	 // anonymous code
};
