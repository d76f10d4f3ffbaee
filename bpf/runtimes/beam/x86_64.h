// Emulates the Erlang JIT's code to recover state for which the VM has no tables.
//
// Erlang code runs on its process's stack, and switches rsp to the thread's stack to call C. The
// instructions after the call show where the process's stack pointer was saved.
//
// The slots of a new frame contain stale return addresses until they are first written. They are
// guaranteed to be initialized only at the next safe point, where the VM may scan the stack. Every
// slot that is written or popped before that point therefore belongs to the leaf frame. This holds
// on every path, so the emulator ignores the flags.
#pragma once

#include "bpf/runtimes/beam/frame_cache.h"
#include "bpf/runtimes/beam/process.h"
#include "bpf/unwind/decode_x86_64.h"

#define BEAM_EMULATION_STEPS_MAX 64
#define BEAM_CODE_BYTES 256
#define BEAM_FRAGMENT_STACK_WORDS 4 // at most, including the fragment's return address

#define BEAM_REG_RESUME REG_DX
#define BEAM_REG_PROCESS (REG_8 + 5)

// Instructions as the JIT encodes them: a little-endian pattern and its size in bytes.
#define BEAM_HAS_PREFIX(bytes, pattern, size) \
	((bytes) << (64 - 8 * (size)) == (__u64)(pattern) << (64 - 8 * (size)))
#define BEAM_SP_FROM_FP 0xec8948, 3	       // mov rsp, rbp
#define BEAM_SP_FROM_PROCESS 0x58658b49, 4     // mov rsp, [r13 + stop]
#define BEAM_NEXT_PROCESS 0xc58949, 3	       // mov r13, rax
#define BEAM_LOAD_RESUME 0xf8858b49, 7	       // mov rax, [r13 + i]
#define BEAM_STORE_RESUME 0xf8958949, 7	       // mov [r13 + i], rdx
#define BEAM_NATIVE_RETURNED 0xc085e7450f4c, 6 // cmovne r12, rdi; test eax, eax
#define BEAM_HEAP_TEST 0xe23948, 3	       // cmp rdx, rsp
#define BEAM_RESUME_ADDRESS 0x158d48, 3	       // lea rdx, [rip + ...]
#define BEAM_REDUCTION 0xceff41, 3	       // dec r14d
#define BEAM_SET_FAILURE 0x6845c749, 4	       // mov qword [r13 + freason], ...
#define BEAM_ALLOCATE 0xec8348, 3	       // sub rsp, ...
#define BEAM_ALLOCATE_MANY 0xec8148, 3
#define BEAM_DI_FROM_SP 0xe78948, 3 // mov rdi, rsp
#define BEAM_FILL_ONE 0xab48, 2	    // stosq
#define BEAM_FILL_MANY 0xab48f3, 3  // rep stosq
#define BEAM_NEAR_CALL 0xe840, 2    // to a fragment; a call to a function has no REX prefix
#define BEAM_FAR_CALL 0x15ff, 2
#define BEAM_NEAR_JUMP 0xe940, 2
#define BEAM_FAR_JUMP 0x25ff, 2

// The first instructions of the fragments that may not return.
#define BEAM_RAISE 0x5e, 1		   // pop rsi
#define BEAM_RAISE_WITHOUT_MFA 0xebc931, 3 // xor ecx, ecx; jmp
#define BEAM_CALL_BIF 0xbd8b49, 3	   // mov rdi, [r13 + ...]

#define BEAM_MATCHES(bytes, ...) BEAM_HAS_PREFIX(bytes, __VA_ARGS__)

