// Analyzes the Erlang JIT's arm64 code to recover state for which the VM has no tables
// (erts/emulator/beam/jit/arm/).
//
// Erlang code keeps its process's stack pointer in x20. It stores that in the Process only around
// some calls, and the instructions after the call show whether it has. Otherwise the native
// unwinder has tracked x20, as the VM's base register.
//
// A function pushes the link register on entry, and pops it before a return or a tail call. The
// slots of a new frame contain stale return addresses until they are first written, so the scan
// starts above the slots that the preceding instructions have allocated.
#pragma once

#include "bpf/runtimes/beam/process.h"
#include "bpf/unwind/aarch64.h"
#include "bpf/unwind/emulator_aarch64.h"

#define BEAM_ACTIVITY_STEPS_MAX 96
#define BEAM_BACKWARD_STEPS_MAX 128
#define BEAM_VENEER_INSTRUCTIONS 4

#define BEAM_REG_RESUME 2
#define BEAM_REG_X_REGISTERS 19
#define BEAM_REG_PROCESS 21

#define BEAM_PUSH_LINK 0xf81f8e9e	    // str x30, [x20, #-8]!
#define BEAM_ALLOCATE 0xd1000294	    // sub x20, x20, #N, without N
#define BEAM_LOAD_HEAP_AND_STACK 0xa94552b7 // ldp x23, x20, [x21, #htop]
#define BEAM_LOAD_STACK 0xf9402eb4	    // ldr x20, [x21, #stop]
#define BEAM_LOAD_RESUME 0xf9407aa0	    // ldr x0, [x21, #i]
#define BEAM_STORE_RESUME 0xf9007aa2	    // str x2, [x21, #i]
#define BEAM_NEXT_PROCESS 0xaa0003f5	    // mov x21, x0
#define BEAM_UPDATE_CODE_INDEX 0x9a8e0318   // csel x24, x24, x14, eq
#define BEAM_LEAVE_RUNTIME_FRAME 0x910003bf // mov sp, x29
#define BEAM_VENEER_MOVE 0xd280000e	    // movz or movk x14
#define BEAM_VENEER_JUMP 0xd61f01c0	    // br x14

#define A64_LOAD_FLAG (1u << 22)

static __always_inline __u32 beam_fetch_instruction(struct walk *w, __u64 address)
{
	w->emulator.pc = address;
	return emulator_fetch(&w->emulator);
}

// Returns whether `code` pushes to or pops from the process's stack.
static __always_inline bool beam_is_push_or_pop(__u32 code)
{
	return A64_RN(code) == BEAM_REG_STACK &&
	       (A64_MATCHES(code, 0x3a800000, 0x28800000) || // a pair
		A64_MATCHES(code, 0x3b200400, 0x38000400));
}

static __always_inline bool beam_pops_link(__u32 code)
{
	return beam_is_push_or_pop(code) && code & A64_LOAD_FLAG &&
	       (A64_RD(code) == REG_LINK ||
		(!A64_FIELD(code, 28, 1) && A64_FIELD(code, 10, 5) == REG_LINK));
}

// ---- Activity

// After the stack pointer's reload: the way in which the code continues identifies its callee.
static __always_inline bool beam_classify_callee(struct beam_emulator *emulator, __u32 code)
{
	emulator->updates_code_index |= code == BEAM_UPDATE_CODE_INDEX;
	if (beam_pops_link(code) && emulator->updates_code_index)
		emulator->activity = BEAM_NATIVE;
	return beam_is_push_or_pop(code) || code == BEAM_LEAVE_RUNTIME_FRAME || a64_is_call(code);
}

static long beam_activity_callback(__u32 index, struct walk **context)
{
	struct beam_emulator *emulator = &(*context)->beam.emulator;
	__u32 code = beam_fetch_instruction(*context, emulator->pc);
	emulator->pc += a64_is_jump(code) ? a64_get_branch_offset(code) : 4;
	emulator->resume_in_register |= code == BEAM_STORE_RESUME;
	if (code == BEAM_NEXT_PROCESS || code == BEAM_LOAD_RESUME) {
		emulator->activity = BEAM_SCHEDULED;
		return 1;
	}
	if (!code || a64_is_indirect_jump(code))
		return 1;
	if (emulator->activity == BEAM_SAVED)
		return beam_classify_callee(emulator, code);
	if (code == BEAM_LOAD_HEAP_AND_STACK || code == BEAM_LOAD_STACK)
		emulator->activity = BEAM_SAVED;
	code ^= A64_LOAD_FLAG; // a store of x20 shows that Process.stop is stale
	return code == BEAM_LOAD_HEAP_AND_STACK || code == BEAM_LOAD_STACK ||
	       beam_is_push_or_pop(code);
}

static __always_inline void beam_detect_activity(struct walk *w)
{
	struct beam_emulator *emulator = &w->beam.emulator;
	*emulator = (struct beam_emulator){ w->regs.pc, .activity = BEAM_RUNNING };
	w->emulator.code_start = 0;
	struct walk *context = w;
	bpf_loop(BEAM_ACTIVITY_STEPS_MAX, beam_activity_callback, &context, 0);
	emulator->resume_in_register &= emulator->activity == BEAM_SCHEDULED;
}

