// Derives the rule of an x86-64 frame by emulating its code from the pc to a return instruction.
//
// The stack depth at an instruction is the same on every path through it, so any path to a return
// yields the frame's size and saved registers, whatever the branch conditions are. The search is
// depth-first, and steps over calls. It models only the instructions that move stack addresses
// between registers and memory.
#pragma once

#include "bpf/unwind/decode_x86_64.h"
#include "bpf/unwind/mappings.h"
#include "bpf/unwind/return_address.h"

#define EMULATED_INSTRUCTIONS_MAX 2048		  // for one frame
#define EMULATED_INSTRUCTIONS_PER_SAMPLE_MAX 8192 // later frames are not emulated
#define EMULATOR_CODE_BYTES 256
#define EMULATOR_PENDING_PATHS 16 // the oldest is overwritten
#define EMULATOR_VISITED_BRANCHES 128
#define ENTRY_INSTRUCTIONS_MAX 3    // endbr64; push %rbp; mov %rsp, %rbp
#define CALLEE_INSTRUCTIONS_MAX 160 // that are scanned for a return instruction
#define FAR_JUMP_BYTES (1 << 20)
#define SHARED_FRAME_GROWTH_WORDS 32

#define GUESS_FRAMELESS                                                          \
	((union short_rule){ .kind = RULE_CFA,                                   \
			     .cfa_reg = REG_SP,                                  \
			     .cfa_off = 8,                                       \
			     .flags = SHORT_LOCATION(SAVED_RA, LOCATION_AT_CFA), \
			     .saved_words[SAVED_RA] = -1 })

// Register numbers as instructions encode them.
enum {
	GPR_AX,
	GPR_BX = 3,
	GPR_SP,
	GPR_BP,
	GPR_COUNT = 16,
};

// The register of the sampled frame from which a value differs by a constant.
enum value_origin {
	ORIGIN_OTHER,
	ORIGIN_SP,
	ORIGIN_FP,
};

enum emulator_action {
	EMULATOR_CONTINUE,
	EMULATOR_BACKTRACK,
	EMULATOR_RETURNED,
	// These continue in another function, which is not called directly to limit the call depth.
	EMULATOR_NEEDS_RETURN,
	EMULATOR_NEEDS_REGISTER_WRITE,
};

struct emulated_path {
	__u64 pc;
	__u64 values[GPR_COUNT];  // 0: unknown
	__u8 origins[GPR_COUNT];  // enum value_origin
	__u64 saved_at[SAVED_RA]; // the address from which the register was last restored, or 0
	__u64 highest_sp;	  // memory below it is written only after the sample
	__u64 highest_call_sp;	  // of the calls with the ABI's stack alignment
	__u64 pushed_value;
	__u64 moved_up_slot;	   // whose word `pop (%rsp)` has copied to the next slot, or 0
	__u64 stored_at[SAVED_RA]; // the address to which the path has stored the register, or 0
	__u64 written_slots;	   // a bit for each stack word that it has written, modulo 64
};

struct emulator {
	struct emulated_path path;
	struct decoded instruction;
	__u64 initial_sp, initial_fp;
	__u64 return_slot, cfa; // of a path that has returned
	__u64 code_start;
	__u64 far_target;	     // of the last direct jump that probably left the mapping, or 0
	__u64 callee_return_address; // while a callee is scanned, or 0
	__u32 callee_instruction_count;
	bool may_follow_push; // the previous instruction is a push, or is unknown
	__u32 pending_end, pending_count;
	__u32 action;		// enum emulator_action, of the last instruction
	__u32 entry_cfa_offset; // if the frame is at the entry of a function, or 0
	bool dereferences_fp;
	bool has_unreadable_code;
	__u16 visited[EMULATOR_VISITED_BRANCHES]; // direct-mapped; the low bits of an address
	__u8 code[EMULATOR_CODE_BYTES + DECODE_READ_BYTES];
	struct emulated_path pending[EMULATOR_PENDING_PATHS];
};

DEFINE_SCRATCH(emulators, struct emulator)

