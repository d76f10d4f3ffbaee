// Emulates generated arm64 code along one path, to find where its return address is and how large
// its frame is. Both are the same on every path, so the flags are ignored.
//
// Only the instructions that build and remove frames are computed. Any other result is unknown, as
// is every register but the stack and frame pointers after a call.
#pragma once

#include "bpf/abi/aarch64/decode.h"
#include "bpf/unwind/context.h"

#define EMULATOR_STEPS_MAX 384
#define EMULATOR_STEPS_AFTER_SP_CHANGE 32 // so that pushes are followed to their pops
#define EMULATOR_STEPS_TO_CONTINUATION 3

// ---- Registers

// Register 31 is the stack pointer.
static __always_inline __u64 emulator_get(const struct aarch64_emulator *e, __u64 reg)
{
	barrier_var(reg);
	return e->values[reg % 32];
}

static __always_inline void emulator_set(struct aarch64_emulator *e, __u64 reg, __u64 value)
{
	barrier_var(reg);
	e->values[reg % 32] = value;
	e->written_mask |= A64_BIT(reg % 32);
}

// Register 31 is the zero register.
static __always_inline void emulator_set_general(struct aarch64_emulator *e, __u64 reg, __u64 value)
{
	if (reg != A64_ZERO_REGISTER)
		emulator_set(e, reg, value);
}

static __always_inline __u64 emulator_add(__u64 base, __u64 offset)
{
	return base ? base + offset : 0;
}

// ---- Data processing

// For a logical instruction whose element size is 64 bits.
static __always_inline __u64 a64_decode_bitmask(__u32 code)
{
	__u64 ones = (2ULL << A64_FIELD(code, 10, 6)) - 1, rotation = A64_FIELD(code, 16, 6);
	return ones >> rotation | ones << (-rotation & 63);
}

static __always_inline void emulate_data_processing(struct aarch64_emulator *e, __u32 code)
{
	__u64 target = A64_RD(code), first = emulator_get(e, A64_RN(code));
	__u64 second = A64_RM(code) == A64_ZERO_REGISTER ? 0 : emulator_get(e, A64_RM(code));
	__u64 sign = 1 - 2 * A64_FIELD(code, 30, 1);
	if (A64_MATCHES(code, 0xbf800000, 0x91000000)) { // add, sub: immediate
		__u64 immediate = A64_FIELD(code, 10, 12) << 12 * A64_FIELD(code, 22, 1);
		emulator_set(e, target, emulator_add(first, sign * immediate));
	} else if (A64_MATCHES(code, 0xbfe00000, 0x8b200000)) { // add, sub: extended register
		__u64 offset = A64_FIELD(code, 13, 2) == 3 ? second << A64_FIELD(code, 10, 3) : 0;
		emulator_set(e, target, offset ? emulator_add(first, sign * offset) : 0);
	} else if (A64_MATCHES(code, 0xffc00000, 0x92400000)) { // and: immediate
		emulator_set(e, target, first & a64_decode_bitmask(code));
	} else if (A64_MATCHES(code, 0xffc003e0, 0xb24003e0)) { // mov: bitmask immediate
		emulator_set(e, target, a64_decode_bitmask(code));
	} else if (A64_MATCHES(code, 0xbfe00000, 0x92800000)) { // movn, movz: unshifted
		emulator_set_general(e, target, A64_FIELD(code, 5, 16) ^ (sign == 1 ? ~0ULL : 0));
	} else { // mov: register, or any other
		emulator_set_general(e, target,
				     A64_MATCHES(code, 0xffe0ffe0, 0xaa0003e0) ? second : 0);
	}
}

// ---- Loads and stores

// Loads or stores the general register `reg`. `address` is 0 unless it is a 64-bit stack slot.
BPF_GLOBAL_FUNC int emulate_transfer(struct walk *w, __u64 reg, __u64 address, int is_load)
{
	if (!w)
		return 0;
	struct aarch64_emulator *e = &w->emulator;
	bool is_tracked = address && (reg == REG_FP || reg == REG_LINK);
	if (is_load) {
		// Memory below the stack pointer is valid only after an emulated store.
		__u64 value = 0;
		if (is_tracked && address >= w->regs.values[REG_SP])
			user_read_in_leaf(&value, sizeof(value), (void *)address);
		for (int i = 0; is_tracked && i < EMULATOR_STORES_MAX; i++)
			value = e->stores[i].address == address ? e->stores[i].value : value;
		emulator_set_general(e, reg, value);
	} else if (is_tracked) {
		__u64 index = e->store_count++;
		barrier_var(index);
		if (index < EMULATOR_STORES_MAX)
			e->stores[index] = (struct emulated_store){ address, emulator_get(e, reg) };
		e->link_address = reg == REG_LINK ? address : e->link_address;
	}
	return 0;
}

