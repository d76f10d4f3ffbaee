#include "recorder/examiner/runtimes/go/cpu.h"

// Instruction encodings from the Arm Architecture Reference Manual. The masks exclude the operands.
#define SUB_FP_SP_8 0xd10023fd
#define LDP_FP_LINK_BELOW_SP 0xa97ffbfd
#define LDUR_FP_BELOW_SP 0xf85f83fd
#define RET 0xd65f03c0
#define MRS_TPIDR 0xd53bd040, 0xffffffe0
#define ADRP 0x90000000, 0x9f000000
#define ADD_IMMEDIATE 0x91000000, 0xffc00000
#define LOAD_BYTE 0x39000000, 0xff000000
#define LOAD_WORD 0xf9400000, 0xffc00000
#define LOAD_INDEXED 0xf8600800, 0xffe00c00
#define MOVE_WIDE 0xd2800000, 0xdf800000 // MOVZ and MOVK

// A function saves its link register at the bottom of its frame, and the frame pointer below that.
struct unwind_rule go_cpu_make_sp_rule(int32_t sp_delta)
{
	struct unwind_rule rule = { RULE_CFA, REG_SP, .cfa_off = sp_delta };
	if (sp_delta < 0)
		return (struct unwind_rule){ RULE_UNSUPPORTED };
	rule_set_location(&rule, SAVED_BASE_REGISTER, LOCATION_UNDEFINED, 0);
	rule_set_location(&rule, SAVED_FP, sp_delta ? LOCATION_AT_SP : LOCATION_SAME, -1);
	rule_set_location(&rule, SAVED_RA, sp_delta ? LOCATION_AT_SP : LOCATION_REGISTER,
			  sp_delta ? 0 : REG_LINK);
	return rule;
}

struct unwind_rule go_cpu_make_fp_rule(int32_t sp_delta)
{
	struct unwind_rule rule = { RULE_CFA, REG_FP, .cfa_off = sp_delta + 8 };
	rule_set_location(&rule, SAVED_BASE_REGISTER, LOCATION_UNDEFINED, 0);
	rule_set_location(&rule, SAVED_FP, LOCATION_AT_FP, 0);
	rule_set_location(&rule, SAVED_RA, LOCATION_AT_FP, 1);
	return rule;
}

// crosscall2 builds its frame manually, and saves the frame pointer and link register at other
// offsets.
struct unwind_rule go_cpu_make_crosscall_rule(int32_t sp_delta, unsigned release)
{
	struct unwind_rule rule = go_cpu_make_sp_rule(sp_delta);
	if (sp_delta > 0) {
		rule_set_location(&rule, SAVED_FP, LOCATION_AT_SP, release < 19 ? 14 : 22);
		rule_set_location(&rule, SAVED_RA, LOCATION_AT_SP, release < 19 ? 15 : 23);
	}
	return rule;
}

enum go_effect go_cpu_take_instruction(struct cursor *code)
{
	switch (cursor_le32(code)) {
	case SUB_FP_SP_8:
		return GO_EFFECT_SETS_FP;
	case LDP_FP_LINK_BELOW_SP:
	case LDUR_FP_BELOW_SP:
		return GO_EFFECT_CLOBBERS_FP;
	case RET:
		return GO_EFFECT_RETURNS;
	default:
		return GO_EFFECT_NONE;
	}
}

static bool matches_opcode(uint32_t instruction, uint32_t bits, uint32_t mask)
{
	return (instruction & mask) == bits;
}

static uint32_t extract_bits(uint32_t instruction, unsigned first_bit, unsigned width)
{
	return instruction >> first_bit & ((1u << width) - 1);
}

static uint64_t decode_adrp_target(uint32_t instruction, uint64_t elf_vaddr)
{
	uint64_t pages = extract_bits(instruction, 5, 19) << 2 | extract_bits(instruction, 29, 2);
	return (elf_vaddr & ~UINT64_C(0xfff)) + (((pages ^ 1 << 20) - (1 << 20)) << 12);
}

// runtime.load_g tests runtime.iscgo; if that is false, g exists only in its register. Otherwise it
// reads the thread pointer, and either builds g's TLS offset with MOVZ and MOVK or loads it from a
// GOT slot.
static bool decode_g_load(const struct elf *elf, struct cursor code, uint64_t elf_vaddr,
			  struct go_layout *layout)
{
	uint64_t value = 0;
	layout->g_location = GO_G_TLS;
	for (; code.left >= 4; elf_vaddr += 4) {
		uint32_t i = cursor_le32(&code);
		uint8_t is_cgo = 0;
		if (matches_opcode(i, ADRP)) {
			value = decode_adrp_target(i, elf_vaddr);
		} else if (matches_opcode(i, ADD_IMMEDIATE)) {
			value += extract_bits(i, 10, 12);
		} else if (matches_opcode(i, LOAD_BYTE) && layout->g_location == GO_G_TLS) {
			// A false runtime.iscgo is in .bss, which has no contents in the file.
			if (elf_read_vaddr(elf, value + extract_bits(i, 10, 12), 1, &is_cgo) ||
			    !is_cgo) {
				layout->g_location = GO_G_REGISTER;
				return true;
			}
		} else if (matches_opcode(i, MRS_TPIDR)) {
			value = 0;
			layout->g_location = GO_G_TLS;
		} else if (matches_opcode(i, MOVE_WIDE)) {
			value |= (uint64_t)extract_bits(i, 5, 16) << 16 * extract_bits(i, 21, 2);
		} else if (matches_opcode(i, LOAD_WORD)) {
			value += 8 * (uint64_t)extract_bits(i, 10, 12);
			layout->g_location = GO_G_TLS_SLOT;
		} else if (matches_opcode(i, LOAD_INDEXED)) {
			layout->g_offset = (int64_t)value;
			return value;
		}
	}
	return false;
}

bool go_cpu_fill_layout(struct go_table *t, unsigned release, struct go_layout *layout)
{
	layout->cgo_frame_size = 16;
	layout->cgo_saved_sp = 8;

	struct go_function f;
	uint8_t code[64];
	return go_table_find_function_by_name(t, "runtime.load_g", &f) &&
	       decode_g_load(t->elf, go_read_code(t, &f, code, sizeof(code)), f.elf_vaddr, layout);
}
