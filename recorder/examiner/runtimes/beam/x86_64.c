#include "bpf/abi/x86_64/decode.h"
#include "recorder/examiner/runtimes/beam/cpu.h"

#define OPCODE_LOAD 0x8b
#define OPCODE_LEA 0x8d
#define OPCODE_SHIFT 0xc1

static void analyze_instruction(struct entry_analysis *analysis, const struct decoded *in,
				bool is_64_bit, uint64_t next_vaddr)
{
	unsigned mode = in->modrm >> 6, target = in->modrm >> 3 & 7, base = in->modrm & 7;
	bool is_load = in->opcode == OPCODE_LOAD && mode != 3;
	if (in->opcode == OPCODE_SHIFT && target == 4)
		analysis->shift_mask |= 1ULL << (in->immediate & 63);
	if (is_load && mode == 1 && in->displacement >= 0 && in->displacement < 64)
		analysis->offset_mask |= 1ULL << in->displacement;
	if (!is_load && in->opcode != OPCODE_LEA)
		return;

	uint64_t variable = mode ? 0 : analysis->pointers[base];
	if (mode == 0 && base == 5) {
		variable = next_vaddr + in->displacement;
		entry_analysis_add_variable(analysis, variable, is_load);
	}
	if (is_load && !is_64_bit && !analysis->index)
		analysis->index = variable;
	analysis->pointers[target] = is_load ? 0 : variable;
}

struct entry_analysis beam_analyze_entry(struct cursor code, uint64_t elf_vaddr,
					 const struct offset_table *got)
{
	struct entry_analysis analysis = {};
	for (int i = 0; i < ENTRY_INSTRUCTIONS_MAX && code.left; i++) {
		uint8_t bytes[DECODE_READ_BYTES] = {};
		memcpy(bytes, code.pos, MIN(code.left, sizeof(bytes)));
		struct decoded in;
		decode_instruction(bytes, &in);
		if (in.opcode == 0xe8 || in.opcode == 0xe9 || in.opcode == 0xeb ||
		    in.opcode == 0xc3)
			break;
		cursor_take(&code, in.size);
		elf_vaddr += in.size;
		analyze_instruction(&analysis, &in, bytes[0] >> 3 == 0x48 >> 3, elf_vaddr);
	}
	return analysis;
}

// The store is mov dword [reg + 120], 4000.
bool beam_is_dirty_loop(struct cursor code)
{
	static const uint8_t operands[] = { 0x78, 0xa0, 0x0f, 0, 0 },
			     r12_prefix[] = { 0x41, 0xc7, 0x44 };
	for (cursor_take(&code, 4); code.left;) {
		const uint8_t *found = memmem(code.pos, code.left, operands, sizeof(operands));
		if (!found)
			return false;
		if (found[-2] == 0xc7 || !memcmp(found - 4, r12_prefix, sizeof(r12_prefix)))
			return true;
		cursor_take(&code, found + 1 - code.pos);
	}
	return false;
}
