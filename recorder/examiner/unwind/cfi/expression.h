// Reduces the DWARF expressions in CFI to the forms that struct unwind_rule can represent.
#pragma once

#include "bpf/abi/unwind_table.h"
#include "common/cursor.h"

// reg + offset + 8 * index_reg; if `loaded`, the word at that address plus loaded_off.
struct linear_value {
	uint8_t reg, index_reg; // either may be NO_REGISTER
	bool loaded;
	uint64_t offset, loaded_off;
};

// Returns false if `code` has no such form. The program counter evaluates to the constant `pc`, and
// *ret_used_pc reports whether the expression read it.
bool expression_reduce(struct cursor code, uint64_t pc, struct linear_value *ret,
		       bool *ret_used_pc);
