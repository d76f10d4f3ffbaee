#include "recorder/examiner/unwind/cfi/program.h"

#include "recorder/examiner/unwind/cfi/expression.h"
#include "recorder/examiner/unwind/cpu.h"

#define REMEMBERED_MAX 16
#define CIE_PROGRAM_MAX 256 // bytes; the CIE's instructions are executed again for each FDE

enum {
	CFA_NOP,
	CFA_SET_LOC,
	CFA_ADVANCE_LOC1,
	CFA_ADVANCE_LOC2,
	CFA_ADVANCE_LOC4,
	CFA_OFFSET_EXTENDED,
	CFA_RESTORE_EXTENDED,
	CFA_UNDEFINED,
	CFA_SAME_VALUE,
	CFA_REGISTER,
	CFA_REMEMBER_STATE,
	CFA_RESTORE_STATE,
	CFA_DEF_CFA,
	CFA_DEF_CFA_REGISTER,
	CFA_DEF_CFA_OFFSET,
	CFA_DEF_CFA_EXPRESSION,
	CFA_EXPRESSION,
	CFA_OFFSET_EXTENDED_SF,
	CFA_DEF_CFA_SF,
	CFA_DEF_CFA_OFFSET_SF,
	CFA_VAL_OFFSET,
	CFA_VAL_OFFSET_SF,
	CFA_VAL_EXPRESSION,
	CFA_AARCH64_NEGATE_RA_STATE_WITH_PC = 0x2c,
	CFA_AARCH64_NEGATE_RA_STATE = 0x2d,
	CFA_GNU_ARGS_SIZE = 0x2e,
	CFA_GNU_NEGATIVE_OFFSET_EXTENDED = 0x2f,

	// These hold an operand in their low bits.
	CFA_ADVANCE_LOC = 0x40,
	CFA_OFFSET = 0x80,
	CFA_RESTORE = 0xc0,
};

struct row {
	struct unwind_rule locations;	    // only the register locations are maintained
	int64_t large_offsets[SAVED_COUNT]; // a CFA offset that `locations` cannot encode, or 0
	uint64_t cfa_reg, cfa_off;
	struct cursor cfa_expression; // if set, overrides `cfa_reg` and `cfa_off`
	bool is_root;
	bool sp_is_not_cfa; // as in longjmp, whose CFA is the jump buffer
};

struct interpreter {
	const struct cie *cie;
	struct table *table;
	uint64_t pc, end;
	uint64_t cfa_correction; // bytes to add to the CFA throughout the function
	struct row row, initial;
	size_t depth;
	struct row remembered[REMEMBERED_MAX];
};

static void encode_location(struct unwind_rule *rule, enum saved index,
			    enum register_location location, int64_t bytes)
{
	bool fits = bytes % 8 == 0 && (int16_t)(bytes / 8) == bytes / 8;
	rule_set_location(rule, index, fits ? location : LOCATION_UNDEFINED, fits ? bytes / 8 : 0);
}

// arm64 saves registers at the bottom of the frame. In a large frame, their offset from the CFA's
// base register is small enough to encode.
static void encode_large_offsets(struct unwind_rule *rule, const struct row *row)
{
	if (rule->kind != RULE_CFA || (rule->cfa_reg != REG_SP && rule->cfa_reg != REG_FP))
		return;
	for (enum saved index = 0; index < SAVED_COUNT; index++)
		if (row->large_offsets[index])
			encode_location(rule, index,
					rule->cfa_reg == REG_SP ? LOCATION_AT_SP : LOCATION_AT_FP,
					(uint64_t)row->large_offsets[index] + rule->cfa_off);
}

static struct unwind_rule make_rule(const struct row *row, const struct linear_value *cfa)
{
	if (row->is_root)
		return (struct unwind_rule){ .kind = RULE_ROOT };
	bool fits =
		cfa && (int32_t)cfa->offset == (int64_t)cfa->offset && cfa->loaded_off <= UINT8_MAX;
	if (!fits || row->sp_is_not_cfa || (!cfa->loaded && cfa->index_reg != NO_REGISTER))
		return (struct unwind_rule){ .kind = RULE_UNSUPPORTED };