// Copies the code at the pc into e->code. A read that extends into an unreadable page fails
// entirely, so it is repeated up to the end of the page. Zeros end a path.
BPF_GLOBAL_FUNC int emulator_read_code(struct emulator *e)
{
	if (!e)
		return 0;
	e->code_start = e->path.pc;
	if (!user_read(e->code, sizeof(e->code), (void *)e->code_start))
		return 0;
	__u64 size = PAGE_BYTES_MIN - e->code_start % PAGE_BYTES_MIN;
	barrier_var(size);
	if (size > sizeof(e->code) || user_read(e->code, size, (void *)e->code_start))
		e->has_unreadable_code = true;
	return 0;
}

// Decodes the instruction at the pc, and advances the pc.
static __always_inline void emulator_fetch(struct emulator *e)
{
	if (e->path.pc - e->code_start >= EMULATOR_CODE_BYTES)
		emulator_read_code(e);
	__u64 offset = e->path.pc - e->code_start;
	barrier_var(offset);
	x86_decode((const void *)e->code + offset % EMULATOR_CODE_BYTES, &e->instruction);
	e->path.pc += e->instruction.size;
}

// ---- Data movement

// The barrier retains the mask. Linux 6.1 does not derive the bounds of a decoded register number.
static __always_inline __u64 emulator_get_register(const struct emulator *e, __u64 reg)
{
	barrier_var(reg);
	return e->path.values[reg % GPR_COUNT];
}

BPF_GLOBAL_FUNC int emulator_set_register(struct emulator *e, __u64 reg, __u64 value, __u32 origin)
{
	if (!e)
		return 0;
	e->path.values[reg % GPR_COUNT] = value;
	e->path.origins[reg % GPR_COUNT] = origin;
	if (e->path.highest_sp < e->path.values[GPR_SP])
		e->path.highest_sp = e->path.values[GPR_SP];
	return EMULATOR_CONTINUE;
}

// Sets register `reg` to register `source` plus `offset`. A `source` that is not a register is
// unknown.
BPF_GLOBAL_FUNC int emulator_copy_register(struct emulator *e, __u64 reg, __u64 source,
					   __s64 offset)
{
	if (!e)
		return 0;
	__u64 value = source < GPR_COUNT ? emulator_get_register(e, source) : 0;
	return emulator_set_register(e, reg, value ? value + offset : 0,
				     e->path.origins[source % GPR_COUNT]);
}

// Returns the stack word at register `base` plus `offset`, or 0 if it is unknown. If `reg` is a
// tracked register, records that it is restored from there.
BPF_GLOBAL_FUNC __u64 emulator_load(struct emulator *e, __u64 reg, __u64 base, __s64 offset)
{
	if (!e || base >= GPR_COUNT)
		return 0;
	__u64 address = emulator_get_register(e, base) + offset;
	if (address - e->path.highest_sp > FRAME_POINTER_REACH)
		return 0;
	if (reg == GPR_BP && address != e->path.stored_at[SAVED_FP])
		e->path.saved_at[SAVED_FP] = address;
	if (reg == GPR_BX && address != e->path.stored_at[SAVED_BASE_REGISTER])
		e->path.saved_at[SAVED_BASE_REGISTER] = address;
	return e->path.written_slots >> address / 8 % 64 & 1 ? 0 : user_read_word(address);
}

// Records that the instruction stores register `reg` to its memory operand, which the process has
// yet to do.
static __always_inline int emulator_store(struct emulator *e, __u64 reg)
{
	if (e->instruction.base >= GPR_COUNT)
		return EMULATOR_CONTINUE;
	__u64 address = emulator_get_register(e, e->instruction.base) + e->instruction.displacement;
	if (address - e->path.highest_sp > FRAME_POINTER_REACH)
		return EMULATOR_CONTINUE;
	if (reg == GPR_BP)
		e->path.stored_at[SAVED_FP] = address;
	if (reg == GPR_BX)
		e->path.stored_at[SAVED_BASE_REGISTER] = address;
	e->path.written_slots |= 1ULL << address / 8 % 64;
	return EMULATOR_CONTINUE;
}

