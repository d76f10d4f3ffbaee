// The encodings are those of the Arm Architecture Reference Manual, chapter C6.
#include "recorder/examiner/runtimes/common/references.h"

#include "bpf/abi/aarch64/decode.h"

#define IS_BRANCH(word) (((word) & 0x7c000000) == 0x14000000) // B and BL
#define IS_CALL(word) (((word) & 0xfc000000) == 0x94000000)

static int64_t decode_branch_offset(uint32_t word)
{
	return (int32_t)(word << 6) / 16;
}

int code_collect_references(struct cursor code, uint64_t elf_vaddr, struct references *out)
{
	uint64_t addresses[32] = {}; // register values computed by ADRP and ADD
	int r = 0;
	for (; r == 0 && code.left >= 4; elf_vaddr += 4) {
		uint32_t word = cursor_le32(&code), offset = word >> 10 & 0xfff;
		uint64_t base = addresses[word >> 5 & 31], *result = &addresses[word & 31];
		unsigned size = a64_get_load_bytes(word);
		if (IS_BRANCH(word)) {
			r = vec_push(out,
				     (struct reference){ REFERENCE_BRANCH, 0,
							 elf_vaddr + decode_branch_offset(word) });
		} else if (a64_is_adrp(word)) {
			*result = a64_get_adrp_page(word, elf_vaddr);
		} else if (a64_is_add_immediate(word) || size) {
			uint64_t address = base + offset * MAX(size, 1U);
			*result = base && !size ? address : 0;
			if (base)
				r = vec_push(out, (struct reference){ REFERENCE_ADDRESS, size,
								      address });
		}
	}
	return r;
}

bool code_find_next_call(struct cursor *code, int64_t *ret)
{
	while (code->left >= 4) {
		uint32_t word = cursor_le32(code);
		*ret = decode_branch_offset(word) - 4;
		if (IS_CALL(word))
			return true;
	}
	return false;
}
