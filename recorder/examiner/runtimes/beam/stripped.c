#include "recorder/examiner/runtimes/beam/stripped.h"

#include "common/binary/elf/relocations.h"
#include "recorder/examiner/runtimes/beam/cpu.h"
#include "recorder/examiner/unwind/cfi/entries.h"

// find_range() and the functions that inline it start by reading r[the_active_code_index]. That
// element has 32 bytes: the count of its 16-byte ranges is at offset 8, and the range to try first
// at offset 24.
static bool is_range_search(const struct entry_analysis *analysis)
{
	uint64_t shift_mask = 1 << 5 | 1 << 4, offset_mask = 1 << 8 | 1 << 24;
	return analysis->variable_count == 2 && analysis->index &&
	       (analysis->shift_mask & shift_mask) == shift_mask &&
	       (analysis->offset_mask & offset_mask) == offset_mask;
}

// Sets *address to `value`. Returns false if an earlier function yielded a different value.
static bool set_consistent(uint64_t *address, uint64_t value)
{
	bool is_consistent = !*address || *address == value;
	*address = value;
	return is_consistent;
}

static bool search_function(struct cursor code, uint64_t elf_vaddr, const struct offset_table *got,
			    struct beam_addresses *addresses)
{
	if (beam_is_dirty_loop(code)) {
		addresses->dirty_main.size = code.left;
		return set_consistent(&addresses->dirty_main.elf_vaddr, elf_vaddr);
	}
	struct entry_analysis analysis = beam_analyze_entry(code, elf_vaddr, got);
	return !is_range_search(&analysis) ||
	       (set_consistent(&addresses->code_index, analysis.index) &&
		set_consistent(&addresses->ranges,
			       analysis.variables[analysis.variables[0] == analysis.index]));
}

static struct cursor get_code(const struct buffer *text, uint64_t offset, uint64_t size)
{
	struct cursor rest = cursor_at(buffer_cursor(text), offset);
	return cursor_split(&rest, size);
}

// `ret` refers to the contents of `storage`.
static int read_offset_table(const struct elf *elf, struct buffer *storage,
			     struct offset_table *ret)
{
	const struct elf_section *section = elf_find_section_by_name(elf, ".got");
	if (!section)
		return 0;
	_cleanup_(elf_relocations_deinit) struct elf_relocations relocations = {};
	int r = elf_read_section(elf, section, storage) ?: elf_relocations_init(&relocations, elf);
	if (r < 0)
		return r;
	elf_relocations_apply(&relocations, section->elf_vaddr, storage->data, storage->size);
	*ret = (struct offset_table){ buffer_cursor(storage), section->elf_vaddr };
	return 0;
}

int beam_search_code(const struct elf *elf, const struct elf_symbol *atom_reader,
		     struct beam_addresses *ret)
{
	*ret = (struct beam_addresses){};
	const struct elf_section *text = elf_find_section_by_name(elf, ".text");
	const struct elf_section *eh_frame = elf_find_section_by_name(elf, ".eh_frame");
	if (!text || !eh_frame)
		return 0;
	_cleanup_(buffer_deinit) struct buffer code = {}, bytes = {}, got_bytes = {};
	struct offset_table got = {};
	int r = elf_read_section(elf, text, &code) ?: elf_read_section(elf, eh_frame, &bytes) ?: read_offset_table(elf, &got_bytes, &got);

	struct cfi_section entries = { buffer_cursor(&bytes), eh_frame->elf_vaddr, true };
	struct cie cie = {};
	struct fde f;
	for (uint64_t next = 0; r >= 0;) {
		r = cfi_read_entry(&entries, &next, &cie, &f);
		if (r > 0 &&
		    !search_function(get_code(&code, f.elf_vaddr - text->elf_vaddr, f.size),
				     f.elf_vaddr, &got, ret))
			return 0;
	}

	uint64_t elf_vaddr = atom_reader->elf_vaddr;
	struct entry_analysis analysis = beam_analyze_entry(
		get_code(&code, elf_vaddr - text->elf_vaddr, atom_reader->size), elf_vaddr, &got);
	if (analysis.variable_count)
		ret->atom_segments = analysis.variables[0] +
				     (analysis.first_is_loaded ? 0 : BEAM_ATOM_SEGMENTS_OFFSET);
	return r == -ENOMEM ? r : 0;
}