static __always_inline int emulate_push(struct emulator *e, __u64 value)
{
	e->path.pushed_value = value;
	return emulator_copy_register(e, GPR_SP, GPR_SP, -8);
}

static __always_inline int emulate_pop(struct emulator *e, __u64 reg)
{
	__u64 value = emulator_load(e, reg, GPR_SP, 0);
	emulator_copy_register(e, GPR_SP, GPR_SP, 8);
	return emulator_set_register(e, reg, value, ORIGIN_OTHER);
}

// Emulates opcodes 0x81 and 0x83, whose `operation` combines register `reg` with an immediate.
static __always_inline int emulate_immediate(struct emulator *e, __u64 reg, __u64 operation)
{
	const __u64 add = 0, and = 4, subtract = 5, compare = 7;
	__s64 immediate = e->instruction.immediate;
	if (operation == compare)
		return EMULATOR_CONTINUE;
	if (operation == add || operation == subtract)
		return emulator_copy_register(e, reg, reg, operation ? -immediate : immediate);
	__u64 value = operation == and ? emulator_get_register(e, reg) & immediate : 0;
	return emulator_set_register(e, reg, value, ORIGIN_OTHER);
}

// Emulates a two-operand arithmetic instruction that writes register `reg`. SpiderMonkey adds a
// frame size to the stack pointer, after loading it from the stack and shifting it.
static __always_inline int emulate_arithmetic(struct emulator *e, __u64 reg, __u64 source)
{
	const struct decoded *in = &e->instruction;
	__u64 value = emulator_get_register(e, reg), addend = emulator_get_register(e, source);
	bool is_known_sum = in->opcode < 4 && in->modrm >= 0xc0 && value && addend;
	return emulator_set_register(e, reg, is_known_sum ? value + addend : 0, ORIGIN_OTHER);
}

// Emulates an instruction with a ModRM byte that may write a 64-bit general register.
static __always_inline int emulate_register_write(struct emulator *e)
{
	const struct decoded *in = &e->instruction;
	__u64 opcode = in->opcode, reg = (in->modrm >> 3 & 7) | (in->rex & 4) << 1,
	      rm = (in->modrm & 7) | (in->rex & 1) << 3;
	bool rm_is_register = in->modrm >= 0xc0;
	bool is_arithmetic = opcode < 0x38 && (opcode & 5) == 1; // two operands, except CMP
	if (opcode == 0x8d)					 // lea
		return emulator_copy_register(e, reg, in->base, in->displacement);
	if (opcode == 0x8b && !rm_is_register)
		return emulator_set_register(
			e, reg, emulator_load(e, reg, in->base, in->displacement), ORIGIN_OTHER);
	if (opcode == 0x8b)
		return emulator_copy_register(e, reg, rm, 0);
	if (is_arithmetic && opcode & 2)
		return emulate_arithmetic(e, reg, rm);
	if (opcode == 0x87) // xchg
		emulator_set_register(e, reg, 0, ORIGIN_OTHER);
	if (!rm_is_register)
		return opcode == 0x89 ? emulator_store(e, reg) : EMULATOR_CONTINUE;
	if (opcode == 0x89)
		return emulator_copy_register(e, rm, reg, 0);
	if ((opcode | 2) == 0x83)
		return emulate_immediate(e, rm, reg % 8);
	if (is_arithmetic)
		return emulate_arithmetic(e, rm, reg);
	if (opcode != 0x87 && opcode != 0xc1)
		return EMULATOR_CONTINUE;
	bool is_shr = opcode == 0xc1 && reg % 8 == 5;
	__u64 shifted = emulator_get_register(e, rm) >> (in->immediate & 63);
	return emulator_set_register(e, rm, is_shr ? shifted : 0, ORIGIN_OTHER);
}

// ---- Control flow

