// Stack frames of HotSpot's generated code on x86-64 (src/hotspot/cpu/x86/frame_x86.hpp).
//
// The VM describes a frame only where it can stop a thread. At any other pc, the surrounding
// instructions show how much of the frame exists. Instruction patterns are little-endian integers.
#pragma once

#include "bpf/runtimes/hotspot/stack.h"
#include "bpf/unwind/decode_x86_64.h"

// An interpreted frame's slots, in bytes below its frame pointer.
#define HOTSPOT_FRAME_LOCALS 56
#define HOTSPOT_FRAME_BCP 64
#define HOTSPOT_FRAME_BYTES 72

// r13 is the bytecode pointer in the interpreter, the caller's stack pointer on method entry, and
// the return address on method exit.
#define REG_13 (REG_8 + 5)
#define REG_11 (REG_8 + 3)
#define HOTSPOT_REG_BCP REG_13

#define HOTSPOT_PUSHES_MAX 16
#define HOTSPOT_SPILL_INSTRUCTIONS_MAX 128

#define HOTSPOT_CALL_WRAPPER 48 // the call stub's slot, in bytes below its frame pointer

#define X86_REX_B 0x41 // the prefix that selects r8 to r15
#define X86_PUSH_AX 0x50
#define X86_POP_AX 0x58
#define X86_POP_BP 0x5d
#define X86_POP_DI 0x5f
#define X86_POP_MEMORY 0x8f
#define X86_RET 0xc3
#define X86_LEAVE 0xc9
#define X86_CALL 0xe8
#define X86_POP_13 0x5d41
#define X86_JMP_DI 0xe7ff
#define X86_MOV_10_IMM64 0xba49
#define X86_CALL_10 0xd2ff41
#define X86_MOV_BP_SP 0xec8b48
#define X86_MOV_13_SP 0xec8b4c
#define X86_LEA_13_SP 0x6c8d4c
#define X86_MOV_SP_11 0xe38b49
#define X86_ADD_SP 0xc48348
#define X86_SUB_SP 0xec8348
#define X86_IMM8_FLAG 0x200
#define X86_AND_SP 0xe48348
#define X86_TEST_AT_10 0x028541
#define X86_MOV_10_THREAD 0x978b4d
#define X86_CMP_SP_THREAD_8 0x673b49
#define X86_CMP_SP_THREAD_32 0xa73b49
#define X86_STORE_AX_AT_SP 0x24048948
#define X86_CMP_PENDING_EXCEPTION 0x087f8349
#define X86_MOV_SP_THREAD 0xa78b49
#define X86_CLEAR_LAST_SP 0xf045c748

static __always_inline int hotspot_pop_frameless(struct walk *w)
{
	return hotspot_pop_frame(w, 8, false);
}

// ---- Compiled methods

// Returns whether the instruction that ends at `end_offset` from the pc has `opcode` and
// `immediate`. `opcode` is the imm8 form; the imm32 form lacks X86_IMM8_FLAG.
BPF_GLOBAL_FUNC int hotspot_is_sp_adjustment(struct walk *w, __s64 end_offset, __u32 opcode,
					     __u32 immediate)
{
	__u64 index = HOTSPOT_BYTES_BEFORE_PC + end_offset - 7;
	barrier_var(index);
	if (!w || index > HOTSPOT_BYTES_BEFORE_PC)
		return false;
	__u64 code = *(const __u64 *)&w->hotspot.code[index] << 8;
	return code >> 32 == ((__u64)immediate << 24 | opcode) ||
	       code >> 8 == ((__u64)immediate << 24 | (opcode & ~X86_IMM8_FLAG));
}