	struct unwind_rule rule = row->locations;
	rule.kind = cfa->loaded ? RULE_CFA_LOADED : RULE_CFA;
	rule.cfa_reg = cfa->reg;
	rule.cfa_off = cfa->offset;
	rule.index_reg = cfa->index_reg;
	rule.loaded_off = cfa->loaded_off;
	encode_large_offsets(&rule, row);
	return rule;
}

// Emits the current row for the addresses up to `next`.
static void advance_to(struct interpreter *state, uint64_t next)
{
	next = MIN(next, state->end);
	if (state->cfa_correction &&
	    state->end - state->pc == 4) { // the final jump: the PLT's words are popped
		state->cfa_correction = 0;
		state->row = state->initial;
	}
	// An expression that reads the pc, as a PLT's does, is evaluated to a simple rule for each
	// address.
	for (bool used_pc = true; state->pc < next && used_pc; state->pc++) {
		struct linear_value cfa = { state->row.cfa_reg, NO_REGISTER,
					    .offset = state->row.cfa_off + state->cfa_correction };
		bool is_cfa_known = state->row.cfa_reg < REG_COUNT;
		used_pc = false;
		if (state->row.cfa_expression.pos)
			is_cfa_known = expression_reduce(state->row.cfa_expression, state->pc, &cfa,
							 &used_pc);
		struct unwind_rule rule = make_rule(&state->row, is_cfa_known ? &cfa : NULL);
		table_add_row(state->table, state->pc, &rule);
	}
	state->pc = MAX(state->pc, next);
}

static void advance_by(struct interpreter *state, uint64_t delta)
{
	advance_to(state, state->pc + delta * state->cie->code_alignment_factor);
}

// Returns SAVED_COUNT for a register that the unwinder does not track.
static enum saved get_saved_index(const struct interpreter *state, uint64_t reg)
{
	if (reg == state->cie->return_column)
		return SAVED_RA;
	if (reg == (uint64_t)(state->table->base_register ?: REG_BASE))
		return SAVED_BASE_REGISTER;
	return reg == REG_FP ? SAVED_FP : SAVED_COUNT;
}

// `bytes` is an offset, or for LOCATION_REGISTER eight times the register's number.
static void set_location(struct interpreter *state, uint64_t reg, enum register_location location,
			 int64_t bytes)
{
	if (reg == REG_SP)
		state->row.sp_is_not_cfa = location != LOCATION_SAME;
	enum saved index = get_saved_index(state, reg);
	if (index == SAVED_COUNT)
		return;
	if (index == SAVED_RA) {
		state->row.is_root = false;
		if (location == LOCATION_SAME && !CALL_PUSHES_RETURN_ADDRESS) {
			location = LOCATION_REGISTER;
			bytes = 8 * reg;
		}
	}
	encode_location(&state->row.locations, index, location, bytes);
	bool is_large = location == LOCATION_AT_CFA &&
			rule_get_location(&state->row.locations, index) == LOCATION_UNDEFINED;
	state->row.large_offsets[index] = is_large ? bytes : 0;
}

static void set_saved_at_cfa(struct interpreter *state, uint64_t reg, uint64_t factored)
{
	set_location(state, reg, LOCATION_AT_CFA,
		     factored * state->cie->data_alignment_factor - state->cfa_correction);
}

static void set_saved_at_expression(struct interpreter *state, uint64_t reg, struct cursor code)
{
	struct linear_value address;
	bool used_pc;
	if (expression_reduce(code, 0, &address, &used_pc) && !used_pc && !address.loaded &&
	    address.index_reg == NO_REGISTER && (address.reg == REG_SP || address.reg == REG_FP))
		set_location(state, reg, address.reg == REG_SP ? LOCATION_AT_SP : LOCATION_AT_FP,
			     address.offset);
	else
		set_location(state, reg, LOCATION_UNDEFINED, 0);
}

