// The architecture-specific part of probe arguments, implemented in x86_64.c and aarch64.c.
// Registers are indexes of the words of pt_regs.
#pragma once

#include "bpf/abi/allocations.h"
#include "common/base.h"

// These return the location of the integer argument `index`, at most 3, before a function has
// allocated its frame.
struct probe_argument cpu_locate_c_argument(size_t index);
struct probe_argument cpu_locate_go_argument(size_t index, unsigned release);

// Consumes an operand in assembler syntax, and stores it in `argument`, which has no registers yet.
bool cpu_take_usdt_operand(const char **text, struct probe_argument *argument);

static inline struct probe_argument make_register_argument(uint8_t base)
{
	return (struct probe_argument){
		.base = base, .index = PT_REGS_NONE, .scale = 1, .size = 8
	};
}

static inline struct probe_argument make_memory_argument(uint8_t base, int64_t offset)
{
	struct probe_argument argument = make_register_argument(base);
	argument.offset = offset;
	argument.is_memory = true;
	return argument;
}

// Consumes `prefix` if *text starts with it.
static inline bool take_text(const char **text, const char *prefix)
{
	const char *suffix = skip_prefix(*text, prefix);
	*text = suffix ?: *text;
	return suffix;
}

// Consumes a decimal or hexadecimal integer. Leaves *ret unchanged if there is none.
static inline bool take_integer(const char **text, int64_t *ret)
{
	const char *digits = *text + (**text == '-');
	if (*digits < '0' || *digits > '9')
		return false;
	*ret = strtoll(*text, (char **)text, 0);
	return true;
}
