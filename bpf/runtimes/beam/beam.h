// Unwinds the stack of the Erlang process that a scheduler thread is running. Its frames are the
// callers of the thread's native frames.
//
// Each process has a private stack, on which return addresses are the only untagged words. Like the
// VM's stack traces, the unwinder scans for those. The root is the process's first function.
//
// A "fragment" is the JIT's term for shared generated code outside all modules.
#pragma once

#include "bpf/runtimes/beam/frame_cache.h"
#include "bpf/runtimes/common/gap.h"

#if defined(__TARGET_ARCH_x86)
#include "bpf/runtimes/beam/x86_64.h"
#elif defined(__TARGET_ARCH_arm64)
#include "bpf/runtimes/beam/aarch64.h"
#endif

#define BEAM_WORDS_PER_ITERATION 8
#define BEAM_CODE_INDEX_COUNT 3
#define BEAM_RANGES_BYTES 32

static __always_inline void beam_begin(struct walk *w)
{
	w->beam.scanning = false;
}

// ---- Stack scan

// Scans up to BEAM_WORDS_PER_ITERATION words for a return address, and stores it in
// `return_address`. Returns STEP_NATIVE if they contain none.
static __always_inline int beam_scan_words(struct walk *w)
{
	struct beam_walk *b = &w->beam;
	if (!CALL_PUSHES_RETURN_ADDRESS && b->link) {
		b->return_address = b->link;
		b->link = 0;
		return STEP_CALLER;
	}
	for (int i = 0; i < BEAM_WORDS_PER_ITERATION; i++) {
		__u64 word;
		if (b->scan_address >= b->scan_limit)
			return b->scan_limit < b->stack_end ? TRUNCATED_DEPTH : STEP_ROOT;
		if (!stack_read(&w->stack, b->scan_address, &word))
			return TRUNCATED_STACK_READ;
		b->scan_address += 8;
		// As in the VM's stack traces, consecutive equal return addresses are one frame.
		// With +JPperf the stack also has frame pointers.
		if (word % 4 == 0 && word != b->return_address &&
		    word - b->heap > b->stack_end - b->heap) {
			b->return_address = word;
			return STEP_CALLER;
		}
	}
	return STEP_NATIVE;
}

// Pushes the next frame if it is cached. A cache miss ends the loop, because resolving a frame from
// here would exceed BPF's call depth limit.
static long beam_scan_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	struct beam_walk *b = &w->beam;
	int r = beam_scan_words(w);
	if (r == STEP_CALLER) {
		r = beam_lookup_cached_frame(w, b->return_address - 1);
		if (r == STEP_NATIVE && b->stack_moved && beam_is_normal_exit(w, b->return_address))
			r = STEP_ROOT;
	}
	if (r == STEP_CALLER && b->entry.serial)
		r = code_frame_push(w, b->entry.serial, b->entry.line) ? STEP_NATIVE
								       : TRUNCATED_DEPTH;
	b->result = r;
	return r != STEP_NATIVE;
}

// Pushes frames up to and including the first cache miss.
static __always_inline int beam_push_callers(struct walk *w)
{
	struct beam_walk *b = &w->beam;
	struct walk *context = w;
	bpf_loop(BEAM_SCAN_BYTES_MAX / 8 + 1, beam_scan_callback, &context, 0);
	int r = b->result ?: beam_push_entry(w, b->return_address - 1);
	if (r == STEP_ROOT && w->record.user_frames == b->first_frame)
		return beam_push_scheduler(w);
	return r == STEP_NATIVE ? STEP_CALLER : r;
}

// ---- Leaf frame

