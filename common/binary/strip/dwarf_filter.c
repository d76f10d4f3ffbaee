#include "common/binary/strip/dwarf_filter.h"

#include "common/binary/elf/decompress.h"

#define TABLE_BYTES_MAX (256 * MIB)
#define ABBREV_CODE_MAX (1u << 18)
#define STEPS_MAX (1u << 22)
#define INDEX_COLUMNS_MAX 16
#define INVALID_BYTE 0xff // never ends a LEB128 number or a string

#define DW_AT_sibling 0x01
#define DW_AT_import 0x18
#define DW_AT_str_offsets_base 0x72
#define DW_LNCT_MD5 5 // the last standard content type; embedded source is an extension

enum {
	DW_SECT_INFO = 1,
	DW_SECT_ABBREV = 3,
	DW_SECT_STR_OFFSETS = 6,
};

// The offsets of one unit's contributions to the sections of a .dwp file.
struct package_unit {
	uint64_t info_off, abbrev_off, str_offsets_off;
};

struct filter_step {
	struct form form;
	bool is_retained, is_str_offsets_base;
};

struct filter_abbrev {
	uint32_t first_step, step_count;
	bool is_defined;
};

static bool is_code_tag(uint64_t tag)
{
	switch (tag) {
	case 0x0b: // lexical_block
	case 0x11: // compile_unit
	case 0x1d: // inlined_subroutine
	case 0x25: // catch_block
	case 0x2e: // subprogram
	case 0x32: // try_block
	case 0x3c: // partial_unit
	case 0x4a: // skeleton_unit
		return true;
	}
	return false;
}

static bool is_retained_attribute(uint64_t tag, uint64_t attribute)
{
	switch (attribute) {
	case DW_AT_sibling:
	case DW_AT_import:
		return true;
	case 0x03:		// name
	case 0x10 ... 0x13:	// stmt_list, low_pc, high_pc, language
	case 0x1b:		// comp_dir
	case 0x31:		// abstract_origin
	case 0x3a ... 0x3b:	// decl_file, decl_line
	case 0x47:		// specification
	case 0x55:		// ranges
	case 0x57 ... 0x59:	// call_column, call_file, call_line
	case 0x6e:		// linkage_name
	case 0x72 ... 0x74:	// str_offsets_base, addr_base, rnglists_base
	case 0x76:		// dwo_name
	case 0x2007:		// MIPS_linkage_name
	case 0x2130 ... 0x2133: // GNU_dwo_name, GNU_dwo_id, GNU_ranges_base, GNU_addr_base
	case 0x2136:		// GNU_discriminator
		return is_code_tag(tag);
	}
	return false;
}

// Every cursor in this file is over a writable buffer.
static void fill_bytes(struct cursor c, uint8_t value)
{
	if (c.left)
		memset((uint8_t *)c.pos, value, c.left);
}

// Overwrites `value` with another of the same encoding and size.
static void erase_value(struct cursor value, uint8_t encoding)
{
	if (encoding == ENCODING_STRING) {
		fill_bytes(cursor_split(&value, value.left - 1), '?');
	} else if (encoding == ENCODING_ULEB || encoding == ENCODING_SLEB) {
		fill_bytes(cursor_split(&value, value.left - 1), 0x80);
	} else if (encoding == ENCODING_BLOCK) {
		cursor_uleb(&value);
	} else if (encoding >= ENCODING_BLOCK1) {
		cursor_take(&value, 1 << (encoding - ENCODING_BLOCK1));
	}
	fill_bytes(value, 0);
}

static void mark_string(struct dwarf_filter *f, struct value v)
{
	if (v.class == VALUE_STRING_INDEX) {
		struct cursor entry =
			cursor_at(buffer_cursor(&f->str_offsets),
				  f->str_offsets_base + v.number * f->format.offset_size);
		v.number = read_sized_uint(&entry, f->format.offset_size);
		v.class = entry.failed ? VALUE_NONE : VALUE_STRING;
	}
	if (v.class == VALUE_STRING)
		string_marks_add(f->strings, v.number);
	else if (v.class == VALUE_LINE_STRING)
		string_marks_add(&f->line_strings, v.number);
	else if (v.class == VALUE_ALT_STRING)
		string_marks_add(f->alt_strings, v.number);
}

