#include "uploader/symbolizer/sources/dwarf/unit.h"

#define UNITS_MAX (1u << 19)
#define UNIT_HEADER_MAX 40
#define DIE_SIZE_MAX (16 * MIB)
#define PADDING_MAX 8

void dwarf_file_init(struct dwarf_file *f, const struct elf *elf, const char *suffix)
{
	static const char *const names[DEBUG_SECTION_COUNT] = {
		"info",	       "abbrev", "line",   "str",      "line_str",
		"str_offsets", "addr",	 "ranges", "rnglists", "cu_index",
	};
	*f = (struct dwarf_file){};
	for (size_t i = 0; i < DEBUG_SECTION_COUNT; i++)
		section_init(&f->sections[i], elf,
			     dwarf_find_section(elf, names[i], i == DEBUG_CU_INDEX ? "" : suffix));
	dwarf_file_begin_batch(f, 0);
}

void dwarf_file_deinit(struct dwarf_file *f)
{
	for (size_t i = 0; i < DEBUG_SECTION_COUNT; i++)
		section_deinit(&f->sections[i]);
	abbrevs_deinit(&f->abbrevs);
	vec_deinit(&f->units);
}

// A step is an address, a range or a table byte that malicious data could make the reader process
// repeatedly. Real files need a few per address, and fewer in total than they have bytes of DIEs.
void dwarf_file_begin_batch(struct dwarf_file *f, size_t address_count)
{
	f->step_budget = 16 * MIB + 16 * KIB * address_count;
	for (size_t i = 0; i < DEBUG_SECTION_COUNT; i++)
		f->step_budget += 256 * f->sections[i].stored.bytes.size;
}

int dwarf_file_end_batch(struct dwarf_file *f)
{
	int r = 0;
	for (size_t i = 0; i < DEBUG_SECTION_COUNT; i++) {
		section_release_memory(&f->sections[i]);
		r = r ?: f->sections[i].error;
	}
	return r;
}

size_t dwarf_file_get_memory_usage(const struct dwarf_file *f)
{
	size_t total = f->units.count * sizeof(*f->units.items);
	for (size_t i = 0; i < DEBUG_SECTION_COUNT; i++)
		total += section_get_memory_usage(&f->sections[i]);
	return total;
}

static int compile_abbrev(struct dwarf_file *f, uint64_t code)
{
	struct abbrevs *t = &f->abbrevs;
	uint64_t before = t->next_off + t->by_code.count;
	int r = abbrevs_compile(t, &f->sections[DEBUG_ABBREV], code);
	return dwarf_file_charge_steps(f, t->next_off + t->by_code.count - before) ? r : -ETIME;
}

// -EAGAIN: the DIE extends beyond `c`.
static int decode_die(const struct unit *u, uint64_t offset, struct cursor c, struct die *ret)
{
	const struct abbrevs *t = &u->file->abbrevs;
	uint64_t end_off = offset + c.left, code = cursor_uleb(&c);
	if (code && (code >= t->by_code.count || !t->by_code.items[code].kind)) {
		int r = compile_abbrev(u->file, code);
		if (r < 0)
			return r;
	}
	struct abbrev a = code ? t->by_code.items[code] : (struct abbrev){};
	ret->kind = a.kind;
	ret->has_children = a.has_children;
	ret->has_code = a.has_code;
	memset(ret->classes, VALUE_NONE, sizeof(ret->classes));
	for (size_t i = 0; i < a.step_count; i++) {
		struct abbrev_step step = t->steps.items[a.first_step + i];
		cursor_take(&c, step.skip);
		struct value v = form_read_value(&c, step.form, u->format, end_off);
		ret->classes[step.attribute] = v.class;
		ret->numbers[step.attribute] = v.number + step.implicit;
	}
	cursor_take(&c, a.trailing_skip);
	ret->next_off = end_off - c.left;
	ret->sibling_off = ret->classes[AT_SIBLING] == VALUE_UNIT_REFERENCE
				   ? u->offset + ret->numbers[AT_SIBLING]
				   : 0;
	return c.failed ? -EAGAIN : 0;
}

int die_read(const struct unit *u, uint64_t offset, struct die *ret)
{
	if (offset < u->root_off || offset >= u->end)
		return -EBADMSG;
	for (uint64_t required = 1;;) {
		struct cursor c = section_view(&u->file->sections[DEBUG_INFO], offset, required);
		c.left = MIN(c.left, u->end - offset);
		int r = decode_die(u, offset, c, ret);
		if (r != -EAGAIN)
			return r;
		if (c.failed || c.left == u->end - offset || c.left >= DIE_SIZE_MAX)
			return -EBADMSG;
		required = MIN(2 * c.left + KIB, MIN(u->end - offset, DIE_SIZE_MAX));
	}
}

