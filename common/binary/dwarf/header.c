#include "common/binary/dwarf/header.h"

const struct elf_section *dwarf_find_section(const struct elf *elf, const char *name,
					     const char *suffix)
{
	// Searches backward: in a .dwo file, GCC emits a separate section for each type unit before
	// that of the compile unit.
	for (size_t i = elf->section_count; i-- > 0;) {
		const struct elf_section *s = &elf->sections[i];
		const char *tail =
			skip_prefix(s->name, ".debug_") ?: skip_prefix(s->name, ".zdebug_");
		tail = tail ? skip_prefix(tail, name) : NULL;
		if (tail && streq(tail, suffix) && s->type != SHT_NOBITS && s->size)
			return s;
	}
	return NULL;
}

struct unit_header read_unit_header(struct cursor *c, struct dwarf_format *format)
{
	uint16_t version = cursor_le16(c);
	if (version < 2 || version > 5)
		return (struct unit_header){};
	format->version = version;
	struct unit_header h = { version == 5 ? cursor_u8(c) : DW_UT_compile };
	if (version == 5)
		format->address_size = cursor_u8(c);
	h.abbrev_off = read_sized_uint(c, format->offset_size);
	if (version < 5)
		format->address_size = cursor_u8(c);
	if (h.type == DW_UT_skeleton || h.type == DW_UT_split_compile)
		h.dwo_id = cursor_le64(c);
	bool has_valid_address_size = format->address_size == 4 || format->address_size == 8;
	return has_valid_address_size && h.type <= DW_UT_split_type ? h : (struct unit_header){};
}