// Zeroes `size` bytes. The common sizes take one store instead of a call.
static _always_inline_ void erase_fixed_value(const uint8_t *value, size_t size)
{
	if (size == 1)
		memset((uint8_t *)value, 0, 1);
	else if (size == 4)
		memset((uint8_t *)value, 0, 4);
	else
		memset((uint8_t *)value, 0, size);
}

static _always_inline_ void filter_value(struct dwarf_filter *f, struct cursor *c,
					 struct filter_step step)
{
	// Most values have a fixed size and need no decoding.
	if (step.form.encoding <= ENCODING_FIXED_MAX &&
	    (!step.is_retained || step.form.class < VALUE_STRING)) {
		const uint8_t *value = cursor_take(c, step.form.encoding);
		if (value && !step.is_retained)
			erase_fixed_value(value, step.form.encoding);
		return;
	}
	if (step.form.encoding == ENCODING_INDIRECT)
		step.form = form_lookup(cursor_uleb(c), f->format);
	if (step.form.encoding == ENCODING_INDIRECT)
		cursor_fail(c);
	const uint8_t *start = c->pos;
	struct value v = form_read_value(c, step.form, f->format, 0);
	if (c->failed)
		return;
	if (!step.is_retained)
		erase_value(cursor_of(start, c->pos - start), step.form.encoding);
	else if (v.class >= VALUE_STRING)
		mark_string(f, v);
}

// Returns the form of the next attribute specification, or 0 at the end of the list.
// *ret_implicit covers the value of DW_FORM_implicit_const.
static uint64_t take_specification(struct cursor *c, uint64_t *ret_attribute,
				   struct cursor *ret_implicit)
{
	*ret_attribute = cursor_uleb(c);
	uint64_t form = cursor_uleb(c);
	*ret_implicit = *c;
	if (form == DW_FORM_implicit_const)
		cursor_uleb(c);
	ret_implicit->left -= c->left;
	return c->failed ? 0 : form;
}

void dwarf_filter_abbreviations(struct buffer *section)
{
	for (struct cursor c = buffer_cursor(section), implicit; c.left;) {
		if (!cursor_uleb(&c)) // the end of a table
			continue;
		uint64_t tag = cursor_uleb(&c), attribute;
		cursor_u8(&c); // whether it has children
		while (take_specification(&c, &attribute, &implicit))
			if (implicit.left && !is_retained_attribute(tag, attribute))
				erase_value(implicit, ENCODING_SLEB);
	}
}

static int compile_abbreviation(struct dwarf_filter *f, struct cursor *c, uint64_t code)
{
	while (f->abbrevs.count <= code)
		if (vec_push(&f->abbrevs, (struct filter_abbrev){}) < 0)
			return -ENOMEM;
	uint64_t tag = cursor_uleb(c), first_step = f->steps.count, attribute, form;
	cursor_u8(c); // whether it has children
	for (struct cursor implicit; (form = take_specification(c, &attribute, &implicit));) {
		struct filter_step step = { form_lookup(form, f->format),
					    is_retained_attribute(tag, attribute),
					    attribute == DW_AT_str_offsets_base };
		if (f->steps.count == STEPS_MAX)
			return -EFBIG;
		if (step.form.encoding && vec_push(&f->steps, step) < 0)
			return -ENOMEM;
	}
	f->abbrevs.items[code] =
		(struct filter_abbrev){ first_step, f->steps.count - first_step, !c->failed };
	return 0;
}

static int select_abbreviations(struct dwarf_filter *f, uint64_t offset)
{
	if (offset == f->abbrev_off &&
	    memcmp(&f->format, &f->abbrev_format, sizeof(f->format)) == 0)
		return 0;
	f->abbrev_off = offset;
	f->abbrev_format = f->format;
	f->abbrevs.count = f->steps.count = 0;

	struct cursor c = cursor_at(buffer_cursor(&f->abbrev), offset);
	uint64_t size = c.left;
	int r = 0;
	for (uint64_t code; r == 0 && (code = cursor_uleb(&c)) && code <= ABBREV_CODE_MAX;)
		r = compile_abbreviation(f, &c, code);
	uint64_t cost = size - c.left + f->abbrevs.count;
	if (cost > f->abbrev_budget)
		return -EFBIG;
	f->abbrev_budget -= cost;
	return r;
}

