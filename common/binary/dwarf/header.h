// Debug section lookup and unit header parsing (DWARF 5, section 7.5.1).
#pragma once

#include "common/binary/dwarf/form.h"
#include "common/binary/elf/elf.h"

enum {
	DW_UT_compile = 1,
	DW_UT_type,
	DW_UT_partial,
	DW_UT_skeleton,
	DW_UT_split_compile,
	DW_UT_split_type,
};

struct unit_header {
	uint8_t type; // 0: the unit cannot be read
	uint64_t abbrev_off, dwo_id;
};

// Returns the non-empty .debug_ or .zdebug_ section for `name`, such as "info", or NULL. `suffix`
// is "" or ".dwo".
const struct elf_section *dwarf_find_section(const struct elf *elf, const char *name,
					     const char *suffix);

static inline bool elf_has_dwarf(const struct elf *elf)
{
	return dwarf_find_section(elf, "info", "");
}

// Reads the fields after the initial length, and sets the version and address size of `format`.
struct unit_header read_unit_header(struct cursor *c, struct dwarf_format *format);

// Whether the unit's DIEs can describe code.
static inline bool unit_has_entries(const struct unit_header *h)
{
	return h->type && h->type != DW_UT_type && h->type != DW_UT_split_type;
}