// Pops a partially constructed frame. The prologue is `push rbp; sub rsp, size - 16` or `sub rsp,
// size - 8; mov [rsp + size - 16], rbp`, with checks before and after.
static __always_inline int hotspot_pop_in_prologue(struct walk *w)
{
	__u32 size = w->hotspot.blob.frame_bytes;
	__u64 code_offset = w->regs.pc - w->hotspot.blob.code;
	for (__u64 distance = 0; distance <= HOTSPOT_BYTES_BEFORE_PC - 7 && distance < code_offset;
	     distance++) {
		if (hotspot_is_sp_adjustment(w, -distance, X86_SUB_SP, size - 16))
			return hotspot_pop_frame(w, size, true);
		if (hotspot_is_sp_adjustment(w, -distance, X86_SUB_SP, size - 8))
			return hotspot_pop_frame(w, size, distance != 0);
	}
	bool pushed = hotspot_get_code(w, 0, 3) == X86_MOV_BP_SP ||
		      hotspot_is_sp_adjustment(w, 4, X86_SUB_SP, size - 16) ||
		      hotspot_is_sp_adjustment(w, 7, X86_SUB_SP, size - 16);
	return hotspot_pop_frame(w, pushed ? 16 : 8, pushed);
}

// Returns the remaining frame size if the pc is in an epilogue, or else 0. An epilogue is `add rsp,
// size - 16; pop rbp` or `leave`, then a safepoint poll or an exception check, then `ret` or a
// jump.
BPF_GLOBAL_FUNC __u32 hotspot_get_epilogue_frame_size(struct walk *w)
{
	if (!w)
		return 0;
	__u32 size = w->hotspot.blob.frame_bytes;
	__u32 first = hotspot_get_code(w, 0, 1), start = hotspot_get_code(w, 0, 3);
	if (first == X86_POP_BP)
		return 16;
	if (first == X86_RET || start == X86_CMP_SP_THREAD_8 || start == X86_CMP_SP_THREAD_32)
		return w->hotspot.blob.kind == BLOB_COMPILED || first == X86_RET ? 8 : 0;
	if (hotspot_get_code(w, -1, 1) == X86_POP_BP &&
	    hotspot_is_sp_adjustment(w, -1, X86_ADD_SP, size - 16))
		return 8;
	if (hotspot_get_code(w, -1, 1) == X86_LEAVE && w->hotspot.blob.kind == BLOB_NATIVE &&
	    (hotspot_get_code(w, 0, 4) | X86_IMM8_FLAG) == X86_CMP_PENDING_EXCEPTION)
		return 8;
	if ((start & 0xf0ff) == 0x800f) // a long conditional jump
		return hotspot_get_code(w, 6, 1) == X86_RET ? 8 : 0;
	if ((start & 0xff00f0) == (X86_RET << 16 | 0x70)) // a short conditional jump
		return 8;
	return hotspot_get_code(w, 0, 4) == ((__u32)X86_RET << 24 | X86_TEST_AT_10) ? 8 : 0;
}

static __always_inline bool hotspot_is_in_epilogue(struct walk *w)
{
	return hotspot_get_epilogue_frame_size(w);
}

static __always_inline int hotspot_pop_in_epilogue(struct walk *w)
{
	__u32 size = hotspot_get_epilogue_frame_size(w);
	return hotspot_pop_frame(w, size, size > 8);
}

static __always_inline bool hotspot_follows_call(__u64 pc)
{
	return hotspot_read(__u8, pc - 5) == X86_CALL;
}

static long hotspot_epilogue_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	__u64 offset = index;
	barrier_var(offset);
	__u32 code =
		offset <= sizeof(w->vma.words) - 4 ? *(__u32 *)((void *)w->vma.words + offset) : 0;
	__u32 next = code >> 8;
	w->search_result = (__u8)code == X86_POP_BP &&
			   (next == X86_CMP_SP_THREAD_8 || next == X86_CMP_SP_THREAD_32 ||
			    next == X86_MOV_10_THREAD);
	return w->search_result != 0;
}

// Returns whether an epilogue starts within `size` bytes of `pc`. Searches at most 256 bytes.
static __always_inline bool hotspot_contains_epilogue(struct walk *w, __u64 pc, __u64 size)
{
	barrier_var(size);
	if (size > sizeof(w->vma.words))
		size = sizeof(w->vma.words);
	user_read(w->vma.words, size, (void *)pc);
	return size >= 4 && walk_search(w, size - 3, hotspot_epilogue_callback);
}