static void restore_register(struct interpreter *state, uint64_t reg)
{
	if (reg == REG_SP)
		state->row.sp_is_not_cfa = state->initial.sp_is_not_cfa;
	enum saved index = get_saved_index(state, reg);
	if (index == SAVED_COUNT)
		return;
	const struct unwind_rule *initial = &state->initial.locations;
	rule_set_location(&state->row.locations, index, rule_get_location(initial, index),
			  initial->saved_words[index]);
	state->row.large_offsets[index] = state->initial.large_offsets[index];
	if (index == SAVED_RA)
		state->row.is_root = state->initial.is_root;
}

// Executes an instruction whose first operand is a register. Returns false if `op` is not one.
static bool execute_register_op(struct interpreter *state, uint8_t op, struct cursor *c)
{
	uint64_t reg = cursor_uleb(c);
	switch (op) {
	case CFA_OFFSET_EXTENDED:
		set_saved_at_cfa(state, reg, cursor_uleb(c));
		break;
	case CFA_OFFSET_EXTENDED_SF:
		set_saved_at_cfa(state, reg, cursor_sleb(c));
		break;
	case CFA_GNU_NEGATIVE_OFFSET_EXTENDED:
		set_saved_at_cfa(state, reg, -cursor_uleb(c));
		break;
	case CFA_RESTORE_EXTENDED:
		restore_register(state, reg);
		break;
	case CFA_UNDEFINED:
		set_location(state, reg, LOCATION_UNDEFINED, 0);
		state->row.is_root |= reg == state->cie->return_column;
		break;
	case CFA_SAME_VALUE:
		set_location(state, reg, LOCATION_SAME, 0);
		break;
	case CFA_REGISTER:
		set_location(state, reg, LOCATION_REGISTER, 8 * cursor_uleb(c));
		break;
	case CFA_EXPRESSION:
		set_saved_at_expression(state, reg, cursor_split(c, cursor_uleb(c)));
		break;
	case CFA_VAL_EXPRESSION:
		cursor_take(c, cursor_uleb(c));
		set_location(state, reg, LOCATION_UNDEFINED, 0);
		break;
	case CFA_VAL_OFFSET:
	case CFA_VAL_OFFSET_SF:
		// For the stack pointer, an offset of 0 restates the default rule.
		set_location(state, reg,
			     !cursor_uleb(c) && reg == REG_SP ? LOCATION_SAME : LOCATION_UNDEFINED,
			     0);
		break;
	case CFA_DEF_CFA:
	case CFA_DEF_CFA_SF:
		state->row.cfa_off = op == CFA_DEF_CFA ? cursor_uleb(c)
						       : (uint64_t)cursor_sleb(c) *
								 state->cie->data_alignment_factor;
		__attribute__((fallthrough));
	case CFA_DEF_CFA_REGISTER:
		state->row.cfa_reg = reg;
		state->row.cfa_expression = (struct cursor){};
		break;
	default:
		return false;
	}
	return true;
}