// Continues at `target`. A conditional branch also queues its other successor. The search takes the
// higher address first, since that leaves a loop or skips code.
BPF_GLOBAL_FUNC int emulate_branch(struct emulator *e, __u64 target, int is_conditional)
{
	if (!e)
		return EMULATOR_BACKTRACK;
	__u64 next = e->path.pc;
	__u16 *visited = &e->visited[(next ^ next >> 7) % EMULATOR_VISITED_BRANCHES];
	if (*visited == (__u16)next)
		return EMULATOR_BACKTRACK;
	*visited = next;
	e->path.pc = target;
	if (!is_conditional) {
		if (target - next + FAR_JUMP_BYTES > 2 * FAR_JUMP_BYTES)
			e->far_target = target;
		return EMULATOR_CONTINUE;
	}

	struct emulated_path *other = &e->pending[e->pending_end++ % EMULATOR_PENDING_PATHS];
	e->pending_count += e->pending_count < EMULATOR_PENDING_PATHS;
	*other = e->path;
	*(target < next ? &e->path.pc : &other->pc) = next;
	return EMULATOR_CONTINUE;
}

static __always_inline int emulate_call(struct emulator *e)
{
	__u64 sp = e->path.values[GPR_SP];
	if (sp % 16 == 0 && sp > e->path.highest_call_sp)
		e->path.highest_call_sp = sp;
	e->path.values[GPR_AX] = 0;
	return EMULATOR_CONTINUE;
}

// A JIT can pass arguments on the stack to a callee that pops them. After a push, the
// callee is therefore scanned for its return instruction.
static __always_inline int emulate_direct_call(struct emulator *e, __u64 target)
{
	if (e->may_follow_push) {
		e->callee_return_address = e->path.pc;
		e->callee_instruction_count = 0;
		e->path.pc = target;
	}
	return emulate_call(e);
}

// Continues in the caller if e->instruction is the callee's first return, or the last one to scan.
static __always_inline void emulator_scan_callee(struct emulator *e)
{
	const struct decoded *in = &e->instruction;
	if ((in->opcode | 1) != 0xc3 && ++e->callee_instruction_count < CALLEE_INSTRUCTIONS_MAX)
		return;
	e->path.pc = e->callee_return_address;
	e->callee_return_address = 0;
	if (in->opcode == 0xc2)
		emulator_copy_register(e, GPR_SP, GPR_SP, (__u16)in->immediate);
}

// Emulates a return or a tail call.
static __always_inline int emulate_return(struct emulator *e)
{
	const struct emulated_path *path = &e->path;
	__u64 sp = path->values[GPR_SP];
	// A subroutine that shares its caller's frame pops its return address, and pushes it again
	// to return.
	if (sp + 8 == path->highest_sp && is_return_address(path->pushed_value)) {
		emulator_copy_register(e, GPR_SP, GPR_SP, 8);
		return emulate_branch(e, path->pushed_value, false);
	}
	// A return at the depth of a call belongs to the next function: that call does not return.
	__u64 slot = sp == path->moved_up_slot + 8 ? sp - 8 : sp;
	if (sp <= path->highest_call_sp || sp < path->highest_sp ||
	    !is_return_address(user_read_word(slot)))
		return EMULATOR_BACKTRACK;
	e->return_slot = slot;
	e->cfa = sp + 8 + (e->instruction.opcode == 0xc2 ? (__u16)e->instruction.immediate : 0);
	return EMULATOR_RETURNED;
}

// Returns the target of the current indirect jump if the previous instruction loads its register
// with a constant, as at the entry of an inline cache. Otherwise returns 0.
BPF_GLOBAL_FUNC __u64 emulator_read_jump_target(struct emulator *e)
{
	if (!e)
		return 0;
	const struct decoded *in = &e->instruction;
	bool is_register = in->modrm >= 0xc0;
	__u64 reg = is_register ? (in->modrm & 7) | (in->rex & 1) << 3 : in->base;
	__u64 immediate_address = e->path.pc - in->size - 8;
	__u16 movabs = (0x48 | reg >> 3) | (0xb8 | (reg & 7)) << 8;
	if (reg >= GPR_COUNT || (__u16)user_read_word(immediate_address - 2) != movabs)
		return 0;
	__u64 value = user_read_word(immediate_address);
	return is_register ? value : user_read_word(value + in->displacement);
}