// Returns the size of the registers that a vector structure load or store transfers.
static __always_inline __u64 a64_get_structure_bytes(__u32 code)
{
	__u64 register_count = 0x20213030404 >> 4 * A64_FIELD(code, 12, 4) & 15;
	return register_count << (3 + A64_FIELD(code, 30, 1));
}

static __always_inline void emulate_load_store(struct walk *w, __u32 code)
{
	struct aarch64_emulator *e = &w->emulator;
	__u64 base = emulator_get(e, A64_RN(code)), size_field = A64_FIELD(code, 30, 2);
	bool is_vector = A64_FIELD(code, 26, 1), is_load = A64_FIELD(code, 22, 2) != 0;
	bool is_pair = A64_MATCHES(code, 0x3a000000, 0x28000000), is_word = size_field == 3;
	__u64 offset = 0, indexing = 0; // 1: post-index, 3: pre-index
	if (is_pair) {
		is_load = A64_FIELD(code, 22, 1);
		is_word = size_field == 2;
		offset = (__u64)A64_SIGNED_FIELD(code, 15, 7) << (2 + (size_field >> !is_vector));
		indexing = A64_FIELD(code, 23, 2);
	} else if (A64_MATCHES(code, 0x3b200000, 0x38000000)) { // unscaled offset
		offset = A64_SIGNED_FIELD(code, 12, 9);
		indexing = A64_FIELD(code, 10, 2);
	} else if (A64_MATCHES(code, 0x3b000000, 0x39000000)) { // unsigned offset
		offset = A64_FIELD(code, 10, 12) << size_field;
	} else if (A64_MATCHES(code, 0xbfa00000, 0x0c800000)) { // vector structures, post-index
		offset = A64_RM(code) == A64_ZERO_REGISTER ? a64_get_structure_bytes(code)
							   : emulator_get(e, A64_RM(code));
		base = offset ? base : 0;
		indexing = 1;
	} else {
		is_load = true;
		is_word = false;
	}

	bool is_slot = is_word && (A64_RN(code) == REG_SP || A64_RN(code) == REG_FP);
	__u64 address = is_slot ? emulator_add(base, indexing == 1 ? 0 : offset) : 0;
	if (indexing & 1)
		emulator_set(e, A64_RN(code), emulator_add(base, offset));
	if (!is_vector)
		emulate_transfer(w, A64_RD(code), address, is_load);
	if (!is_vector && is_pair)
		emulate_transfer(w, A64_FIELD(code, 10, 5), emulator_add(address, 8), is_load);
}

// ---- Branches

static __always_inline void emulator_clear_general(struct aarch64_emulator *e)
{
	__builtin_memset(e->values, 0, REG_FP * sizeof(e->values[0]));
	emulator_set(e, REG_LINK, 0);
	e->alternative = 0;
}

// Continues at the last conditional branch that was not taken. Returns false if there is none.
static __always_inline bool emulator_backtrack(struct aarch64_emulator *e)
{
	e->pc = e->alternative;
	e->alternative = 0;
	return e->pc;
}

// For br and ret. Returns whether the emulation ends. A target that was just computed by an
// addition is in a jump table, whose bounds check is then followed instead.
static __always_inline bool emulate_indirect_jump(struct aarch64_emulator *e, __u32 code)
{
	__u64 reg = A64_RN(code) == A64_ZERO_REGISTER ? REG_LINK : A64_RN(code); // retaa, retab
	if (A64_MATCHES(e->previous, 0x1f00001f, 0x0b000000 | reg))
		return !emulator_backtrack(e);
	e->pc = emulator_get(e, reg);
	e->end = reg == REG_LINK ? EMULATION_RETURN : EMULATION_JUMP;
	return true;
}

// Emulates the instruction before e->pc, and returns whether that ends the emulation. A conditional
// branch usually leads to a slow path, so it is taken only to leave a loop.
static __always_inline bool emulate_branch(struct aarch64_emulator *e, __u32 code)
{
	__u64 address = e->pc - 4, target = address + a64_get_branch_offset(code);
	if (a64_is_call(code)) {
		emulator_clear_general(e);
	} else if (a64_is_jump(code)) {
		e->pc = target;
		if (e->pc > address)
			return false;
		e->loop_end = address;
		if (!e->continuation && e->step - e->last_sp_step <= EMULATOR_STEPS_TO_CONTINUATION)
			e->continuation = e->pc;
	} else if (a64_is_indirect_jump(code)) {
		return emulate_indirect_jump(e, code);
	} else if (A64_MATCHES(code, 0xff000000, 0xd4000000)) { // brk, hlt, dcps, svc
		return !emulator_backtrack(e);
	} else if (address < e->loop_end && target > e->loop_end) {
		e->pc = target;
	} else if (target > address) {
		e->alternative = target;
	}
	return false;
}