static bool execute_extended_op(struct interpreter *state, const struct cfi_section *section,
				uint8_t op, struct cursor *c)
{
	switch (op) {
	case CFA_NOP:
	case CFA_AARCH64_NEGATE_RA_STATE_WITH_PC:
	case CFA_AARCH64_NEGATE_RA_STATE: // the unwinder always strips PAC bits
		return true;
	case CFA_GNU_ARGS_SIZE:
		cursor_uleb(c);
		return true;
	case CFA_SET_LOC:
		advance_to(state, cfi_take_pointer(section, c, state->cie->pointer_encoding));
		return true;
	case CFA_ADVANCE_LOC1:
	case CFA_ADVANCE_LOC2:
	case CFA_ADVANCE_LOC4:
		advance_by(state, cursor_le(c, 1u << (op - CFA_ADVANCE_LOC1)));
		return true;
	case CFA_DEF_CFA_OFFSET:
		state->row.cfa_off = cursor_uleb(c);
		return true;
	case CFA_DEF_CFA_OFFSET_SF:
		state->row.cfa_off = (uint64_t)cursor_sleb(c) * state->cie->data_alignment_factor;
		return true;
	case CFA_DEF_CFA_EXPRESSION:
		state->row.cfa_expression = cursor_split(c, cursor_uleb(c));
		return true;
	case CFA_REMEMBER_STATE:
		if (state->depth == REMEMBERED_MAX)
			return false;
		state->remembered[state->depth++] = state->row;
		return true;
	case CFA_RESTORE_STATE:
		if (!state->depth)
			return false;
		state->row = state->remembered[--state->depth];
		return true;
	}
	return execute_register_op(state, op, c);
}

static bool execute_instructions(struct interpreter *state, const struct cfi_section *section,
				 struct cursor c)
{
	while (c.left) {
		uint8_t op = cursor_u8(&c), operand = op & 0x3f;
		if (op - operand == CFA_ADVANCE_LOC)
			advance_by(state, operand);
		else if (op - operand == CFA_OFFSET)
			set_saved_at_cfa(state, operand, cursor_uleb(&c));
		else if (op - operand == CFA_RESTORE)
			restore_register(state, operand);
		else if (!execute_extended_op(state, section, op, &c))
			return false;
	}
	return !c.failed;
}

// On arm64, the CFI of glibc's _dl_runtime_resolve omits the two words that the PLT has pushed. It
// is recognized by its first rule, x30 at CFA + 8, which may follow one instruction.
static bool omits_plt_frame(struct cursor program)
{
	uint8_t op = cursor_u8(&program);
	if (op == (CFA_ADVANCE_LOC | 1))
		op = cursor_u8(&program);
	return !CALL_PUSHES_RETURN_ADDRESS && op == CFA_OFFSET_EXTENDED_SF &&
	       cursor_uleb(&program) == 30 && cursor_sleb(&program) == -1;
}

// Stack-switching code also marks itself as a signal frame, for debuggers. Only the sigreturn
// trampoline has the kernel's signal context on its stack.
static bool is_sigreturn_trampoline(const struct table *t, const struct fde *fde)
{
	uint8_t code[32];
	size_t size = MIN(fde->size, sizeof(code));
	return elf_read_vaddr(t->elf, fde->elf_vaddr, size, code) == 0 &&
	       memmem(code, size, CPU_SIGRETURN_CODE, sizeof(CPU_SIGRETURN_CODE) - 1);
}

void cfi_execute_fde(const struct cfi_section *section, const struct cie *cie,
		     const struct fde *fde, struct table *t)
{
	if (cie->is_signal_frame && is_sigreturn_trampoline(t, fde)) {
		table_add_row(t, fde->elf_vaddr, &(struct unwind_rule){ .kind = RULE_SIGNAL });
		return;
	}

	struct interpreter state; // `remembered` is too large to clear for each function
	memset(&state, 0, offsetof(struct interpreter, remembered));
	state.cie = cie;
	state.table = t;
	state.pc = fde->elf_vaddr;
	state.end = fde->elf_vaddr + t->current->size;
	state.cfa_correction = omits_plt_frame(fde->instructions) ? 16 : 0;
	state.row.cfa_reg = NO_REGISTER;
	set_location(&state, cie->return_column, LOCATION_SAME, 0);

	bool is_cie_supported = cie->instructions.left <= CIE_PROGRAM_MAX &&
				execute_instructions(&state, section, cie->instructions);
	state.initial = state.row;
	if (is_cie_supported && execute_instructions(&state, section, fde->instructions))
		advance_to(&state, state.end);
	else
		table_add_row(t, state.pc, &(struct unwind_rule){ .kind = RULE_UNSUPPORTED });
}
