#include "recorder/examiner/probes/cpu.h"

enum {
	R15,
	R14,
	R13,
	R12,
	RBP,
	RBX,
	R11,
	R10,
	R9,
	R8,
	RAX,
	RCX,
	RDX,
	RSI,
	RDI,
	RSP = 19,
};

// Each register's names for 64, 32, 16 and 8 bits.
static const char *const REGISTER_NAMES[PT_REGS_WORDS][4] = {
	[R15] = { "r15", "r15d", "r15w", "r15b" }, [R14] = { "r14", "r14d", "r14w", "r14b" },
	[R13] = { "r13", "r13d", "r13w", "r13b" }, [R12] = { "r12", "r12d", "r12w", "r12b" },
	[R11] = { "r11", "r11d", "r11w", "r11b" }, [R10] = { "r10", "r10d", "r10w", "r10b" },
	[R9] = { "r9", "r9d", "r9w", "r9b" },	   [R8] = { "r8", "r8d", "r8w", "r8b" },
	[RAX] = { "rax", "eax", "ax", "al" },	   [RBX] = { "rbx", "ebx", "bx", "bl" },
	[RCX] = { "rcx", "ecx", "cx", "cl" },	   [RDX] = { "rdx", "edx", "dx", "dl" },
	[RSI] = { "rsi", "esi", "si", "sil" },	   [RDI] = { "rdi", "edi", "di", "dil" },
	[RBP] = { "rbp", "ebp", "bp", "bpl" },	   [RSP] = { "rsp", "esp", "sp", "spl" },
};

struct probe_argument cpu_locate_c_argument(size_t index)
{
	return make_register_argument((const uint8_t[]){ RDI, RSI, RDX, RCX }[index]);
}

// Arguments were on the stack before Go 1.17, above the return address.
struct probe_argument cpu_locate_go_argument(size_t index, unsigned release)
{
	return release < 17
		       ? make_memory_argument(RSP, 8 * (1 + index))
		       : make_register_argument((const uint8_t[]){ RAX, RBX, RCX, RDI }[index]);
}

static bool take_register(const char **text, uint8_t *ret)
{
	if (!take_text(text, "%"))
		return false;
	const char *end = *text + strcspn(*text, " ,)");
	for (size_t word = 0; word < PT_REGS_WORDS; word++) {
		for (size_t i = 0; i < ARRAY_SIZE(*REGISTER_NAMES) && REGISTER_NAMES[word][i];
		     i++) {
			if (skip_prefix(*text, REGISTER_NAMES[word][i]) == end) {
				*text = end;
				*ret = word;
				return true;
			}
		}
	}
	return false;
}

// $CONSTANT, %REGISTER or OFFSET(%BASE,%INDEX,SCALE), in which each part is optional.
bool cpu_take_usdt_operand(const char **text, struct probe_argument *argument)
{
	int64_t offset = 0, scale = 1;
	if (**text == '%')
		return take_register(text, &argument->base);
	argument->is_memory = !take_text(text, "$");
	bool has_offset = take_integer(text, &offset);
	argument->offset = offset;
	if (!argument->is_memory)
		return has_offset;

	if (!take_text(text, "(") || (**text != ',' && !take_register(text, &argument->base)) ||
	    (take_text(text, ",") && !take_register(text, &argument->index)) ||
	    (take_text(text, ",") && !take_integer(text, &scale)))
		return false;
	argument->scale = scale;
	return take_text(text, ")");
}
