// Continues in V8's frames after a failure of native unwinding.
//
// V8 calls native code through an exit frame, and stores its frame pointer in the isolate's
// c_entry_fp_. If that code calls V8 again, the entry frame saves the previous value.
#pragma once

#include "bpf/runtimes/common/gap.h"
#include "bpf/runtimes/common/tls.h"
#include "bpf/runtimes/v8/cpu.h"
#include "bpf/runtimes/v8/heap.h"
#include "bpf/unwind/return_address.h"

// Bytes below the frame pointer.
#define V8_FRAME_MARKER 8
#define V8_EXIT_FRAME_SP 16

#define V8_EXIT_FRAME_BYTES_MAX 4096

// A marker is a StackFrame::Type, shifted left by one bit.
#define V8_MARKER_ENTRY 2
#define V8_MARKER_CONSTRUCT_ENTRY 4
#define V8_MARKER_MAX 128

// Returns the frame pointer of the innermost exit frame that has not been unwound, or 0.
static __always_inline __u64 v8_find_exit_frame(struct walk *w, const struct v8_layout *l)
{
	struct v8_walk *v = &w->v8;
	if (v->last_fp) {
		__u64 marker = v8_read_word(v->last_fp - V8_FRAME_MARKER);
		bool is_entry = marker == V8_MARKER_ENTRY || marker == V8_MARKER_CONSTRUCT_ENTRY;
		__u64 fp = is_entry ? v8_read_word(v->last_fp - V8_ENTRY_FRAME_EXIT_FP) : 0;
		return fp > v->last_fp ? fp : 0;
	}
	v->isolate = (struct tls_variable){ l->isolate_offset, l->isolate_model, l->isolate_musl };
	__u64 variable = l->isolate_exit_fp ? tls_get_address(w, &v->isolate) : 0;
	__u64 isolate = variable ? v8_read_word(variable + l->isolate_addend) : 0;
	return isolate ? v8_read_word(isolate + l->isolate_exit_fp) : 0;
}

// Records a gap frame, and continues at the exit frame.
BPF_GLOBAL_FUNC int v8_resume(struct walk *w)
{
	const struct v8_layout *l = w ? mapping_get_layout(&w->jit) : NULL;
	__u64 fp = l ? v8_find_exit_frame(w, l) : 0;
	if (!w || !fp || !stack_contains(w, fp))
		return STEP_NATIVE;
	__u64 sp = v8_read_word(fp - V8_EXIT_FRAME_SP),
	      pc = v8_read_word(sp - 8) & ~w->regs.signature_bits;
	if (v8_read_word(fp - V8_FRAME_MARKER) - 1 >= V8_MARKER_MAX ||
	    fp - sp > V8_EXIT_FRAME_BYTES_MAX || !is_executable_return_address(w, pc))
		return STEP_NATIVE;
	w->v8.last_fp = fp;
	return gap_push(w) ? gap_continue_at(w, pc, sp, fp) : STEP_NATIVE;
}