// Consumes an abbreviation code. Returns the steps for the DIE's attributes.
static const struct filter_step *take_steps(const struct dwarf_filter *f, struct cursor *c,
					    uint32_t *ret_count)
{
	uint64_t code = cursor_uleb(c);
	bool is_defined = code < f->abbrevs.count && f->abbrevs.items[code].is_defined;
	if (code && !is_defined)
		cursor_fail(c);
	*ret_count = is_defined ? f->abbrevs.items[code].step_count : 0;
	return *ret_count ? f->steps.items + f->abbrevs.items[code].first_step : NULL;
}

// The root DIE can use a string index before its DW_AT_str_offsets_base.
static void read_str_offsets_base(struct dwarf_filter *f, struct cursor root)
{
	uint32_t count;
	const struct filter_step *steps = take_steps(f, &root, &count);
	for (uint32_t i = 0; i < count; i++) {
		struct value v = form_read_value(&root, steps[i].form, f->format, 0);
		if (steps[i].is_str_offsets_base)
			f->str_offsets_base = v.number;
	}
}

static void filter_entries(struct dwarf_filter *f, struct cursor c)
{
	while (c.left) {
		struct cursor remainder = c;
		uint32_t count;
		const struct filter_step *steps = take_steps(f, &c, &count);
		for (uint32_t i = 0; i < count; i++)
			filter_value(f, &c, steps[i]);
		if (c.failed)
			fill_bytes(remainder, INVALID_BYTE);
	}
}

static int compare_package_units(const void *a, const void *b)
{
	return COMPARE(((const struct package_unit *)a)->info_off,
		       ((const struct package_unit *)b)->info_off);
}

// Returns NULL for a unit that the index of a .dwp file omits.
static const struct package_unit *find_package_unit(const struct dwarf_filter *f, uint64_t offset)
{
	static const struct package_unit only_unit;
	if (!f->package_units.count)
		return &only_unit;
	return bsearch(&(struct package_unit){ offset }, f->package_units.items,
		       f->package_units.count, sizeof(only_unit), compare_package_units);
}

int dwarf_filter_info_unit(struct dwarf_filter *f, uint64_t offset, struct buffer *unit)
{
	struct cursor c = buffer_cursor(unit);
	read_initial_length(&c, &f->format);
	struct cursor after_length = c;
	struct unit_header header = read_unit_header(&c, &f->format);
	const struct package_unit *bases = find_package_unit(f, offset);
	if (c.failed || !header.type) {
		fill_bytes(after_length, INVALID_BYTE);
		return 0;
	}
	if (!unit_has_entries(&header)) {
		// Erase the signature, which hashes constants too. Other readers stop at a unit
		// whose type_offset is invalid, so that remains.
		fill_bytes(cursor_split(&c, 8), 0);
		cursor_take(&c, f->format.offset_size);
	}
	if (!unit_has_entries(&header) || !bases) {
		fill_bytes(c, 0);
		return 0;
	}
	int r = select_abbreviations(f, bases->abbrev_off + header.abbrev_off);
	if (r < 0)
		return r;

	// The string offsets of a split unit directly follow their header, which DWARF 4 lacks.
	bool has_header = f->is_split && f->format.version >= 5;
	f->str_offsets_base = bases->str_offsets_off + (has_header ? 2 * f->format.offset_size : 0);
	read_str_offsets_base(f, c);
	filter_entries(f, c);
	return 0;
}

// Filters the list of directories or of files (DWARF 5, section 6.2.4).
static void filter_path_entries(struct dwarf_filter *f, struct cursor *c)
{
	struct filter_step columns[UINT8_MAX];
	size_t column_count = 0;
	for (uint8_t remaining = cursor_u8(c); remaining; remaining--) {
		bool is_retained = cursor_uleb(c) <= DW_LNCT_MD5;
		struct form form = form_lookup(cursor_uleb(c), f->format);
		if (form.encoding)
			columns[column_count++] = (struct filter_step){ form, is_retained };
	}
	for (uint64_t count = cursor_uleb(c); count && column_count && !c->failed; count--)
		for (size_t i = 0; i < column_count; i++)
			filter_value(f, c, columns[i]);
}

