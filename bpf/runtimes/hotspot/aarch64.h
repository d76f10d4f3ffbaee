// Stack frames of HotSpot's generated code on arm64 (src/hotspot/cpu/aarch64/frame_aarch64.hpp).
//
// The VM describes a frame only where it can stop a thread. At any other pc, emulating the
// following instructions shows how much of the frame exists, and whether the return address is in
// the link register.
#pragma once

#include "bpf/runtimes/hotspot/stack.h"
#include "bpf/unwind/aarch64.h"
#include "bpf/unwind/emulator_aarch64.h"

// An interpreted frame's slots, in bytes below its frame pointer.
#define HOTSPOT_FRAME_LOCALS 64
#define HOTSPOT_FRAME_BCP 72
#define HOTSPOT_FRAME_BYTES 80

#define HOTSPOT_CALL_WRAPPER 64 // the call stub's slot, in bytes below its frame pointer

#define HOTSPOT_REG_EXPRESSION_STACK 20
#define HOTSPOT_REG_BCP 22

// Limits of emulation, in instructions.
#define HOTSPOT_EPILOGUE_STEPS 8
#define HOTSPOT_SPILL_STEPS 32
#define HOTSPOT_TRANSITION_STEPS 64

#define HOTSPOT_STUB_FRAME_BYTES_MAX 1024

#define A64_CLEAR_LAST_SP 0xf81f03bf	  // stur xzr, [x29, #-16]
#define A64_SET_INTERPRETER_FP 0x910143fd // add x29, sp, #80
#define A64_STORE_CALLER_SP 0xa90403ff	  // stp xzr, xN, [sp, #64], without N
#define A64_LOAD_FROM_THREAD 0xf9400388	  // ldr x8, [x28, #N], without N

// The register in which the interpreter receives its caller's stack pointer.
static __always_inline __u64 hotspot_get_caller_sp_register(const struct walk *w)
{
	return w->hotspot.vm.version < 21 ? 13 : 19;
}

static __always_inline __u64 hotspot_get_link(const struct walk *w)
{
	return w->regs.values[REG_LINK] & ~w->regs.signature_bits;
}

static __always_inline bool hotspot_is_in_blob(const struct walk *w, __u64 pc)
{
	return pc - w->hotspot.blob.address < w->hotspot.blob.size;
}

static __always_inline enum emulation_end hotspot_emulate_blob(struct walk *w, __u64 pc,
							       __u64 stop_mask, __u64 step_limit)
{
	const struct hotspot_blob *b = &w->hotspot.blob;
	return emulate_range(w, pc, b->address, b->size, stop_mask, step_limit);
}

// Returns whether the emulation has left the code, by a return or a tail call, with known
// registers.
static __always_inline bool hotspot_emulation_has_returned(const struct aarch64_emulator *e)
{
	return (e->end == EMULATION_RETURN || e->end == EMULATION_JUMP) && e->values[REG_LINK] &&
	       e->values[REG_SP];
}

// Steps to the caller whose return address and frame pointer are in the emulated registers.
static __always_inline int hotspot_set_emulated_caller(struct walk *w, __u64 sp)
{
	w->regs.values[REG_FP] = w->emulator.values[REG_FP];
	w->regs.saved_at[SAVED_FP] = 0;
	return hotspot_set_caller(w, w->emulator.values[REG_LINK], sp, 0);
}

static __always_inline int hotspot_pop_frameless(struct walk *w)
{
	return hotspot_set_caller(w, w->regs.interrupted ? w->regs.values[REG_LINK] : 0,
				  w->regs.values[REG_SP], 0);
}

// ---- Compiled methods

// Pops a partially constructed frame. The prologue is `sub sp, sp, size; stp x29, x30, [sp, size -
// 16]` or `stp x29, x30, [sp, -16]!; sub sp, sp, size - 16`, with checks before and after.
static __always_inline int hotspot_pop_in_prologue(struct walk *w)
{
	const struct hotspot_blob *b = &w->hotspot.blob;
	const struct aarch64_emulator *e = &w->emulator;
	if (!b->frame_bytes) // a method handle intrinsic
		return hotspot_pop_frameless(w);
	__u64 size = hotspot_get_blob_field(w, __s16, HS_BLOB_FRAME_COMPLETE);
	enum emulation_end end = emulate_range(w, w->regs.pc, b->code, size, STOP_AT_LINK_STORE,
					       HOTSPOT_TRANSITION_STEPS);
	__u64 sp = e->values[REG_SP];
	if (end == EMULATION_LINK_STORE)
		return hotspot_set_emulated_caller(w, e->link_address + 8);
	if (end != EMULATION_JUMP || !sp)
		return TRUNCATED_RUNTIME;
	if (!hotspot_is_in_blob(w, e->pc)) // a failed inline cache or class initialization check
		return hotspot_set_emulated_caller(w, sp);
	return hotspot_pop_frame(w, sp + b->frame_bytes - w->regs.values[REG_SP], true);
}