static __always_inline int beam_push_leaf(struct walk *w, __u64 address)
{
	struct beam_walk *b = &w->beam;
	__u64 function = b->buffer[BEAM_PROCESS_FUNCTION];
	if (b->emulator.activity == BEAM_NATIVE)
		return beam_push_native_function(w, function);
	if (b->emulator.resume_in_register) {
		// A context switch stores Process.i and Process.current only after it has switched
		// to the thread's stack. Until then both are stale.
		address = w->regs.values[BEAM_REG_RESUME] - 1;
		function = 0;
	} else if (b->emulator.activity == BEAM_SCHEDULED) {
		address = b->buffer[BEAM_PROCESS_RESUME] - 1;
	}

	// The veneers that jump to fragments follow a module's last function, but are not part of
	// it.
	bool in_veneer = b->emulator.activity == BEAM_RUNNING && beam_is_in_veneer(w);
	int r = in_veneer ? STEP_NATIVE : beam_push_frame(w, address);
	if (b->emulator.activity == BEAM_SCHEDULED) {
		b->return_address = address + 1;
		return r == STEP_NATIVE ? beam_push_native_function(w, function) : r;
	}
	if (r == STEP_CALLER)
		b->scan_address = beam_find_scan_start(w, w->regs.pc, b->scan_address);
	return r == STEP_NATIVE ? beam_push_fragment_caller(w) : r;
}

static __always_inline bool beam_ranges_read(struct beam_walk *b)
{
	__u32 index = user_read_word(b->base + b->layout.code_index);
	__u64 ranges = b->base + b->layout.ranges + BEAM_RANGES_BYTES * (__u64)index;
	b->module.size = b->file_slot = 0;
	b->recent_module_count = 0;
	return index < BEAM_CODE_INDEX_COUNT && !user_read(&b->ranges, 16, (void *)ranges);
}

// A dirty scheduler runs no Erlang code, and its loop is a C function.
static __always_inline int beam_enter_from_dirty_loop(struct walk *w)
{
	__u64 process = beam_process_find(w);
	if (!process)
		return STEP_NATIVE;
	w->beam.emulator.activity = BEAM_SCHEDULED;
	w->beam.emulator.resume_in_register = false;
	return beam_process_read(w, process, 0) ? STEP_CALLER : TRUNCATED_RUNTIME;
}

// After the scan has started, w->regs no longer changes, and each call continues the scan.
BPF_GLOBAL_FUNC int beam_frame(struct walk *w, __u64 address)
{
	if (!w)
		return TRUNCATED_RUNTIME;
	struct beam_walk *b = &w->beam;
	if (b->scanning)
		return beam_push_callers(w);

	const struct beam_layout *layout = mapping_get_layout(&w->jit);
	bool is_jit_code = w->mapping.file == FILE_ANONYMOUS;
	b->base = mapping_get_base(&w->jit);
	if (!layout ||
	    (!is_jit_code && !function_range_contains(&layout->dirty_main, address - b->base)))
		return STEP_NATIVE;
	b->layout = *layout;
	int r = is_jit_code ? beam_enter_from_code(w) : beam_enter_from_dirty_loop(w);
	if (r != STEP_CALLER)
		return r == STEP_ROOT ? beam_push_scheduler(w) : r;
	if (!beam_ranges_read(b))
		return TRUNCATED_RUNTIME;
	b->scanning = true;
	b->return_address = b->link = 0;
	b->first_frame = w->record.user_frames;
	return beam_push_leaf(w, address);
}

// Continues at the frame from which the VM called C code.
BPF_GLOBAL_FUNC int beam_resume(struct walk *w)
{
	const struct beam_layout *layout = w ? mapping_get_layout(&w->jit) : NULL;
	if (!layout || w->beam.scanning || w->record.truncated || !beam_scheduler_find(w))
		return STEP_NATIVE;
	const struct beam_scheduler *s = beam_get_scheduler(w);
	__u64 sp = s->registers;
	__u64 pc = s->type ? mapping_get_base(&w->jit) + layout->dirty_main.file_off + 1
			   : beam_get_return_to_jit_code(sp);
	if (!s->process || !pc || !gap_push(w))
		return STEP_NATIVE;
	w->regs.pc = pc;
	w->regs.values[REG_SP] = w->regs.values[REG_BASE] = sp;
	w->regs.values[REG_FP] = BEAM_UNKNOWN_STACK_POINTER;
	w->regs.saved_at[SAVED_FP] = w->regs.saved_at[SAVED_BASE_REGISTER] = 0;
	w->regs.interrupted = w->chained = false;
	return STEP_CALLER;
}
