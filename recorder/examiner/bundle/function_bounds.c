#include "recorder/examiner/bundle/function_bounds.h"

#include "common/binary/elf/decompress.h"
#include "common/sorted.h"
#include "format/function_bounds.h"
#include "recorder/examiner/unwind/cfi/entries.h"

#define CFI_BYTES_MAX (256 * MIB)

typedef VEC(uint64_t) bounds_vec; // start << 32 | size

static uint64_t get_first_code_address(const struct elf *elf)
{
	uint64_t first = UINT64_MAX;
	for (size_t i = 0; i < elf->segment_count; i++)
		if (elf->segments[i].type == PT_LOAD && (elf->segments[i].flags & PF_X))
			first = MIN(first, elf->segments[i].elf_vaddr);
	return first;
}

// An unreadable section adds nothing.
static int append_bounds(const struct elf *elf, const char *name, uint64_t base, bounds_vec *out)
{
	const struct elf_section *section = elf_find_section_by_name(elf, name);
	_cleanup_(buffer_deinit) struct buffer bytes = {};
	if (!section || elf_read_section_decompressed(elf, section, CFI_BYTES_MAX, &bytes) < 0)
		return 0;
	struct cfi_section cfi = { buffer_cursor(&bytes), section->elf_vaddr,
				   streq(name, ".eh_frame") };
	struct cie cie = {};
	struct fde fde;
	uint64_t offset = 0;
	for (int r; (r = cfi_read_entry(&cfi, &offset, &cie, &fde)) >= 0;) {
		// The linker leaves discarded functions at 0.
		if (r && fde.elf_vaddr && fde.elf_vaddr - base <= UINT32_MAX && fde.size &&
		    fde.size <= UINT32_MAX &&
		    vec_push(out, (fde.elf_vaddr - base) << 32 | fde.size) < 0)
			return -ENOMEM;
	}
	return 0;
}

int function_bounds_add(struct elf_writer *w)
{
	const struct elf *elf = w->header_template;
	struct elf_section header = { FUNCTION_BOUNDS_SECTION, SHT_PROGBITS,
				      .elf_vaddr = get_first_code_address(elf), .alignment = 1,
				      .entry_size = sizeof(struct function_bounds) };
	_cleanup_vec_ bounds_vec bounds = {};
	int r = append_bounds(elf, ".eh_frame", header.elf_vaddr, &bounds)
			?: append_bounds(elf, ".debug_frame", header.elf_vaddr, &bounds)
			?: vec_sort_by_key(&bounds);
	if (r < 0 || !bounds.count)
		return r;

	_cleanup_(buffer_deinit) struct buffer entries = {};
	vec_foreach(item, &bounds)
		buffer_le(&entries, *item >> 32 | *item << 32, sizeof(struct function_bounds));
	r = entries.failed ? -ENOMEM : elf_writer_add_bytes(w, header, &entries);
	return MIN(r, 0);
}
