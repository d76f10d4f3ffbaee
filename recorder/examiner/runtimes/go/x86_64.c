#include "recorder/examiner/runtimes/go/cpu.h"

#include "recorder/examiner/unwind/x86_64/instruction.h"

#define VFORK_RETURN_REGISTER 12

struct unwind_rule go_cpu_make_sp_rule(int32_t sp_delta)
{
	struct unwind_rule rule = RULE_FRAME_POINTER;
	rule.cfa_reg = REG_SP;
	rule.cfa_off = sp_delta + 8;
	if (sp_delta <= 0)
		rule_set_location(&rule, SAVED_FP, LOCATION_SAME, 0);
	if (sp_delta < 0) // only around vfork, whose child would overwrite the return address
		rule_set_location(&rule, SAVED_RA, LOCATION_REGISTER, VFORK_RETURN_REGISTER);
	return rule;
}

struct unwind_rule go_cpu_make_fp_rule(int32_t sp_delta)
{
	return RULE_FRAME_POINTER;
}

struct unwind_rule go_cpu_make_crosscall_rule(int32_t sp_delta, unsigned release)
{
	return go_cpu_make_sp_rule(sp_delta);
}

// Returns the 64-bit register that encloses the destination operand, or ZYDIS_REGISTER_NONE.
static ZydisRegister get_destination_register(const struct instruction *i)
{
	const ZydisDecodedOperand *first = &i->operands[0];
	if (!i->decoded.operand_count_visible || first->type != ZYDIS_OPERAND_TYPE_REGISTER ||
	    !(first->actions & ZYDIS_OPERAND_ACTION_MASK_WRITE))
		return ZYDIS_REGISTER_NONE;
	return ZydisRegisterGetLargestEnclosing(ZYDIS_MACHINE_MODE_LONG_64, first->reg.value);
}

enum go_effect go_cpu_take_instruction(struct cursor *code)
{
	struct instruction i;
	if (!instruction_take(code, &i))
		return GO_EFFECT_NONE;
	if (i.decoded.mnemonic == ZYDIS_MNEMONIC_RET)
		return GO_EFFECT_RETURNS;
	if (get_destination_register(&i) != ZYDIS_REGISTER_RBP)
		return GO_EFFECT_NONE;

	const ZydisDecodedOperand *source = &i.operands[1];
	bool copies_sp = i.decoded.mnemonic == ZYDIS_MNEMONIC_MOV &&
			 source->type == ZYDIS_OPERAND_TYPE_REGISTER &&
			 source->reg.value == ZYDIS_REGISTER_RSP;
	bool adds_to_sp =
		i.decoded.mnemonic == ZYDIS_MNEMONIC_LEA && source->mem.base == ZYDIS_REGISTER_RSP;
	return copies_sp || adds_to_sp ? GO_EFFECT_SETS_FP : GO_EFFECT_CLOBBERS_FP;
}

// stackcheck starts by loading g, in one of three forms:
//
//	mov %fs:OFFSET, %rax
//	mov $OFFSET, %rcx;     mov %fs:(%rcx), %rax
//	mov SLOT(%rip), %rcx;  mov %fs:(%rcx), %rax
static bool decode_g_load(struct cursor code, uint64_t elf_vaddr, struct go_layout *layout)
{
	ZydisRegister offset_register = ZYDIS_REGISTER_NONE;
	for (struct instruction i; instruction_take(&code, &i);) {
		elf_vaddr += i.decoded.length;
		const ZydisDecodedOperand *source = &i.operands[1];
		if (i.decoded.mnemonic != ZYDIS_MNEMONIC_MOV || !get_destination_register(&i))
			continue;

		bool is_load = source->type == ZYDIS_OPERAND_TYPE_MEMORY && !source->mem.index;
		if (is_load && source->mem.segment == ZYDIS_REGISTER_FS) {
			if (source->mem.base)
				return source->mem.base == offset_register &&
				       !source->mem.disp.value;
			layout->g_location = GO_G_TLS;
			layout->g_offset = source->mem.disp.value;
			return true;
		}

		bool is_slot = is_load && source->mem.base == ZYDIS_REGISTER_RIP;
		bool is_immediate = source->type == ZYDIS_OPERAND_TYPE_IMMEDIATE;
		offset_register = is_slot || is_immediate ? get_destination_register(&i)
							  : ZYDIS_REGISTER_NONE;
		layout->g_location = is_slot ? GO_G_TLS_SLOT : GO_G_TLS;
		layout->g_offset = is_slot ? (int64_t)(elf_vaddr + source->mem.disp.value)
					   : source->imm.value.s;
	}
	return false;
}

bool go_cpu_fill_layout(struct go_table *t, unsigned release, struct go_layout *layout)
{
	layout->cgo_frame_size = release < 22 ? 64 : 16;
	layout->cgo_saved_sp = release < 22 ? 40 : 0;

	struct go_function f;
	uint8_t code[128];
	return go_table_find_function_by_name(t, "runtime.stackcheck", &f) &&
	       decode_g_load(go_read_code(t, &f, code, sizeof(code)), f.elf_vaddr, layout);
}