// Decodes the instruction at the emulator's pc and advances the pc. Returns the first 8 bytes at
// the instruction, or 0 if they are unreadable.
static __always_inline __u64 beam_fetch_instruction(struct walk *w)
{
	struct beam_emulator *emulator = &w->beam.emulator;
	if (emulator->pc - emulator->code_start > BEAM_CODE_BYTES - DECODE_READ_BYTES) {
		if (user_read(w->beam.buffer, BEAM_CODE_BYTES, (void *)emulator->pc))
			return 0;
		emulator->code_start = emulator->pc;
	}
	__u64 offset = emulator->pc - emulator->code_start, bytes;
	barrier_var(offset);
	const __u8 *code = (const __u8 *)w->beam.buffer + offset % BEAM_CODE_BYTES;
	x86_decode((const void *)code, &emulator->instruction);
	emulator->pc += emulator->instruction.size;
	__builtin_memcpy(&bytes, code, sizeof(bytes));
	return bytes;
}

// A short forward branch skips a slow path or an error, so it is taken. A long conditional branch
// leaves the main path, so it is not.
static __always_inline bool beam_emulate_branch(struct beam_emulator *emulator)
{
	const struct decoded *in = &emulator->instruction;
	bool taken = in->opcode == 0xe9 || in->opcode == 0xeb ||
		     (in->opcode >> 4 == 7 && in->immediate > 0);
	emulator->pc += taken ? in->immediate : 0;
	return taken;
}

// ---- Emulation up to the switch back to the process's stack

static __always_inline __u64 beam_emulate_pop(struct beam_emulator *emulator)
{
	emulator->sp += 8;
	return user_read_word(emulator->sp - 8);
}

static long beam_activity_callback(__u32 index, struct walk **context)
{
	struct beam_emulator *emulator = &(*context)->beam.emulator;
	__u64 bytes = beam_fetch_instruction(*context), opcode = emulator->instruction.opcode;
	if (emulator->activity == BEAM_SAVED) {
		if (BEAM_MATCHES(bytes, BEAM_LOAD_RESUME))
			emulator->activity = BEAM_SCHEDULED;
		else if (BEAM_MATCHES(bytes, BEAM_NATIVE_RETURNED))
			emulator->activity = BEAM_NATIVE;
		// The VM's return sequence consists of moves and comparisons only.
		return opcode != 0x8b && opcode != 0x83 && opcode >> 3 != 0xb8 >> 3 &&
		       opcode != 0xc7;
	}

	if (BEAM_MATCHES(bytes, BEAM_SP_FROM_PROCESS)) {
		emulator->activity = BEAM_SAVED;
		return 0;
	}
	if (BEAM_MATCHES(bytes, BEAM_SP_FROM_FP)) {
		emulator->activity = BEAM_RUNNING;
	} else if (BEAM_MATCHES(bytes, BEAM_NEXT_PROCESS)) {
		emulator->activity = BEAM_SCHEDULED;
	} else if (BEAM_MATCHES(bytes, BEAM_STORE_RESUME)) {
		emulator->activity = BEAM_SCHEDULED;
		emulator->resume_in_register = true;
	} else if (opcode == 0xc9) { // leave
		emulator->sp = emulator->fp;
		emulator->fp = beam_emulate_pop(emulator);
	} else if (opcode == 0xc3) { // ret
		emulator->pc = beam_emulate_pop(emulator);
	} else {
		beam_emulate_branch(emulator);
	}
	return !bytes || emulator->activity != BEAM_UNKNOWN;
}

// Sets emulator.activity for a pc that runs on the thread's stack. For BEAM_RUNNING, emulator.fp is
// then the process's stack pointer.
static __always_inline void beam_detect_activity(struct walk *w)
{
	struct walk *context = w;
	w->beam.emulator.code_start = 0;
	w->beam.emulator.activity = BEAM_UNKNOWN;
	bpf_loop(BEAM_EMULATION_STEPS_MAX, beam_activity_callback, &context, 0);
}

// ---- Emulation up to the next safe point

static __always_inline bool beam_is_fragment_call(__u64 bytes)
{
	return BEAM_MATCHES(bytes, BEAM_NEAR_CALL) || BEAM_MATCHES(bytes, BEAM_FAR_CALL);
}