// ---- Emulation

// Returns the instruction at e->pc and advances the pc. Unreadable code reads as 0, which is udf.
static __always_inline __u32 emulator_fetch(struct aarch64_emulator *e)
{
	__u64 offset = e->pc % EMULATOR_WINDOW_BYTES;
	if (e->code_start != e->pc - offset) {
		e->code_start = e->pc - offset;
		user_read(e->code, sizeof(e->code), (void *)e->code_start);
	}
	e->pc += 4;
	return e->code[offset / 4];
}

static __always_inline void emulator_track_sp(struct aarch64_emulator *e, __u64 previous_sp)
{
	__u64 sp = e->values[REG_SP];
	if (sp == previous_sp)
		return;
	e->last_sp_step = e->step;
	e->alternative = 0;
	if (e->highest_sp < sp)
		e->highest_sp = sp;
	if (e->step_limit < e->step + EMULATOR_STEPS_AFTER_SP_CHANGE)
		e->step_limit = e->step + EMULATOR_STEPS_AFTER_SP_CHANGE;
}

static long emulator_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	struct aarch64_emulator *e = &w->emulator;
	__u64 sp = e->values[REG_SP];
	__u32 code = emulator_fetch(e);
	e->step++;
	if (A64_MATCHES(code, 0x1c000000, 0x14000000)) {
		if (emulate_branch(e, code))
			return 1;
	} else if (A64_MATCHES(code, 0x0a000000, 0x08000000)) {
		emulate_load_store(w, code);
	} else if (A64_MATCHES(code, 0x1c000000, 0x10000000) ||
		   A64_MATCHES(code, 0x0e000000, 0x0a000000)) {
		emulate_data_processing(e, code);
	} else if (!(code >> 16)) {
		return 1;
	}
	e->previous = code;
	emulator_track_sp(e, sp);

	if (e->stop_mask & STOP_AT_LINK_STORE && e->link_address &&
	    !(e->written_mask & A64_BIT(REG_LINK)))
		e->end = EMULATION_LINK_STORE;
	else if (e->written_mask & e->stop_mask)
		e->end = EMULATION_WRITE;
	else if (e->pc - e->range_start >= e->range_size)
		e->end = EMULATION_JUMP;
	return e->end != EMULATION_UNFINISHED || e->step >= e->step_limit;
}

// Emulates the current frame from `pc` for about `step_limit` instructions. The caller has set the
// inputs in w->emulator. Returns an enum emulation_end.
BPF_GLOBAL_FUNC int emulator_run(struct walk *w, __u64 pc, __u64 step_limit)
{
	if (!w)
		return EMULATION_UNFINISHED;
	struct aarch64_emulator *e = &w->emulator;
	__builtin_memcpy(e->values, w->regs.values, sizeof(e->values));
	if (!w->regs.interrupted)
		emulator_clear_general(e);
	if (w->regs.saved_at[SAVED_FP])
		e->values[REG_FP] = user_read_word(w->regs.saved_at[SAVED_FP]);
	__builtin_memset(e->stores, 0, sizeof(e->stores));
	e->written_mask = w->regs.interrupted ? 0 : A64_BIT(REG_LINK);
	e->link_address = e->continuation = e->step = e->last_sp_step = e->loop_end = 0;
	e->store_count = e->code_start = e->alternative = 0;
	e->end = EMULATION_UNFINISHED;
	e->highest_sp = e->values[REG_SP];
	e->step_limit = step_limit;
	e->pc = pc - 4;
	e->previous = emulator_fetch(e);
	struct walk *context = w;
	bpf_loop(EMULATOR_STEPS_MAX, emulator_callback, &context, 0);
	return e->end;
}

// Like emulator_run(), in the `size` bytes of code at `start`.
static __always_inline enum emulation_end
emulate_range(struct walk *w, __u64 pc, __u64 start, __u64 size, __u64 stop_mask, __u64 step_limit)
{
	w->emulator.range_start = start;
	w->emulator.range_size = size;
	w->emulator.stop_mask = stop_mask;
	return emulator_run(w, pc, step_limit);
}

// Returns whether the emulated code has not overwritten the interrupted frame's link register.
static __always_inline bool emulator_link_is_unchanged(const struct aarch64_emulator *e)
{
	return !(e->written_mask & A64_BIT(REG_LINK));
}
