#include "recorder/examiner/probes/cpu.h"

#define SP 31

struct probe_argument cpu_locate_c_argument(size_t index)
{
	return make_register_argument(index);
}

// Arguments were on the stack before Go 1.18, above the caller's saved link register.
struct probe_argument cpu_locate_go_argument(size_t index, unsigned release)
{
	return release < 18 ? make_memory_argument(SP, 8 * (1 + index))
			    : make_register_argument(index);
}

static bool take_register(const char **text, uint8_t *ret)
{
	int64_t number = SP;
	if (!take_text(text, "sp") && (!(take_text(text, "x") || take_text(text, "w")) ||
				       !take_integer(text, &number) || number < 0 || number >= SP))
		return false;
	*ret = number;
	return true;
}

// GCC omits the '#' that clang writes.
static bool take_immediate(const char **text, int64_t *ret)
{
	take_text(text, "#");
	return take_integer(text, ret);
}

// CONSTANT, REGISTER, [BASE], [BASE, OFFSET], [BASE, INDEX] or [BASE, INDEX, lsl SHIFT].
bool cpu_take_usdt_operand(const char **text, struct probe_argument *argument)
{
	int64_t offset = 0, shift = 0;
	argument->is_memory = take_text(text, "[");
	if (argument->is_memory && !take_register(text, &argument->base))
		return false;
	if ((!argument->is_memory || take_text(text, ", ")) && !take_immediate(text, &offset) &&
	    !take_register(text, &argument->index))
		return false;
	if (take_text(text, ", lsl ") && (!take_immediate(text, &shift) || shift < 0 || shift > 3))
		return false;
	argument->offset = offset;
	argument->scale = 1 << shift;
	return !argument->is_memory || take_text(text, "]");
}