static __always_inline bool beam_is_fragment_jump(__u64 bytes)
{
	return BEAM_MATCHES(bytes, BEAM_NEAR_JUMP) || BEAM_MATCHES(bytes, BEAM_FAR_JUMP);
}

static __always_inline bool beam_fragment_returns(const struct beam_emulator *emulator)
{
	const struct decoded *in = &emulator->instruction;
	__u64 bytes = user_read_word(in->opcode == 0xe8
					     ? emulator->pc + in->immediate
					     : user_read_word(emulator->pc + in->displacement));
	return !BEAM_MATCHES(bytes, BEAM_RAISE) && !BEAM_MATCHES(bytes, BEAM_RAISE_WITHOUT_MFA) &&
	       !BEAM_MATCHES(bytes, BEAM_CALL_BIF);
}

static __always_inline bool beam_is_safe_point(const struct beam_emulator *emulator, __u64 bytes)
{
	const struct decoded *in = &emulator->instruction;
	if (beam_is_fragment_call(bytes))
		return !beam_fragment_returns(emulator);
	__u64 opcode_extension = in->modrm >> 3 & 7;
	return !bytes || in->opcode == 0xe8 || in->opcode == 0xc3 ||
	       in->opcode == OPCODE_0F + 0x0b ||
	       (in->opcode == 0xff && (opcode_extension == 2 || opcode_extension == 4)) ||
	       BEAM_MATCHES(bytes, BEAM_HEAP_TEST) || BEAM_MATCHES(bytes, BEAM_RESUME_ADDRESS) ||
	       BEAM_MATCHES(bytes, BEAM_REDUCTION) || BEAM_MATCHES(bytes, BEAM_SET_FAILURE) ||
	       BEAM_MATCHES(bytes, BEAM_ALLOCATE) || BEAM_MATCHES(bytes, BEAM_ALLOCATE_MANY);
}

// Emulates one instruction. Returns the end address of the stack slots that it writes or pops, or
// 0.
static __always_inline __u64 beam_emulate_instruction(struct beam_emulator *emulator, __u64 bytes)
{
	const struct decoded *in = &emulator->instruction;
	__u64 opcode = in->opcode, address = emulator->sp + in->displacement;
	if (in->at_stack_pointer) {
		if (opcode == 0x8d && (in->modrm >> 3 & 7) == 7) // lea rdi
			emulator->di = address;
		if (opcode == OPCODE_0F + 0x11)
			return address + in->vector_bytes;
		return opcode == 0x89 || opcode == 0xc7 ? address + 8 : 0;
	}
	if (BEAM_MATCHES(bytes, BEAM_FILL_ONE) || BEAM_MATCHES(bytes, BEAM_FILL_MANY))
		return emulator->di += (__u8)bytes == 0xf3 ? 8 * emulator->cx : 8;
	if ((opcode == 0x81 || opcode == 0x83) && (__u8)bytes == 0x48) { // add
		emulator->di += in->modrm == 0xc7 ? in->immediate : 0;
		return in->modrm == 0xc4 ? emulator->sp += in->immediate : 0;
	}
	if (opcode >> 4 == 5) // push and pop
		return emulator->sp += opcode & 8 ? 8 : -8;
	if (opcode == 0xc9) // leave, with +JPperf
		return emulator->sp = emulator->fp + 8;
	if ((__u8)bytes == 0xb9) // mov ecx
		emulator->cx = in->immediate;
	else if (BEAM_MATCHES(bytes, BEAM_DI_FROM_SP))
		emulator->di = emulator->sp;
	else
		beam_emulate_branch(emulator);
	return 0;
}

static long beam_safe_point_callback(__u32 index, struct walk **context)
{
	struct beam_emulator *emulator = &(*context)->beam.emulator;
	__u64 bytes = beam_fetch_instruction(*context);
	if (beam_is_safe_point(emulator, bytes))
		return 1;
	__u64 end = beam_emulate_instruction(emulator, bytes);
	if (end > emulator->scan_start)
		emulator->scan_start = end;
	return 0;
}