// Returns whether `opcode` is a move, a call or vzeroupper.
static __always_inline bool hotspot_is_spill_opcode(__u64 opcode, __u64 modrm)
{
	if (opcode >> 8 == OPCODE_0F >> 8) // 10, 11, 6e, 6f, 77, 7e, 7f, 90, 91, d6
		return opcode_is_in_set(opcode, 0x30000, 0xc080c00000000000, 0x30000, 0x400000);
	if (opcode == 0xff)
		return (modrm >> 3 & 7) == 2;
	// 87, 89, 8b, 8d, b8 to bf, c7, e8
	return opcode < OPCODE_0F &&
	       opcode_is_in_set(opcode, 0, 0, 0xff00000000002a80, 0x10000000080);
}

static long hotspot_spill_callback(__u32 index, struct walk **context)
{
	struct hotspot_spill *spill = &(*context)->hotspot.spill;
	const struct decoded *in = &spill->instruction;
	__u8 *code = (*context)->hotspot.object;
	if (user_read(code, DECODE_READ_BYTES, (void *)spill->pc))
		return 1;
	x86_decode((const void *)code, &spill->instruction);
	spill->pc += in->size;
	__u32 start = *(const __u32 *)code % (1 << 24) | X86_IMM8_FLAG;
	if (start == X86_ADD_SP || start == X86_SUB_SP) {
		spill->bytes += start == X86_ADD_SP ? in->immediate : -in->immediate;
		return 0;
	}
	if (in->opcode == X86_POP_AX || in->opcode == X86_PUSH_AX) {
		spill->bytes += in->opcode == X86_POP_AX ? 8 : -8;
		return 0;
	}
	spill->is_complete = in->opcode == 0xe9 || in->opcode == 0xeb;
	spill->pc += spill->is_complete ? in->immediate : 0;
	return !hotspot_is_spill_opcode(in->opcode, in->modrm);
}

// The slow path of a GC barrier is after the method's body. It saves registers below the frame,
// calls the VM, restores them and jumps back. Sets w->hotspot.spill by following that sequence
// from `pc`.
BPF_GLOBAL_FUNC int hotspot_find_spill(struct walk *w, __u64 pc)
{
	if (!w)
		return 0;
	struct hotspot_spill *spill = &w->hotspot.spill;
	*spill = (struct hotspot_spill){ pc };
	struct walk *context = w;
	bpf_loop(HOTSPOT_SPILL_INSTRUCTIONS_MAX, hotspot_spill_callback, &context, 0);
	if (!spill->is_complete || spill->bytes <= 0 ||
	    spill->pc - w->hotspot.blob.address >= w->hotspot.blob.size)
		*spill = (struct hotspot_spill){ pc };
	return 0;
}

// Returns the number of bytes that compiled code has pushed below its fixed frame.
static __always_inline __u32 hotspot_count_pushed_bytes(struct walk *w)
{
	hotspot_code_read(w);
	if (hotspot_get_code(w, 0, 1) == X86_POP_MEMORY &&
	    (hotspot_get_code(w, 1, 2) & 0xff3f) == 0x2404)
		return 8;

	// C1 checks a type by pushing two registers, calling a stub, and popping them.
	__u32 code = hotspot_get_code(w, 0, 4), bytes = 0;
	if (((__u8)code == X86_REX_B ? code >> 8 & 0xfff8 : code & 0xfff8) ==
	    (X86_CALL << 8 | X86_PUSH_AX))
		return 8;
	if ((__u8)code == X86_CALL)
		code = hotspot_get_code(w, 5, 4);
	for (int i = 0; i < 2; i++, bytes += 8, code >>= 8) {
		if ((__u8)code == X86_REX_B)
			code >>= 8;
		if ((code & 0xf8) != X86_POP_AX)
			break;
	}
	return bytes;
}

