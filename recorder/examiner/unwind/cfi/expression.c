#include "recorder/examiner/unwind/cfi/expression.h"

#define STACK_MAX 8
#define EXPRESSION_BYTES_MAX 64

// DWARF 5, table 7.9.
enum {
	OP_DEREF = 0x06,
	OP_CONST1U = 0x08,
	OP_CONST8S = 0x0f,
	OP_CONSTU = 0x10,
	OP_CONSTS = 0x11,
	OP_AND = 0x1a,
	OP_MINUS = 0x1c,
	OP_MUL = 0x1e,
	OP_PLUS = 0x22,
	OP_PLUS_UCONST = 0x23,
	OP_SHL = 0x24,
	OP_GE = 0x2a,
	OP_LIT0 = 0x30,
	OP_LIT31 = 0x4f,
	OP_BREG0 = 0x70,
	OP_BREG31 = 0x8f,
};

static struct linear_value make_constant(uint64_t value)
{
	return (struct linear_value){ NO_REGISTER, NO_REGISTER, .offset = value };
}

static bool is_constant(const struct linear_value *v)
{
	return v->reg == NO_REGISTER && v->index_reg == NO_REGISTER && !v->loaded;
}

static bool add_values(struct linear_value *a, const struct linear_value *b)
{
	if (b->loaded || b->reg != NO_REGISTER)
		return false;
	if (b->index_reg != NO_REGISTER) {
		if (a->loaded || a->index_reg != NO_REGISTER)
			return false;
		a->index_reg = b->index_reg;
	}
	*(a->loaded ? &a->loaded_off : &a->offset) += b->offset;
	return true;
}

static bool apply_binary_op(uint8_t op, struct linear_value *a, const struct linear_value *b)
{
	if (op == OP_PLUS)
		return add_values(a, b);
	if (!is_constant(b))
		return false;
	if (op == OP_MINUS) {
		struct linear_value negated = make_constant(-b->offset);
		return add_values(a, &negated);
	}
	if (op == OP_MUL && b->offset == 8 && !a->loaded && a->index_reg == NO_REGISTER) {
		*a = (struct linear_value){ NO_REGISTER, a->reg, .offset = 8 * a->offset };
		return true;
	}

	if (!is_constant(a))
		return false;
	if (op == OP_AND)
		a->offset &= b->offset;
	else if (op == OP_GE)
		a->offset = (int64_t)a->offset >= (int64_t)b->offset;
	else if (op == OP_SHL && b->offset < 64)
		a->offset <<= b->offset;
	else
		return false;
	return true;
}

// Returns whether `op` is one that only pushes a value.
static bool take_operand(uint8_t op, struct cursor *code, struct linear_value *ret)
{
	if (op >= OP_LIT0 && op <= OP_LIT31) {
		*ret = make_constant(op - OP_LIT0);
	} else if (op >= OP_CONST1U && op <= OP_CONST8S) {
		unsigned bytes = 1u << (op - OP_CONST1U) / 2, unused_bits = 64 - 8 * bytes;
		uint64_t value = cursor_le(code, bytes);
		*ret = make_constant(
			op % 2 ? (uint64_t)((int64_t)(value << unused_bits) >> unused_bits)
			       : value);
	} else if (op == OP_CONSTU || op == OP_PLUS_UCONST) {
		*ret = make_constant(cursor_uleb(code));
	} else if (op == OP_CONSTS || (op >= OP_BREG0 && op <= OP_BREG31)) {
		*ret = make_constant(cursor_sleb(code));
		if (op != OP_CONSTS)
			ret->reg = op - OP_BREG0;
	} else {
		return false;
	}
	return true;
}

bool expression_reduce(struct cursor code, uint64_t pc, struct linear_value *ret, bool *ret_used_pc)
{
	struct linear_value stack[STACK_MAX];
	size_t depth = 0;
	*ret_used_pc = false;
	if (code.left > EXPRESSION_BYTES_MAX)
		return false;

	while (code.left && depth < STACK_MAX) {
		uint8_t op = cursor_u8(&code);
		if (take_operand(op, &code, &stack[depth])) {
			if (stack[depth].reg == REG_PC) {
				stack[depth] = make_constant(pc + stack[depth].offset);
				*ret_used_pc = true;
			}
			depth++;
			if (op != OP_PLUS_UCONST)
				continue;
			op = OP_PLUS;
		}

		if (op == OP_DEREF && depth && !stack[depth - 1].loaded)
			stack[depth - 1].loaded = true;
		else if (depth >= 2 && apply_binary_op(op, &stack[depth - 2], &stack[depth - 1]))
			depth--;
		else
			return false;
	}
	if (code.failed || code.left || !depth)
		return false;
	*ret = stack[depth - 1];
	return ret->reg < REG_COUNT;
}