// Returns the stack address at which to start scanning for the return address of the function at
// `pc`.
static __always_inline __u64 beam_find_scan_start(struct walk *w, __u64 pc, __u64 sp)
{
	struct beam_emulator *emulator = &w->beam.emulator;
	emulator->pc = pc;
	emulator->sp = emulator->scan_start = sp;
	emulator->code_start = 0;
	struct walk *context = w;
	bpf_loop(BEAM_EMULATION_STEPS_MAX, beam_safe_point_callback, &context, 0);
	return emulator->scan_start;
}

// As beam_find_scan_start(), for the function that contains `return_address`. `sp` is the address
// after that return address's slot.
static __always_inline __u64 beam_find_caller_scan_start(struct walk *w, __u64 return_address,
							 __u64 sp)
{
	__u64 call = return_address - 6;
	return beam_is_fragment_call(user_read_word(call)) ? beam_find_scan_start(w, call, sp) : sp;
}

// Detects the activity and reads the process. Returns STEP_NATIVE if the code belongs to another
// JIT, and STEP_ROOT if the scheduler has no current process.
static __always_inline int beam_enter_from_code(struct walk *w)
{
	struct beam_emulator *emulator = &w->beam.emulator;
	const __u64 *values = w->regs.values;
	__u64 x_registers, sp = values[REG_SP],
			   process = w->regs.interrupted ? values[BEAM_REG_PROCESS] : 0;
	*emulator = (struct beam_emulator){
		w->regs.pc, sp, 0, values[REG_DI], values[REG_CX], .activity = BEAM_RUNNING
	};
	if (read_saved_register(&w->regs, &w->stack, SAVED_BASE_REGISTER, &x_registers))
		return STEP_NATIVE;
	read_saved_register(&w->regs, &w->stack, SAVED_FP, &emulator->fp);
	if (x_registers - sp > BEAM_THREAD_STACK_DISTANCE_MAX)
		return beam_process_read(w, process, sp) ? STEP_CALLER : STEP_NATIVE;

	beam_detect_activity(w);
	if (emulator->activity == BEAM_UNKNOWN ||
	    (emulator->resume_in_register && !w->regs.interrupted))
		return TRUNCATED_RUNTIME;
	if (!process || emulator->activity == BEAM_SCHEDULED)
		process = beam_process_find(w);
	if (!process)
		return STEP_ROOT;
	sp = emulator->activity == BEAM_RUNNING ? emulator->fp : 0;
	return beam_process_read(w, process, sp) ? STEP_CALLER : TRUNCATED_RUNTIME;
}

// For a pc in a fragment: pushes the function that called the fragment. That return address may be
// unaligned.
static __always_inline int beam_push_fragment_caller(struct walk *w)
{
	struct beam_walk *b = &w->beam;
	for (int i = 0; i < BEAM_FRAGMENT_STACK_WORDS && b->scan_address < b->stack_end; i++) {
		if (!stack_read(&w->stack, b->scan_address, &b->return_address))
			return TRUNCATED_STACK_READ;
		b->scan_address += 8;
		int r = beam_push_frame(w, b->return_address - 1);
		if (r == STEP_NATIVE && b->stack_moved && beam_is_normal_exit(w, b->return_address))
			return beam_push_scheduler(w);
		if (r == STEP_CALLER && b->emulator.activity == BEAM_RUNNING)
			b->scan_address =
				beam_find_caller_scan_start(w, b->return_address, b->scan_address);
		if (r != STEP_NATIVE)
			return r;
	}
	return STEP_CALLER;
}

static __always_inline bool beam_is_in_veneer(struct walk *w)
{
	return beam_is_fragment_jump(user_read_word(w->regs.pc));
}

// A normal scheduler's JIT code calls all C code with `x_registers` as its stack pointer.
static __always_inline __u64 beam_get_return_to_jit_code(__u64 x_registers)
{
	return user_read_word(x_registers - 8);
}
