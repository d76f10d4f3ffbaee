// The Go-specific unwind rules and runtime layout that the examiner passes to BPF.
#pragma once

#include "bpf/abi/runtimes/range.h"
#include "bpf/abi/unwind_table.h"

// Each of these rules also holds the fields of an ordinary RULE_CFA.
enum go_rule_kind {
	GO_RULE_WRAPPER = RULE_RUNTIME, // generated code, which tracebacks omit
	GO_RULE_INJECTED,		// a signal handler injected the call to this function
	GO_RULE_SYSTEMSTACK,
	GO_RULE_MORESTACK,
	GO_RULE_MCALL,
	GO_RULE_GOGO,
	GO_RULE_SCHEDULE,
	GO_RULE_CLONE,
	GO_RULE_ASMCGOCALL,
	GO_RULE_CGOCALLBACK,
};

// Where a thread stores the pointer to its current g.
enum go_g_location {
	GO_G_UNKNOWN,  // the rest of the layout is also unknown
	GO_G_TLS,      // at the thread pointer + `g_offset`
	GO_G_TLS_SLOT, // likewise, but the loader stores the offset at mapping_get_base() +
		       // `g_offset`
	GO_G_REGISTER, // only in the g register
};

enum go_label_form {
	GO_LABELS_MAP,
	GO_LABELS_SLICE,
	GO_LABELS_NONE, // the file has no code that sets labels
};

#define GO_WAIT_REASONS_MAX 64
#define GO_WAIT_REASON_BYTES_MAX 47

struct go_layout {
	__s64 g_offset;
	__u16 g_location; // enum go_g_location
	__u16 label_form; // enum go_label_form

	// Offsets in the runtime's structs.
	__u16 m_curg, g_labels, g_sched_lr;

	// The size of asmcgocall's frame on the system stack, and the offset in that frame of the
	// saved stack pointer.
	__u16 cgo_frame_size, cgo_saved_sp;
	__u16 g_status; // offset of atomicstatus in g
	__u32 cgo_body; // file offset of an instruction of asmcgocall that follows its prologue

	// For parked goroutines. `allgs` is 0 if the variables were not found.
	__u32 padding;
	__s64 allgs, wait_reasons;  // relative to mapping_get_base()
	__u64 ignored_wait_reasons; // bit mask
	struct function_range
		gcenable; // starts the scavenger, which sleeps like a user's goroutine
};

_Static_assert(sizeof(struct go_layout) <= 4 * RUNTIME_LAYOUT_WORDS,
	       "go_layout exceeds the layout area");

// Unwinding state for the thread's two stacks. All zero if the thread has no goroutine.
struct go_stacks {
	__u64 goroutine; // address of the g
	__u64 low, high; // bounds of the goroutine's stack

	// Stack pointer of the innermost frame that has not been unwound, on each stack.
	__u64 goroutine_sp, system_sp;

	__u64 parked_labels;  // g.labels, in a goroutine sample
	__u64 mapping_start;  // of the file that has the runtime
	__u64 failed_sp;      // of the frame at which native unwinding failed
	__u32 is_in_callback; // the last switch was from Go code to the C code that called it
	__u32 has_resumed;

	__u32 loaded;
	__u32 rescheduled; // `goroutine` is not the one that switched to the system stack
};
