#include "bpf/abi/aarch64/decode.h"
#include "bpf/abi/aarch64/registers.h"
#include "recorder/examiner/runtimes/beam/cpu.h"

#define MOV_CONTEXT_REDS 0x5281f400 // mov wN, #4000
#define STORE_FCALLS 0xb9007000	    // str wN, [xM, #112]
#define FIRST_CALLEE_SAVED 19
#define STORE_DISTANCE_MAX 4 // in instructions after the mov

// For an add or a load of `address`, which is relative to a page. Returns the
// variable that the result points to, or 0.
static uint64_t analyze_page_access(struct entry_analysis *analysis, uint64_t address,
				    unsigned load_bytes, const struct offset_table *got)
{
	if (load_bytes == 8 && address - got->elf_vaddr < got->entries.left) {
		struct cursor entry = cursor_at(got->entries, address - got->elf_vaddr);
		address = cursor_le64(&entry);
		load_bytes = 0;
	}
	if (address)
		entry_analysis_add_variable(analysis, address, load_bytes);
	if (load_bytes == 4 && !analysis->index)
		analysis->index = address;
	return load_bytes ? 0 : address;
}

static void analyze_shift(struct entry_analysis *analysis, uint32_t code)
{
	if (A64_MATCHES(code, 0xffc00000, 0xd3400000)) // lsl, ubfiz
		analysis->shift_mask |= 1ULL << (-A64_FIELD(code, 16, 6) & 63);
	if (A64_MATCHES(code, 0xffe00000, 0x8b000000)) // add: shifted register
		analysis->shift_mask |= 1ULL << A64_FIELD(code, 10, 6);
}

struct entry_analysis beam_analyze_entry(struct cursor code, uint64_t elf_vaddr,
					 const struct offset_table *got)
{
	struct entry_analysis analysis = {};
	uint64_t pages[32] = {}; // results of adrp
	for (int i = 0; i < ENTRY_INSTRUCTIONS_MAX && code.left >= 4; i++, elf_vaddr += 4) {
		uint32_t word = cursor_le32(&code);
		if (a64_is_call(word) || a64_is_jump(word) || a64_is_indirect_jump(word))
			break;
		analyze_shift(&analysis, word);
		if (a64_is_adrp(word))
			pages[A64_RD(word)] = a64_get_adrp_page(word, elf_vaddr);
		unsigned load_bytes = a64_get_load_bytes(word);
		if (!load_bytes && !a64_is_add_immediate(word))
			continue;

		uint64_t offset = A64_FIELD(word, 10, 12) * MAX(load_bytes, 1U);
		uint64_t page = pages[A64_RN(word)];
		if (!page && offset < 64)
			analysis.offset_mask |= 1ULL << offset;
		if (!page && !offset && load_bytes == 4 && !analysis.index)
			analysis.index = analysis.pointers[A64_RN(word)];
		analysis.pointers[A64_RD(word)] =
			page ? analyze_page_access(&analysis, page + offset, load_bytes, got) : 0;
		pages[A64_RD(word)] = 0;
	}
	return analysis;
}

// A constant in a callee-saved register may have been hoisted out of the loop.
bool beam_is_dirty_loop(struct cursor code)
{
	uint64_t last_indexes[32] = {}; // of the instructions at which a register can have the
					// constant
	for (uint64_t index = 1; code.left >= 4; index++) {
		uint32_t word = cursor_le32(&code), reg = A64_RD(word);
		if (A64_MATCHES(word, 0xffffffe0, MOV_CONTEXT_REDS))
			last_indexes[reg] =
				reg >= FIRST_CALLEE_SAVED ? UINT64_MAX : index + STORE_DISTANCE_MAX;
		if (A64_MATCHES(word, 0xfffffc00, STORE_FCALLS) && A64_RN(word) != REG_SP &&
		    index <= last_indexes[reg])
			return true;
	}
	return false;
}