int unit_read(struct dwarf_file *f, uint64_t offset, uint64_t abbrev_base, struct unit *ret,
	      struct die *ret_root)
{
	struct section *info = &f->sections[DEBUG_INFO];
	struct cursor c = section_view(info, offset, UNIT_HEADER_MAX);
	uint64_t view_end = offset + c.left;
	*ret = (struct unit){
		.offset = offset, .file = f, .program = f, .abbrev_off = abbrev_base
	};
	uint64_t length = read_initial_length(&c, &ret->format);
	if (c.failed || !length || length > info->size - (view_end - c.left))
		return -EBADMSG;
	ret->root_off = ret->end = view_end - c.left + length;

	struct unit_header header = read_unit_header(&c, &ret->format);
	ret->abbrev_off += header.abbrev_off;
	ret->dwo_id = header.dwo_id;
	*ret_root = (struct die){};
	ret->is_unreadable = !header.type;
	if (c.failed || !unit_has_entries(&header))
		return c.failed ? -EBADMSG : 0;
	ret->root_off = view_end - c.left;
	if (ret->root_off == ret->end)
		return 0;

	unit_enter(ret);
	int r = die_read(ret, ret->root_off, ret_root);
	if (r < 0)
		return r;
	ret->dwo_id = ret->dwo_id ?: die_get_number(ret_root, AT_DWO_ID);
	ret->addr_base = die_get_number(ret_root, AT_ADDR_BASE);
	ret->str_offsets_base = die_get_number(ret_root, AT_STR_OFFSETS_BASE);
	ret->ranges_base = die_get_number(ret_root, AT_RNGLISTS_BASE);
	// A split unit has no .debug_addr: it inherits the base address of its skeleton.
	if (!ret_root->classes[AT_LOW_PC] || (ret->dwo_id && !f->sections[DEBUG_ADDR].size))
		return 0;
	return unit_resolve_address(ret, die_get_value(ret_root, AT_LOW_PC), &ret->base_address);
}

int dwarf_file_next_unit(struct dwarf_file *f, struct die *ret_root)
{
	uint64_t offset = f->units.count ? f->units.items[f->units.count - 1].end : 0;
	if (offset + (offset ? PADDING_MAX : 0) >= f->sections[DEBUG_INFO].size)
		return 0;
	if (f->units.count == UNITS_MAX)
		return -EFBIG;
	struct unit u;
	return unit_read(f, offset, 0, &u, ret_root) ?: vec_push(&f->units, u) ?: 1;
}

bool unit_load(const struct unit *u)
{
	return u->end - u->offset <= UNIT_LOAD_MAX &&
	       !section_view(&u->file->sections[DEBUG_INFO], u->offset, u->end - u->offset).failed;
}

int section_read_table_entry(struct section *s, uint64_t base, uint64_t index, uint8_t size,
			     uint64_t *ret)
{
	struct cursor c = section_view(s, base + index * size, size);
	*ret = read_sized_uint(&c, size);
	return c.failed ? -EBADMSG : 0;
}

int unit_resolve_address(const struct unit *u, struct value v, uint64_t *ret)
{
	if (v.class == VALUE_ADDRESS_INDEX)
		return section_read_table_entry(&u->program->sections[DEBUG_ADDR], u->addr_base,
						v.number, u->format.address_size, ret);
	*ret = v.number;
	return 0;
}

int unit_locate_string(const struct unit *u, struct value v, enum debug_section source_section,
		       struct string_location *ret)
{
	struct section *sections = u->file->sections;
	*ret = (struct string_location){ v.number };
	switch (v.class) {
	case VALUE_INLINE_STRING:
		ret->section = &sections[source_section];
		break;
	case VALUE_STRING:
		ret->section = &sections[DEBUG_STR];
		break;
	case VALUE_LINE_STRING:
		ret->section = &sections[DEBUG_LINE_STR];
		break;
	case VALUE_ALT_STRING:
		ret->section = u->file->alt ? &u->file->alt->sections[DEBUG_STR] : NULL;
		break;
	case VALUE_STRING_INDEX:
		ret->section = &sections[DEBUG_STR];
		return section_read_table_entry(&sections[DEBUG_STR_OFFSETS], u->str_offsets_base,
						v.number, u->format.offset_size, &ret->offset);
	}
	return 0;
}

int unit_append_string(const struct unit *u, struct value v, enum debug_section source_section,
		       struct buffer *out)
{
	struct string_location location;
	int r = unit_locate_string(u, v, source_section, &location);
	size_t size = 0;
	const char *text = location.section
				   ? section_read_string(location.section, location.offset, &size)
				   : "";
	if (r < 0 || !text)
		return -EBADMSG;
	buffer_append(out, text, size + 1);
	if (out->failed)
		return -ENOMEM;
	out->size--;
	return 0;
}
