#include "recorder/examiner/runtimes/common/ranges.h"

#include "recorder/examiner/unwind/cfi/entries.h"

#define LOOP_BYTES_MAX MIB
#define COLD_JUMPS_MIN 16

static struct function_range make_range(const struct table *t, uint64_t elf_vaddr, uint64_t size)
{
	return (struct function_range){ table_get_mapping_offset(t, elf_vaddr), size };
}

struct jump_targets {
	uint64_t *items;
	size_t count, capacity;
};

// Collects the targets of x86 rel32 jumps that leave `loop`. The scan does not decode instructions,
// so it also yields false positives with arbitrary targets.
static int find_jump_targets(const struct elf *elf, const struct elf_symbol *loop,
			     struct jump_targets *out)
{
	size_t size = MIN(loop->size, LOOP_BYTES_MAX);
	_cleanup_free_ uint8_t *code = malloc(size + 1);
	int r = code ? elf_read_vaddr(elf, loop->elf_vaddr, size, code) : -ENOMEM;
	for (size_t offset = 2; r == 0 && offset + 4 <= size; offset++) {
		struct cursor c = cursor_of(code + offset, 4);
		uint64_t target = offset + 4 + (int32_t)cursor_le32(&c);
		bool is_jump = code[offset - 1] == 0xe9 ||
			       (code[offset - 2] == 0x0f && code[offset - 1] >> 4 == 8);
		if (is_jump && target >= size)
			r = vec_push(out, loop->elf_vaddr + target);
	}
	return r;
}

// GCC splits a function's unlikely paths into a .cold function, which has its own FDE but no
// exported symbol. It is the FDE whose interior receives the most jumps from `loop`.
static int find_cold_part(const struct table *t, const struct elf_symbol *loop,
			  struct function_range *ret)
{
	const struct elf_section *section = elf_find_section_by_name(t->elf, ".eh_frame");
	if (!section || t->elf->machine != EM_X86_64)
		return 0;
	_cleanup_(buffer_deinit) struct buffer bytes = {};
	struct jump_targets targets = {};
	int r = elf_read_section(t->elf, section, &bytes)
			?: find_jump_targets(t->elf, loop, &targets);

	struct cfi_section entries = { buffer_cursor(&bytes), section->elf_vaddr, true };
	struct cie cie = {};
	struct fde fde;
	size_t max_jump_count = COLD_JUMPS_MIN;
	for (uint64_t next = 0; r >= 0;) {
		r = cfi_read_entry(&entries, &next, &cie, &fde);
		size_t count = 0;
		// Jumps have distinct targets, so a small FDE cannot exceed `max_jump_count`.
		for (size_t i = 0; r > 0 && fde.size > 4 * max_jump_count && i < targets.count; i++)
			count += targets.items[i] - fde.elf_vaddr - 1 < fde.size - 1;
		if (count > max_jump_count) {
			max_jump_count = count;
			*ret = make_range(t, fde.elf_vaddr, fde.size);
		}
	}
	vec_deinit(&targets);
	return r == -ENOMEM ? r : 0;
}

struct function_range get_symbol_range(const struct table *t, const struct elf_symbol *symbol)
{
	return make_range(t, symbol->elf_vaddr, symbol->size);
}

int find_interpreter_loop_ranges(const struct table *t, const struct elf_symbol *loop,
				 struct function_range ret[2])
{
	ret[0] = get_symbol_range(t, loop);
	ret[1] = (struct function_range){};
	return find_cold_part(t, loop, &ret[1]);
}
