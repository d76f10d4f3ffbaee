// The instruction decoder as one global function, which the verifier explores only once.
#pragma once

#include "bpf/abi/x86_64/decode.h"
#include "bpf/core/compiler.h"

struct instruction_bytes {
	__u8 bytes[DECODE_READ_BYTES];
};

BPF_GLOBAL_FUNC int x86_decode(const struct instruction_bytes *code, struct decoded *ret)
{
	if (code && ret)
		decode_instruction(code->bytes, ret);
	return 0;
}