// Returns whether a pc after the prologue has less than a complete frame. That is so in an
// epilogue, in the slow path of its safepoint poll, and at C1's entry for on-stack replacement.
static __always_inline bool hotspot_is_in_epilogue(struct walk *w)
{
	struct aarch64_emulator *e = &w->emulator;
	__u64 size = w->hotspot.blob.frame_bytes;
	enum emulation_end end =
		hotspot_emulate_blob(w, w->regs.pc, STOP_AT_LINK_STORE, HOTSPOT_EPILOGUE_STEPS);
	if (end == EMULATION_LINK_STORE && size > 16 &&
	    e->link_address + 8 == e->values[REG_SP] + size) {
		e->values[REG_SP] += size;
		return true;
	}
	// A method calls distant code through trampolines in its own blob.
	if (!hotspot_emulation_has_returned(e) ||
	    (end == EMULATION_JUMP && hotspot_is_in_blob(w, e->values[REG_LINK])))
		return false;
	return emulator_link_is_unchanged(e) || e->values[REG_SP] - w->regs.values[REG_SP] < size;
}

// Requires the emulator's state from hotspot_is_in_epilogue().
static __always_inline int hotspot_pop_in_epilogue(struct walk *w)
{
	return hotspot_set_emulated_caller(w, w->emulator.values[REG_SP]);
}

static __always_inline bool hotspot_follows_call(__u64 pc)
{
	return a64_is_call(cpu_read_instruction(pc - 4));
}

// Returns whether an epilogue ends within `size` bytes of `pc`. Searches at most 256 bytes.
BPF_GLOBAL_FUNC int hotspot_contains_epilogue(struct walk *w, __u64 pc, __u64 size)
{
	if (!w)
		return false;
	if (size > sizeof(w->vma.words))
		size = sizeof(w->vma.words);
	user_read(w->vma.words, size, (void *)pc);
	const __u32 *code = (const __u32 *)w->vma.words;
	for (__u64 i = 0; i < sizeof(w->vma.words) / 4 && i < size / 4; i++)
		if (code[i] == A64_RET)
			return true;
	return false;
}

// Around a GC barrier, a type check or another call without a safepoint, compiled code saves
// registers below its frame. Sets w->hotspot.spill by following the code at `pc` to their removal.
BPF_GLOBAL_FUNC int hotspot_find_spill(struct walk *w, __u64 pc)
{
	if (!w)
		return 0;
	struct hotspot_spill *spill = &w->hotspot.spill;
	const struct aarch64_emulator *e = &w->emulator;
	*spill = (struct hotspot_spill){ pc };
	if (hotspot_is_java_call_site(w))
		return 0;
	hotspot_emulate_blob(w, pc, 0, HOTSPOT_SPILL_STEPS);
	__s64 bytes = e->highest_sp - w->regs.values[REG_SP];
	if (hotspot_emulation_has_returned(e) && !emulator_link_is_unchanged(e))
		bytes -= w->hotspot.blob.frame_bytes;
	if (bytes > 0)
		*spill = (struct hotspot_spill){
			hotspot_is_in_blob(w, e->continuation) ? e->continuation : pc, bytes
		};
	return 0;
}

// hotspot_find_spill() has counted all pushes.
static __always_inline __u32 hotspot_count_pushed_bytes(struct walk *w)
{
	return 0;
}

// ---- The interpreter and adapters

// Returns whether the method entry sequence has set the frame pointer, but has not yet stored the
// caller's stack pointer.
static __always_inline bool hotspot_frame_is_partial(const struct walk *w, __u64 fp)
{
	if (fp - w->regs.values[REG_SP] != HOTSPOT_FRAME_BYTES)
		return false;
	for (int offset = -4; offset >= -HOTSPOT_BYTES_BEFORE_PC; offset -= 4) {
		__u32 code = hotspot_get_code(w, offset, 4);
		if (code == A64_SET_INTERPRETER_FP ||
		    A64_MATCHES(code, 0xffff83ff, A64_STORE_CALLER_SP))
			return code == A64_SET_INTERPRETER_FP;
	}
	return false;
}