// Returns x20 of the current frame, or BEAM_UNKNOWN_STACK_POINTER. If the last callee to save the
// base register was in another file than the VM, the result is its x19, which is in no stack.
static __always_inline __u64 beam_get_stack_register(struct walk *w)
{
	__u64 slot = w->regs.saved_at[SAVED_BASE_REGISTER];
	return (slot ? user_read_word(slot) : w->regs.values[BEAM_REG_STACK])
		       ?: BEAM_UNKNOWN_STACK_POINTER;
}

// Detects the activity and reads the process. Returns STEP_NATIVE if the code belongs to another
// JIT, and STEP_ROOT if the scheduler has no current process.
static __always_inline int beam_enter_from_code(struct walk *w)
{
	struct beam_emulator *emulator = &w->beam.emulator;
	const __u64 *values = w->regs.values;
	__u64 process = values[BEAM_REG_PROCESS], x_registers = values[BEAM_REG_X_REGISTERS];
	beam_detect_activity(w);
	if (!w->regs.interrupted || emulator->activity == BEAM_SCHEDULED) {
		w->beam.search_result[0] = 0;
		process = beam_process_find(w);
		x_registers = user_read_word(w->beam.search_result[0]);
	}
	if (x_registers - values[REG_SP] > BEAM_THREAD_STACK_DISTANCE_MAX)
		return STEP_NATIVE;
	if (!process)
		return STEP_ROOT;

	// A fragment that makes calls has the outermost frame record on the thread's stack.
	if (x_registers != values[REG_SP])
		emulator->fragment_return = user_read_word(x_registers - 8);
	else if (w->regs.interrupted)
		emulator->fragment_return = values[REG_LINK];
	__u64 sp = emulator->activity == BEAM_RUNNING ? beam_get_stack_register(w) : 0;
	return beam_process_read(w, process, sp) ? STEP_CALLER : TRUNCATED_RUNTIME;
}

// ---- The leaf frame

// Steps back by one instruction. The code from `run_start` to `run_end` has the leaf's frame. After
// an unconditional jump, so does the code before a branch into that range.
static long beam_allocation_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	struct beam_emulator *emulator = &w->beam.emulator;
	__u64 address = emulator->pc -= 4;
	__u32 code = beam_fetch_instruction(w, address);
	__u64 target = address + a64_get_branch_offset(code);
	if (code == BEAM_PUSH_LINK)
		return 1;
	if (target >= emulator->run_start && target <= emulator->run_end) {
		if (address + 4 != emulator->run_start)
			emulator->run_end = address;
		emulator->run_start = address;
		return 0;
	}
	if (address + 4 != emulator->run_start || a64_is_jump(code) || a64_is_indirect_jump(code))
		return 0;
	emulator->run_start = address;
	if (A64_MATCHES(code, 0xffc003ff, BEAM_ALLOCATE))
		emulator->scan_start += A64_FIELD(code, 10, 12);
	if (beam_pops_link(code))
		w->beam.link = w->regs.values[REG_LINK];
	return beam_is_push_or_pop(code) ||
	       A64_MATCHES(code, 0xbf8003ff, BEAM_ALLOCATE & ~(1u << 30)); // add or sub
}

// Returns the stack address at which to start scanning for the return address of the function at
// `pc`. Sets w->beam.link if that return address is in the link register.
BPF_GLOBAL_FUNC __u64 beam_find_scan_start(struct walk *w, __u64 pc, __u64 sp)
{
	if (!w)
		return sp;
	if (beam_fetch_instruction(w, pc) == BEAM_PUSH_LINK) {
		w->beam.link = w->regs.values[REG_LINK];
		return sp;
	}
	struct beam_emulator *emulator = &w->beam.emulator;
	emulator->pc = emulator->run_start = emulator->run_end = pc;
	emulator->scan_start = sp;
	struct walk *context = w;
	bpf_loop(BEAM_BACKWARD_STEPS_MAX, beam_allocation_callback, &context, 0);
	// The allocation is another path's if a call that raises an exception follows it.
	return user_read_word(emulator->scan_start) % 4 == 0 ? emulator->scan_start : sp;
}

// A veneer is `movz x14; movk x14; ...; br x14`.
static __always_inline bool beam_is_in_veneer(struct walk *w)
{
	__u64 pc = w->regs.pc;
	if (!w->regs.interrupted)
		return false;
	if (beam_fetch_instruction(w, pc) == BEAM_VENEER_JUMP)
		pc -= 4;
	for (int i = 0; i <= BEAM_VENEER_INSTRUCTIONS; i++, pc += 4) {
		__u32 code = beam_fetch_instruction(w, pc);
		if (!A64_MATCHES(code, 0xdf80001f, BEAM_VENEER_MOVE))
			return code == BEAM_VENEER_JUMP;
	}
	return false;
}

// For a pc in a fragment: makes the scan start with the function that called the fragment.
static __always_inline int beam_push_fragment_caller(struct walk *w)
{
	struct beam_walk *b = &w->beam;
	__u64 link = b->emulator.fragment_return;
	if (link && b->emulator.activity == BEAM_RUNNING)
		b->scan_address = beam_find_scan_start(w, link, b->scan_address);
	b->link = link;
	return STEP_CALLER;
}

// The address to which a normal scheduler's C code returns is in that code's frame.
static __always_inline __u64 beam_get_return_to_jit_code(__u64 x_registers)
{
	return 0;
}
