// The debug sections of one file, their units, and the units' debugging information entries (DIEs).
//
// No pointer into a section is retained: all data is read by offset through the section windows.
#pragma once

#include "common/binary/dwarf/header.h"
#include "uploader/symbolizer/sources/dwarf/abbrev.h"

enum debug_section {
	DEBUG_INFO,
	DEBUG_ABBREV,
	DEBUG_LINE,
	DEBUG_STR,
	DEBUG_LINE_STR,
	DEBUG_STR_OFFSETS,
	DEBUG_ADDR,
	DEBUG_RANGES,
	DEBUG_RNGLISTS,
	DEBUG_CU_INDEX,
	DEBUG_SECTION_COUNT,
};

// A unit or line table up to this size is loaded entirely while it is read.
#define UNIT_LOAD_MAX SECTION_VIEW_MAX

struct unit {
	uint64_t offset, end, root_off; // in .debug_info
	struct dwarf_file *file;
	struct dwarf_file *program; // has .debug_addr and .debug_ranges; differs for a split unit
	uint64_t abbrev_off, base_address, addr_base, str_offsets_base, ranges_base, dwo_id;
	struct dwarf_format format;
	bool is_split;
	bool is_unreadable; // unsupported version or unit type
};

struct dwarf_file {
	struct section sections[DEBUG_SECTION_COUNT];
	struct abbrevs abbrevs; // of the unit last entered
	VEC(struct unit) units; // those read so far, in file order
	struct dwarf_file *alt; // the supplementary file, if one was found
	uint64_t step_budget;	// bounds the time spent on malicious data
};

struct die {
	uint8_t kind; // DIE_UNDEFINED: the end of a list of siblings
	bool has_children, has_code;
	uint64_t next_off, sibling_off; // `sibling_off` is 0 if unknown
	uint8_t classes[AT_COUNT];
	uint64_t numbers[AT_COUNT];
};

void dwarf_file_init(struct dwarf_file *f, const struct elf *elf, const char *suffix);
void dwarf_file_deinit(struct dwarf_file *f);

// These begin and end a batch of `address_count` addresses. Ending one returns the first section
// error.
void dwarf_file_begin_batch(struct dwarf_file *f, size_t address_count);
int dwarf_file_end_batch(struct dwarf_file *f);
size_t dwarf_file_get_memory_usage(const struct dwarf_file *f);

// Charges `steps` to the batch's budget. Returns false once it is exhausted.
static inline bool dwarf_file_charge_steps(struct dwarf_file *f, uint64_t steps)
{
	f->step_budget -= MIN(steps, f->step_budget);
	return f->step_budget;
}

// Reads a unit's header and root DIE. `abbrev_base` is nonzero only for units in a .dwp file.
int unit_read(struct dwarf_file *f, uint64_t offset, uint64_t abbrev_base, struct unit *ret,
	      struct die *ret_root);

// Appends the next unit to `units`, which may be reallocated. Returns 1, or 0 at the end of the
// section.
int dwarf_file_next_unit(struct dwarf_file *f, struct die *ret_root);

// Selects the abbreviations of `u`. Its DIEs are readable until another unit of the same file is
// read or entered.
static inline void unit_enter(const struct unit *u)
{
	abbrevs_select(&u->file->abbrevs, u->abbrev_off, u->format);
}

// Loads all of `u` into the section window if it is small enough. Returns whether it did.
bool unit_load(const struct unit *u);

int die_read(const struct unit *u, uint64_t offset, struct die *ret);

// Like die_read(), but skips the attributes of most DIEs without code, and those of inlined
// subroutines unless `include_inlined` is set.
static inline int die_read_partial(const struct unit *u, uint64_t offset, bool include_inlined,
				   struct die *ret)
{
	const struct abbrevs *abbrevs = &u->file->abbrevs;
	struct cursor c = section_view(&u->file->sections[DEBUG_INFO], offset, 1);
	size_t size = c.left;
	uint64_t code = cursor_uleb(&c);
	if (c.failed || code >= abbrevs->by_code.count)
		return die_read(u, offset, ret);
	const struct abbrev *a = &abbrevs->by_code.items[code];
	bool needs_attributes = a->has_code && (include_inlined || a->kind == DIE_SUBPROGRAM);
	if (code && (!a->is_fixed || needs_attributes || a->size > c.left))
		return die_read(u, offset, ret);

	ret->kind = a->kind;
	ret->has_children = a->has_children;
	ret->has_code = false;
	ret->next_off = offset + (size - c.left) + a->size;
	c = cursor_at(c, a->sibling_attr_off);
	ret->sibling_off = a->has_sibling ? u->offset + cursor_le32(&c) : 0;
	return 0;
}

static inline struct value die_get_value(const struct die *die, enum attribute attribute)
{
	uint8_t class = die->classes[attribute];
	return (struct value){ class ? die->numbers[attribute] : 0, class };
}

static inline uint64_t die_get_number(const struct die *die, enum attribute attribute)
{
	return die->classes[attribute] == VALUE_NUMBER ? die->numbers[attribute] : 0;
}

// Reads entry `index` of a table of `size`-byte integers at offset `base`.
int section_read_table_entry(struct section *s, uint64_t base, uint64_t index, uint8_t size,
			     uint64_t *ret);

int unit_resolve_address(const struct unit *u, struct value v, uint64_t *ret);

// The location of a string. `section` is NULL if there is no string, or if its file was not found.
struct string_location {
	uint64_t offset;
	struct section *section;
};

// `source_section` is the section that the value was read from.
int unit_locate_string(const struct unit *u, struct value v, enum debug_section source_section,
		       struct string_location *ret);

// Appends the string to `out`, followed by a NUL that `out->size` does not count.
int unit_append_string(const struct unit *u, struct value v, enum debug_section source_section,
		       struct buffer *out);
