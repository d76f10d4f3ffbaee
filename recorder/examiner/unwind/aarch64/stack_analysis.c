// On arm64, compilers give every non-leaf function a frame record, so frame-pointer unwinding
// handles most code without rules. Rules are needed only for leaf functions and before the
// prologue.
#include "recorder/examiner/unwind/stack_analysis.h"

#include "bpf/abi/aarch64/decode.h"

#define INSTRUCTION_BYTES 4

static bool is_jump(uint32_t code)
{
	return a64_is_jump(code) || a64_is_indirect_jump(code);
}

// Whether the instruction may write the stack pointer, the frame pointer or the link register. The
// check is conservative: it has false positives.
static bool may_build_frame(uint32_t code)
{
	uint32_t first = code & 31, base = code >> 5 & 31, second = code >> 10 & 31;
	bool first_is_linkage = first == REG_FP || first == REG_LINK;
	if ((code & 0x1c000000) == 0x14000000) // branches and system instructions
		return a64_is_call(code) ||
		       ((code & 0xffe00000) == 0xd5200000 && first_is_linkage); // mrs
	if ((code & 0x0a000000) == 0x08000000) {				// loads and stores
		bool is_pair = (code & 0x38000000) == 0x28000000;
		return base == REG_SP || first_is_linkage ||
		       (is_pair && (second == REG_FP || second == REG_LINK));
	}
	// Register 31 is the stack pointer only in these, when they set no flags.
	bool can_write_sp = (code & 0x3f000000) == 0x11000000 || // add, sub: immediate
			    (code & 0x3f200000) == 0x0b200000 || // add, sub: extended register
			    (code & 0x7f800000) == 0x12000000;	 // and: immediate
	return first_is_linkage || (first == REG_SP && can_write_sp);
}

// Returns the size of `code` up to and including the first instruction that matches `predicate`, or
// 0 if none does.
static uint64_t measure_through_match(struct cursor code, bool (*predicate)(uint32_t code))
{
	for (uint64_t size = INSTRUCTION_BYTES; code.left >= INSTRUCTION_BYTES;
	     size += INSTRUCTION_BYTES)
		if (predicate(cursor_le32(&code)))
			return size;
	return 0;
}

// `code` extends from `entry` to the next entry point, and may include functions without symbols.
static void add_function(struct table *t, struct cursor code, const struct entry_point *entry)
{
	uint64_t straight_line_size = measure_through_match(code, is_jump) ?: code.left;
	uint64_t frameless_size = measure_through_match(code, may_build_frame);
	uint64_t covered_size = entry->is_root	 ? straight_line_size
				: frameless_size ? MIN(frameless_size, straight_line_size)
						 : code.left;

	struct unwind_rule rule = entry->is_root ? (struct unwind_rule){ RULE_ROOT } : RULE_AT_CALL;
	table_add_row(t, entry->elf_vaddr, &rule);
	if (covered_size < code.left)
		table_add_row(t, entry->elf_vaddr + covered_size,
			      &(struct unwind_rule){ RULE_NONE });
}

void stack_analysis_add_rows(struct table *t, struct cursor code, const struct entry_point *entries,
			     size_t entry_count, uint64_t *search_budget)
{
	uint64_t start = t->current->elf_vaddr;
	for (size_t i = 0, next; i < entry_count; i = next) {
		struct entry_point entry = entries[i];
		for (next = i; next < entry_count && entries[next].elf_vaddr == entry.elf_vaddr;
		     next++)
			entry.is_root |= entries[next].is_root;
		uint64_t end = next < entry_count ? entries[next].elf_vaddr : start + code.left;
		struct cursor function_code = cursor_at(code, entry.elf_vaddr - start);
		add_function(t, cursor_split(&function_code, end - entry.elf_vaddr), &entry);
	}
}

// Only the first PLT entry, which calls the lazy binding resolver, uses the stack: it pushes x16
// and the link register.
void stack_analysis_add_plt_rows(struct table *t, struct cursor code)
{
	const uint32_t push = 0xa9bf7bf0; // stp x16, x30, [sp, #-16]!
	struct unwind_rule rule = RULE_AT_CALL;
	for (uint64_t elf_vaddr = t->current->elf_vaddr; code.left >= INSTRUCTION_BYTES;
	     elf_vaddr += INSTRUCTION_BYTES) {
		table_add_row(t, elf_vaddr, &rule);
		uint32_t instruction = cursor_le32(&code);
		rule.cfa_off = instruction == push ? 16 : is_jump(instruction) ? 0 : rule.cfa_off;
	}
}