// A tail call has the stack alignment of a function's entry.
static __always_inline int emulate_indirect_branch(struct emulator *e)
{
	__u64 target = emulator_read_jump_target(e);
	if (target)
		return emulate_branch(e, target, false);
	return e->path.values[GPR_SP] % 16 == 8 ? EMULATOR_NEEDS_RETURN : EMULATOR_BACKTRACK;
}

// Emulates opcode 0xff, whose ModRM byte selects the operation.
static __always_inline int emulate_indirect(struct emulator *e)
{
	const struct decoded *in = &e->instruction;
	switch (in->modrm >> 3 & 7) {
	case 2:
		return emulate_call(e);
	case 4:
		return emulate_indirect_branch(e);
	case 6:
		return emulate_push(e, emulator_load(e, GPR_SP, in->base, in->displacement));
	default:
		return EMULATOR_CONTINUE;
	}
}

// Emulates e->instruction, and returns an enum emulator_action.
static __always_inline int emulate_instruction(struct emulator *e)
{
	const struct decoded *in = &e->instruction;
	__u64 opcode = in->opcode, reg = (opcode & 7) | (in->rex & 1) << 3;
	__u64 target = e->path.pc + in->immediate;
	switch (opcode) {
	case 0x50 ... 0x57:
		return emulate_push(e, emulator_get_register(e, reg));
	case 0x68:
	case 0x6a:
	case 0x9c: // pushf
		return emulate_push(e, 0);
	case 0xc9: // leave
		emulator_copy_register(e, GPR_SP, GPR_BP, 0);
		return emulate_pop(e, GPR_BP);
	case 0x58 ... 0x5f:
		return emulate_pop(e, reg);
	case 0x8f: // pop to memory
		if (in->at_stack_pointer && !in->displacement)
			e->path.moved_up_slot = e->path.values[GPR_SP];
		emulator_copy_register(e, GPR_SP, GPR_SP, 8);
		return emulator_store(e, GPR_SP);
	case 0x9d: // popf
		return emulator_copy_register(e, GPR_SP, GPR_SP, 8);
	case 0x70 ... 0x7f:
	case 0xe0 ... 0xe3:
	case OPCODE_0F + 0x80 ... OPCODE_0F + 0x8f:
		return emulate_branch(e, target, true);
	case 0xe9:
	case 0xeb:
		return emulate_branch(e, target, false);
	case 0xe8:
		return emulate_direct_call(e, target);
	case 0xc2:
	case 0xc3:
		return EMULATOR_NEEDS_RETURN;
	case 0xff:
		return emulate_indirect(e);
	case 0x00: // with a zero ModRM byte, unused or unreadable memory
		return in->modrm ? EMULATOR_CONTINUE : EMULATOR_BACKTRACK;
	case 0xc8:	       // enter
	case 0xcc:	       // int3
	case 0xf4:	       // hlt
	case OPCODE_0F + 0x0b: // ud2
		return EMULATOR_BACKTRACK;
	default:
		return in->rex & 8 ? EMULATOR_NEEDS_REGISTER_WRITE : EMULATOR_CONTINUE;
	}
}

// Detects the first instructions of a function, at which the position of the return address is
// known even if no path returns. `index` counts the emulated instructions.
static __always_inline void emulator_match_entry(struct emulator *e, __u32 index)
{
	const struct decoded *in = &e->instruction;
	// A subroutine that shares its caller's frame starts by popping the return address.
	if (!index && (in->opcode >> 3 == 0x58 >> 3 || in->opcode == 0x8f))
		e->entry_cfa_offset = 8;
	__u32 code = in->rex << 16 | in->opcode << 8 | in->modrm;
	__u64 pushed_bytes = e->initial_sp - e->path.values[GPR_SP];
	if ((code == 0x4889e5 || code == 0x488bec) && pushed_bytes <= 8) // mov %rsp, %rbp
		e->entry_cfa_offset = 16 - pushed_bytes;
}

