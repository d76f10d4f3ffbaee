// Locates a function in a script from its V8 source position, which counts UTF-16 code units.
#pragma once

#include "common/buffer.h"
#include "common/vec.h"

// A zeroed index is empty.
struct script_index {
	struct buffer units; // one byte for each code unit; one that is not ASCII is a letter
	VEC(uint32_t) line_starts;
};

// Both columns are on the function's first line, and count from 1.
struct function_columns {
	uint32_t start;
	uint32_t name; // 0 if the name does not directly precede the function
};

int script_index_init(struct script_index *index, struct cursor utf8_text);
void script_index_deinit(struct script_index *index);

// Returns zeros unless a function's parameters start at `offset`, and that is on `line`.
struct function_columns script_index_find_function(const struct script_index *index, uint32_t line,
						   uint32_t offset, const char *name);

// Returns the identifier at the end of a function's `name`, such as "total" for "Cart.total".
const char *script_get_last_identifier(const char *name);