// Returns whether `fp` belongs to the frame that the interpreter is executing. During a call or
// return it may be the caller's, or, if the caller is compiled, an older one or invalid.
static __always_inline int hotspot_frame_is_current(struct walk *w, __u64 fp)
{
	if (!fp || fp - w->regs.values[REG_SP] < HOTSPOT_FRAME_BYTES ||
	    hotspot_frame_is_partial(w, fp))
		return false;
	if (!hotspot_read_slot(w, fp - HOTSPOT_LAST_SP))
		return hotspot_is_generated(w,
					    hotspot_read_slot(w, fp + 8) & ~w->regs.signature_bits);
	// A call has returned, and up to two instructions restore the expression stack pointer.
	return hotspot_get_code(w, 0, 4) == A64_CLEAR_LAST_SP ||
	       hotspot_get_code(w, 4, 4) == A64_CLEAR_LAST_SP ||
	       hotspot_get_code(w, 8, 4) == A64_CLEAR_LAST_SP;
}

// Unwinds interpreter code whose frame is absent or only partially constructed.
static __always_inline int hotspot_pop_interpreter_transition(struct walk *w, __u64 fp)
{
	const struct hotspot_vm *vm = &w->hotspot.vm;
	const struct aarch64_emulator *e = &w->emulator;
	__u64 caller_sp = w->regs.values[hotspot_get_caller_sp_register(w)];
	if (hotspot_frame_is_partial(w, fp))
		return hotspot_set_caller(w, hotspot_read_slot(w, fp + 8), caller_sp, fp);
	if (emulate_range(w, w->regs.pc, vm->interpreter, vm->interpreter_size, 0,
			  HOTSPOT_TRANSITION_STEPS) == EMULATION_RETURN &&
	    hotspot_emulation_has_returned(e))
		return hotspot_set_emulated_caller(w, e->values[REG_SP]);

	// A method entry moves the stack pointer to its locals, which can be above the caller's.
	return caller_sp - w->regs.values[REG_SP] + HOTSPOT_LOCALS_BYTES_MAX <
			       2 * HOTSPOT_LOCALS_BYTES_MAX
		       ? hotspot_set_caller(w, w->regs.values[REG_LINK], caller_sp, 0)
		       : TRUNCATED_RUNTIME;
}

// An adapter ends with a jump. A C2I adapter has by then pushed the arguments, and set the
// interpreter's registers. For an interpreted caller, only the frame pointer matters.
static __always_inline int hotspot_pop_adapter(struct walk *w)
{
	const struct aarch64_emulator *e = &w->emulator;
	hotspot_emulate_blob(w, w->regs.pc, 0, EMULATOR_STEPS_MAX);
	if (!hotspot_emulation_has_returned(e))
		return TRUNCATED_RUNTIME;
	bool is_c2i = e->values[HOTSPOT_REG_EXPRESSION_STACK] == e->values[REG_SP];
	return hotspot_set_emulated_caller(
		w, emulator_get(e, is_c2i ? hotspot_get_caller_sp_register(w) : REG_SP));
}

// ---- Stubs

// Returns whether the frame pointer is that of the interrupted stub, which has then saved the link
// register there or has made a call.
static __always_inline bool hotspot_stub_owns_fp(struct walk *w)
{
	__u64 fp = hotspot_get_fp(w), link = hotspot_get_link(w);
	if (!fp || fp - w->regs.values[REG_SP] > HOTSPOT_STUB_FRAME_BYTES_MAX ||
	    w->hotspot.blob.kind == BLOB_CONTINUATION)
		return false;
	return hotspot_is_in_blob(w, link) ||
	       (hotspot_read_slot(w, fp + 8) & ~w->regs.signature_bits) == link;
}

// Emulates a stub to its end. Where that fails, uses its frame pointer or its fixed frame size.
static __always_inline int hotspot_pop_stub(struct walk *w)
{
	const struct aarch64_emulator *e = &w->emulator;
	hotspot_emulate_blob(w, w->regs.pc, 0, EMULATOR_STEPS_MAX);
	if (hotspot_emulation_has_returned(e))
		return hotspot_set_emulated_caller(w, e->values[REG_SP]);
	if (w->regs.interrupted)
		return hotspot_stub_owns_fp(w) ? hotspot_pop_by_fp(w) : TRUNCATED_RUNTIME;
	int r = hotspot_pop_frame(w, w->hotspot.blob.frame_bytes, true);
	return r ?: hotspot_is_generated(w, w->regs.pc) ? STEP_CALLER : TRUNCATED_RUNTIME;
}

static __always_inline int hotspot_pop_interrupted_upcall(struct walk *w)
{
	return hotspot_pop_stub(w);
}

// Returns the offset of JavaThread::_cont_entry, which the return barrier at the pc loads first, or
// 0.
static __always_inline __u32 hotspot_decode_return_barrier(const struct walk *w)
{
	__u32 code = cpu_read_instruction(w->regs.pc);
	return A64_MATCHES(code, 0xffc003ff, A64_LOAD_FROM_THREAD) ? 8 * A64_FIELD(code, 10, 12)
								   : 0;
}