// Continues with the last pending path. Returns false if there is none.
static __always_inline bool emulator_backtrack(struct emulator *e)
{
	if (!e->pending_count)
		return false;
	e->pending_count--;
	e->path = e->pending[--e->pending_end % EMULATOR_PENDING_PATHS];
	return true;
}

static long emulator_callback(__u32 index, struct emulator **context)
{
	struct emulator *e = *context;
	__u16 previous = e->instruction.opcode;
	e->may_follow_push = !index || previous >> 3 == 0x50 >> 3 || (previous | 2) == 0x6a;
	emulator_fetch(e);
	if (e->callee_return_address) {
		emulator_scan_callee(e);
		return 0;
	}
	if (e->instruction.base == GPR_BP && e->path.values[GPR_BP] == e->initial_fp)
		e->dereferences_fp = true;
	if (index < ENTRY_INSTRUCTIONS_MAX)
		emulator_match_entry(e, index);
	e->action = emulate_instruction(e);
	if (e->action == EMULATOR_NEEDS_RETURN)
		e->action = emulate_return(e);
	else if (e->action == EMULATOR_NEEDS_REGISTER_WRITE)
		e->action = emulate_register_write(e);
	return e->action == EMULATOR_BACKTRACK ? !emulator_backtrack(e)
					       : e->action != EMULATOR_CONTINUE;
}

// ---- Interface

// Starts a path with the current frame's registers. The frame pointer must have been read.
static __always_inline void emulator_begin(struct emulator *e, struct walk *w)
{
	const __u8 dwarf_numbers[8] = { REG_AX, REG_CX, REG_DX, REG_BX,
					REG_SP, REG_FP, REG_SI, REG_DI };
	struct frame_registers *regs = &w->regs;
	struct emulated_path *path = &e->path;
	*path = (struct emulated_path){ regs->pc, .origins[GPR_SP] = ORIGIN_SP,
					.origins[GPR_BP] = ORIGIN_FP };
	if (regs->interrupted) {
#pragma unroll
		for (int i = 0; i < GPR_COUNT; i++)
			path->values[i] = regs->values[i < 8 ? dwarf_numbers[i] : i];
	}
	read_saved_register(regs, &w->stack, SAVED_BASE_REGISTER, &path->values[GPR_BX]);
	path->values[GPR_BP] = e->initial_fp = regs->saved_at[SAVED_FP] ? 0 : regs->values[REG_FP];
	path->values[GPR_SP] = path->highest_sp = e->initial_sp = regs->values[REG_SP];
	if (!regs->interrupted)
		emulate_call(e);
	e->callee_return_address = 0;
	e->far_target = e->entry_cfa_offset = e->pending_count = 0;
	e->dereferences_fp = e->has_unreadable_code = false;
	__builtin_memset(e->visited, 0, sizeof(e->visited));
	emulator_read_code(e);
}

static __always_inline void emulator_set_location(const struct emulator *e, union short_rule *rule,
						  enum saved which, __u64 cfa)
{
	__u64 distance = cfa - e->path.saved_at[which];
	// An address at or above the CFA is that of an argument.
	if (!e->path.saved_at[which] || (__s64)distance <= 0)
		return;
	bool fits = distance % 8 == 0 && distance <= 8 * 128;
	rule->flags |= SHORT_LOCATION(which, fits ? LOCATION_AT_CFA : LOCATION_UNDEFINED);
	rule->saved_words[which] = -(distance / 8);
}

// Returns the union short_rule that the path has yielded.
static __always_inline __u64 emulator_make_rule(const struct emulator *e)
{
	bool uses_fp = e->path.origins[GPR_SP] == ORIGIN_FP;
	__u64 cfa = e->cfa, return_words = (cfa - e->return_slot) / 8;
	__u64 offset = cfa - (uses_fp ? e->initial_fp : e->initial_sp);
	if (e->action != EMULATOR_RETURNED || offset > 0xffff || return_words > 128)
		return (e->dereferences_fp ? GUESS_OWNS_FRAME_POINTER : GUESS_NONE).bits;

	union short_rule rule = GUESS_FRAMELESS;
	rule.cfa_reg = uses_fp ? REG_FP : REG_SP;
	rule.cfa_off = offset;
	rule.saved_words[SAVED_RA] = -return_words;
	emulator_set_location(e, &rule, SAVED_FP, cfa);
	emulator_set_location(e, &rule, SAVED_BASE_REGISTER, cfa);
	return rule.bits;
}

