// Decodes x86-64 instructions from untrusted bytes.
#pragma once

#include <Zydis/Zydis.h>

#include "common/cursor.h"

struct instruction {
	ZydisDecodedInstruction decoded;
	ZydisDecodedOperand operands[ZYDIS_MAX_OPERAND_COUNT];
};

// Consumes one instruction. Fails the cursor at its end, or at an invalid encoding.
static inline bool instruction_take(struct cursor *code, struct instruction *ret)
{
	ZydisDecoder decoder;
	ZydisDecoderInit(&decoder, ZYDIS_MACHINE_MODE_LONG_64, ZYDIS_STACK_WIDTH_64);
	if (!code->left || ZYAN_FAILED(ZydisDecoderDecodeFull(&decoder, code->pos, code->left,
							      &ret->decoded, ret->operands)))
		cursor_fail(code);
	else
		cursor_take(code, ret->decoded.length);
	return !code->failed;
}