// ---- The interpreter and adapters

// Returns whether `fp` belongs to the frame that the interpreter is executing. During a call or
// return it may be the caller's, or, if the caller is compiled, an older one or invalid.
static __always_inline int hotspot_frame_is_current(struct walk *w, __u64 fp)
{
	if (!fp || fp - w->regs.values[REG_SP] < HOTSPOT_FRAME_BYTES)
		return false;
	if (!hotspot_read_slot(w, fp - HOTSPOT_LAST_SP))
		return true;
	// A call has returned, and one or two instructions restore the stack pointer.
	return hotspot_get_code(w, 0, 4) == X86_CLEAR_LAST_SP ||
	       hotspot_get_code(w, 4, 4) == X86_CLEAR_LAST_SP ||
	       hotspot_get_code(w, 5, 4) == X86_CLEAR_LAST_SP ||
	       hotspot_get_code(w, 9, 4) == X86_CLEAR_LAST_SP;
}

// Unwinds a method entry sequence, which holds the return address in rax while it extends the
// stack. `sp_in_13`: r13 has the caller's stack pointer.
BPF_GLOBAL_FUNC int hotspot_pop_method_entry(struct walk *w, int sp_in_13)
{
	if (!w)
		return TRUNCATED_RUNTIME;
	const __u64 *values = w->regs.values;
	bool popped = hotspot_get_code(w, -1, 1) == X86_POP_AX;
	bool return_address_in_ax = popped || hotspot_get_code(w, 0, 1) == X86_PUSH_AX ||
				    hotspot_get_code(w, 0, 4) == X86_STORE_AX_AT_SP ||
				    hotspot_get_code(w, 0, 3) == X86_SUB_SP ||
				    hotspot_get_code(w, 0, 3) == X86_AND_SP;
	__u64 pc = hotspot_read_slot(w, values[REG_SP]);
	if (return_address_in_ax || !hotspot_is_generated(w, pc))
		pc = values[REG_AX];
	__u64 sp = sp_in_13 ? values[REG_13] : values[REG_SP] + (popped ? 0 : 8);
	return hotspot_set_caller(w, pc, sp, 0);
}

// A C2I adapter copies its caller's stack pointer to r13 just before it moves the arguments. For an
// interpreted caller, only the frame pointer matters.
static __always_inline int hotspot_pop_adapter(struct walk *w)
{
	if (!w->regs.interrupted)
		return TRUNCATED_RUNTIME;
	hotspot_code_read(w);
	for (int offset = -HOTSPOT_BYTES_BEFORE_PC; offset <= -3; offset++)
		if (hotspot_get_code(w, offset, 3) == X86_MOV_13_SP ||
		    hotspot_get_code(w, offset, 3) == X86_LEA_13_SP)
			return hotspot_pop_method_entry(w, true);
	return hotspot_pop_method_entry(w, false);
}

// Unwinds interpreter code whose frame is absent or only partially constructed.
static __always_inline int hotspot_pop_interpreter_transition(struct walk *w, __u64 fp)
{
	const __u64 *values = w->regs.values, sp = values[REG_SP];
	if (fp && fp - sp < HOTSPOT_FRAME_BYTES)
		return hotspot_set_caller(w, hotspot_read_slot(w, fp + 8),
					  fp == sp ? values[REG_13]
						   : hotspot_read_slot(w, fp - HOTSPOT_CALLER_SP),
					  fp);

	// `leave; pop r13; mov rsp, rbx; jmp r13`, or for a native method with rdi and r11.
	if (hotspot_get_code(w, -1, 3) == (X86_POP_13 << 8 | X86_LEAVE))
		return hotspot_set_caller(w, hotspot_read_slot(w, sp), values[REG_BX], 0);
	if (hotspot_is_generated(w, values[REG_13]) &&
	    values[REG_BX] - sp < HOTSPOT_LOCALS_BYTES_MAX)
		return hotspot_set_caller(w, values[REG_13], values[REG_BX], 0);
	if (hotspot_get_code(w, -1, 2) == (X86_POP_DI << 8 | X86_LEAVE))
		return hotspot_set_caller(w, hotspot_read_slot(w, sp), values[REG_11], 0);
	if (hotspot_get_code(w, 0, 3) == X86_MOV_SP_11 || hotspot_get_code(w, 0, 2) == X86_JMP_DI)
		return hotspot_set_caller(w, values[REG_DI], values[REG_11], 0);

	return values[REG_13] - sp < HOTSPOT_LOCALS_BYTES_MAX ? hotspot_pop_method_entry(w, true)
							      : TRUNCATED_RUNTIME;
}