int dwarf_filter_line_table(struct dwarf_filter *f, uint64_t offset, struct buffer *unit)
{
	struct cursor c = buffer_cursor(unit);
	read_initial_length(&c, &f->format);
	struct cursor after_length = c;
	uint16_t version = cursor_le16(&c);
	if (version >= 2 && version < 5) // these contain only paths and lines
		return 0;
	f->format.version = version;
	f->format.address_size = cursor_u8(&c) == 4 ? 4 : 8;
	// The segment selector size, header_length, and five 1-byte parameters.
	cursor_take(&c, 1 + f->format.offset_size + 5);
	cursor_take(&c, cursor_u8(&c) - 1); // the operand counts
	filter_path_entries(f, &c);
	filter_path_entries(f, &c);
	if (c.failed || version != 5)
		fill_bytes(after_length, INVALID_BYTE);
	return 0;
}

// An unreadable section is treated as empty, which erases the data that depends on it.
static int read_table(const struct elf *elf, const char *name, const char *suffix,
		      struct buffer *out)
{
	const struct elf_section *section = dwarf_find_section(elf, name, suffix);
	int r = section ? elf_read_section_decompressed(elf, section, TABLE_BYTES_MAX, out) : 0;
	return r == -EBADMSG || r == -ENOTSUP ? 0 : r;
}

// Parses .debug_cu_index (DWARF 5, section 7.3.5.3).
static int read_package_units(struct dwarf_filter *f, const struct elf *elf)
{
	_cleanup_(buffer_deinit) struct buffer index = {};
	int r = read_table(elf, "cu_index", "", &index);
	struct cursor c = cursor_at(buffer_cursor(&index), 4);
	uint64_t column_count = cursor_le32(&c), unit_count = cursor_le32(&c);
	cursor_take(&c, UINT64_C(12) * cursor_le32(&c)); // the hash table
	struct cursor columns = cursor_split(&c, 4 * column_count);
	if (!column_count || column_count > INDEX_COLUMNS_MAX)
		return r;

	for (; r == 0 && unit_count && c.left; unit_count--) {
		uint64_t offsets[DW_SECT_STR_OFFSETS + 1] = {};
		for (struct cursor column = columns; column.left;) {
			uint32_t section = cursor_le32(&column);
			offsets[section < ARRAY_SIZE(offsets) ? section : 0] = cursor_le32(&c);
		}
		r = vec_push(&f->package_units,
			     (struct package_unit){ offsets[DW_SECT_INFO], offsets[DW_SECT_ABBREV],
						    offsets[DW_SECT_STR_OFFSETS] });
	}
	vec_sort(&f->package_units, compare_package_units);
	return r;
}

// With -gsplit-dwarf=single, an object file has both kinds of sections.
const char *dwarf_get_section_suffix(const struct elf *elf)
{
	bool is_split = dwarf_find_section(elf, "info", ".dwo") &&
			(elf->type == ET_REL || !elf_has_dwarf(elf));
	return is_split ? ".dwo" : "";
}

int dwarf_filter_init(struct dwarf_filter *f, const struct elf *elf)
{
	const char *suffix = dwarf_get_section_suffix(elf);
	f->is_split = *suffix;
	f->abbrev_budget = GIB + 64 * elf->file.size; // units that share tables parse them again
	int r = string_marks_init(&f->line_strings, elf,
				  dwarf_find_section(elf, "line_str", suffix));
	r = r ?: read_table(elf, "abbrev", suffix, &f->abbrev);
	r = r ?: read_table(elf, "str_offsets", suffix, &f->str_offsets);
	return r ?: f->is_split ? read_package_units(f, elf) : 0;
}

void dwarf_filter_deinit(struct dwarf_filter *f)
{
	string_marks_deinit(&f->line_strings);
	buffer_deinit(&f->abbrev);
	buffer_deinit(&f->str_offsets);
	vec_deinit(&f->package_units);
	vec_deinit(&f->abbrevs);
	vec_deinit(&f->steps);
}