// Returns the union short_rule at `address` in the current mapping, or 0.
BPF_GLOBAL_FUNC __u64 get_short_rule_at(struct walk *w, __u64 address)
{
	struct rule_cache_sets *cache = w ? rule_cache_get(w->context) : NULL;
	if (!cache || address - w->mapping.start >= w->mapping.size ||
	    w->mapping.state != TABLE_READY)
		return 0;
	return short_rule_find(w, cache, make_rule_key(w, address - mapping_get_base(&w->mapping)))
		.bits;
}

// Returns the target of the direct call before the address that is stored at `slot`, or 0.
BPF_GLOBAL_FUNC __u64 read_call_target(__u64 slot)
{
	__u64 return_address = user_read_word(slot), code = user_read_word(return_address - 8);
	return (__u8)(code >> 24) == 0xe8 ? return_address + ((__s64)code >> 32) : 0;
}

// A tracing JIT such as LuaJIT runs its code in the interpreter's frame, which it may enlarge, and
// leaves it by a jump into the interpreter. Returns the interpreter's union short_rule at `target`,
// adjusted for the current frame, or 0. The return address must follow a call of code that has the
// same rule.
static __always_inline __u64 find_shared_frame_rule(struct walk *w, __u64 target)
{
	if (!mapping_find(w, target))
		return 0;
	const union short_rule interpreter_rule = { get_short_rule_at(w, target) };
	union short_rule rule = interpreter_rule;
	if (rule.kind != RULE_CFA || rule.cfa_reg != REG_SP || rule.cfa_off <= 16)
		return 0;
	for (int i = 0; i < SHARED_FRAME_GROWTH_WORDS; i++, rule.cfa_off += 8) {
		__u64 callee = read_call_target(w->regs.values[REG_SP] + rule.cfa_off - 8);
		if (get_short_rule_at(w, callee) == interpreter_rule.bits)
			return rule.bits;
	}
	return 0;
}

// Returns a union short_rule for the current frame, and caches it in `set` under `key` if it
// depends only on the code. May change w->mapping.
static __always_inline __u64 cpu_derive_rule(struct walk *w, struct rule_cache_set *set, __u64 key)
{
	struct emulator *e = emulators_get(w->context), *context = e;
	if (!e || w->emulated_count >= EMULATED_INSTRUCTIONS_PER_SAMPLE_MAX)
		return GUESS_NONE.bits;
	emulator_begin(e, w);
	w->emulated_count += bpf_loop(EMULATED_INSTRUCTIONS_MAX, emulator_callback, &context, 0);

	__u64 bits = 0;
	if (e->action != EMULATOR_RETURNED && e->far_target)
		bits = find_shared_frame_rule(w, e->far_target);
	if (e->action != EMULATOR_RETURNED && !bits && w->regs.interrupted && e->entry_cfa_offset) {
		union short_rule rule = GUESS_FRAMELESS;
		rule.cfa_off = e->entry_cfa_offset;
		bits = rule.bits;
	}

	// The table at a far target may be pending.
	bool is_final = e->action == EMULATOR_RETURNED
				? e->path.origins[GPR_SP] != ORIGIN_OTHER
				: bits || !(e->has_unreadable_code || has_pending_page_copies() ||
					    w->mapping.state == TABLE_UNKNOWN ||
					    w->mapping.state == TABLE_LOADING);
	bits = bits ?: emulator_make_rule(e);
	if (is_final)
		cache_insert(set->ways, RULE_CACHE_WAYS, CACHE_PER_CPU, key, bits);
	return bits;
}