// ---- Stubs

// Returns whether `pc` follows a call whose target is in w->hotspot.blob.
BPF_GLOBAL_FUNC int hotspot_follows_call_to_blob(struct walk *w, __u64 pc)
{
	if (!w || !hotspot_is_generated(w, pc))
		return false;
	__u64 tail = user_read_word(pc - 8), target = 0;
	if (tail >> 40 == X86_CALL_10 && hotspot_read(__u16, pc - 13) == X86_MOV_10_IMM64)
		target = user_read_word(pc - 11);
	else if ((__u8)(tail >> 24) == X86_CALL)
		target = pc + (__s32)(tail >> 32);
	return target - w->hotspot.blob.address < w->hotspot.blob.size;
}

// An upcall stub starts with `push rbp; mov rbp, rsp`, and ends with `leave; ret`.
static __always_inline int hotspot_pop_interrupted_upcall(struct walk *w)
{
	hotspot_code_read(w);
	__u64 offset = w->regs.pc - w->hotspot.blob.code;
	if (!offset || hotspot_get_code(w, -1, 2) == (X86_RET << 8 | X86_LEAVE))
		return hotspot_pop_frame(w, 8, false);
	return offset == 1 ? hotspot_pop_frame(w, 16, true) : hotspot_pop_by_fp(w);
}

// A stub has a frame pointer, a fixed frame size or a few pushed registers. Each candidate return
// address is validated to determine which.
static __always_inline int hotspot_pop_stub(struct walk *w)
{
	__u64 sp = w->regs.values[REG_SP], fp = hotspot_get_fp(w),
	      size = w->hotspot.blob.frame_bytes;
	__u64 fp_return_address = fp ? hotspot_read_slot(w, fp + 8) : 0;
	if (hotspot_follows_call_to_blob(w, fp_return_address))
		return hotspot_pop_by_fp(w);
	if (fp_return_address == ~0ULL &&
	    hotspot_follows_call_to_blob(w, hotspot_read_slot(w, fp + 16))) // an entry barrier
		return hotspot_set_caller(w, hotspot_read_slot(w, fp + 16), fp + 24, fp);
	if (!w->regs.interrupted)
		return hotspot_pop_frame(
			w, hotspot_is_generated(w, hotspot_read_slot(w, sp + size - 8)) ? size : 0,
			true);

	for (__u64 bytes = 8; bytes <= 8 * HOTSPOT_PUSHES_MAX; bytes += 8)
		if (hotspot_follows_call_to_blob(w, hotspot_read_slot(w, sp + bytes - 8)))
			return hotspot_pop_frame(w, bytes, bytes == size);
	// libjvm.so calls some stubs directly, such as the call stub that enters Java methods.
	if (hotspot_is_in_libjvm(w, hotspot_read_slot(w, sp)))
		return hotspot_pop_frame(w, 8, false);
	return hotspot_is_in_libjvm(w, fp_return_address) && fp - sp < 256 ? hotspot_pop_by_fp(w)
									   : TRUNCATED_RUNTIME;
}

// Returns the offset of JavaThread::_cont_entry, which the return barrier at the pc loads first, or
// 0.
static __always_inline __u32 hotspot_decode_return_barrier(const struct walk *w)
{
	__u64 code = user_read_word(w->regs.pc);
	return code % (1 << 24) == X86_MOV_SP_THREAD ? code >> 24 : 0;
}
