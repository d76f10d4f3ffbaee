#include "uploader/symbolizer/sources/dwarf/ranges.h"

#include "common/sorted.h"

#define RANGES_MAX (4u << 20)
#define LIST_ENTRY_MAX 32

enum {
	DW_RLE_end_of_list,
	DW_RLE_base_addressx,
	DW_RLE_startx_endx,
	DW_RLE_startx_length,
	DW_RLE_offset_pair,
	DW_RLE_base_address,
	DW_RLE_start_end,
	DW_RLE_start_length,
};

int code_ranges_read(const struct elf *elf, struct ranges *out)
{
	for (size_t i = 0; i < elf->section_count; i++) {
		const struct elf_section *s = &elf->sections[i];
		if ((s->flags & SHF_EXECINSTR) && (s->flags & SHF_ALLOC) &&
		    !skip_prefix(s->name, ".plt") &&
		    vec_push(out, (struct range){ s->elf_vaddr, s->elf_vaddr + s->size }) < 0)
			return -ENOMEM;
	}
	if (vec_sort_by_key(out) < 0)
		return -ENOMEM;
	size_t merged = 0;
	for (size_t i = 0; i < out->count; i++) {
		if (merged && out->items[i].start <= out->items[merged - 1].end)
			out->items[merged - 1].end =
				MAX(out->items[merged - 1].end, out->items[i].end);
		else
			out->items[merged++] = out->items[i];
	}
	out->count = merged;
	return 0;
}

bool code_ranges_contain(const struct ranges *code, uint64_t address)
{
	size_t position = vec_upper_bound(code, address);
	return position && address < code->items[position - 1].end;
}

struct list_reader {
	const struct unit *unit;
	const struct ranges *code;
	struct ranges *out;
	uint64_t base;
	bool is_base_discarded; // the following offsets belong to discarded code
};

static int add_range(struct list_reader *l, uint64_t start, uint64_t end)
{
	if (start >= end || !code_ranges_contain(l->code, start))
		return 0;
	return l->out->count < RANGES_MAX ? vec_push(l->out, (struct range){ start, end }) : -EFBIG;
}

static int read_address(struct list_reader *l, struct cursor *c, bool is_index, uint64_t *ret)
{
	if (is_index)
		return unit_resolve_address(
			l->unit, (struct value){ cursor_uleb(c), VALUE_ADDRESS_INDEX }, ret);
	*ret = read_sized_uint(c, l->unit->format.address_size);
	return 0;
}

// The next two functions read one entry, of .debug_rnglists and of .debug_ranges. They return 1 at
// the end of the list.
static int read_rnglists_entry(struct list_reader *l, struct cursor *c)
{
	uint8_t kind = cursor_u8(c);
	bool is_index = kind <= DW_RLE_startx_length;
	uint64_t start, end;
	int r;
	switch (kind) {
	case DW_RLE_end_of_list:
		return 1;
	case DW_RLE_base_addressx:
	case DW_RLE_base_address:
		r = read_address(l, c, is_index, &l->base);
		l->is_base_discarded = !code_ranges_contain(l->code, l->base);
		return r;
	case DW_RLE_offset_pair:
		start = l->base + cursor_uleb(c);
		end = l->base + cursor_uleb(c);
		return l->is_base_discarded ? 0 : add_range(l, start, end);
	case DW_RLE_startx_endx:
	case DW_RLE_start_end:
		return read_address(l, c, is_index, &start)
			       ?: read_address(l, c, is_index, &end) ?: add_range(l, start, end);
	case DW_RLE_startx_length:
	case DW_RLE_start_length:
		return read_address(l, c, is_index, &start)
			       ?: add_range(l, start, start + cursor_uleb(c));
	}
	return -EBADMSG;
}

static int read_ranges_entry(struct list_reader *l, struct cursor *c)
{
	uint8_t size = l->unit->format.address_size;
	uint64_t start = read_sized_uint(c, size), end = read_sized_uint(c, size);
	if (!start && !end)
		return 1;
	if (start != (size == 4 ? UINT32_MAX : UINT64_MAX))
		return l->is_base_discarded ? 0 : add_range(l, l->base + start, l->base + end);
	// In .debug_ranges, compilers emit a base of 0 deliberately, so linkers use other tombstone
	// values.
	l->base = end;
	l->is_base_discarded = end && !code_ranges_contain(l->code, end);
	return 0;
}

static int read_list(struct list_reader *l, struct value v)
{
	const struct unit *u = l->unit;
	bool is_before_dwarf5 = u->format.version < 5;
	struct section *s = is_before_dwarf5 ? &u->program->sections[DEBUG_RANGES]
					     : &u->file->sections[DEBUG_RNGLISTS];
	uint64_t offset = v.number;
	int r = 0;
	if (v.class == VALUE_RANGES_INDEX)
		r = section_read_table_entry(s, u->ranges_base, v.number, u->format.offset_size,
					     &offset);
	if (v.class == VALUE_RANGES_INDEX || (is_before_dwarf5 && u->is_split))
		offset += u->ranges_base;

	while (r == 0) {
		struct cursor c = section_view(s, offset, LIST_ENTRY_MAX);
		offset += c.left;
		r = is_before_dwarf5 ? read_ranges_entry(l, &c) : read_rnglists_entry(l, &c);
		if (c.failed)
			return -EBADMSG;
		if (!dwarf_file_charge_steps(u->program, 1))
			return -ETIME;
		offset -= c.left;
	}
	return MIN(r, 0);
}

int die_read_ranges(const struct unit *u, const struct die *die, const struct ranges *code,
		    struct ranges *out)
{
	struct list_reader l = { u, code, out, u->base_address };
	if (die->classes[AT_RANGES])
		return read_list(&l, die_get_value(die, AT_RANGES));
	if (!die->classes[AT_LOW_PC] || !die->classes[AT_HIGH_PC])
		return 0;
	uint64_t start, end;
	return unit_resolve_address(u, die_get_value(die, AT_LOW_PC), &start)
		       ?: unit_resolve_address(u, die_get_value(die, AT_HIGH_PC), &end)
		       ?: add_range(&l, start, die->classes[AT_HIGH_PC] == VALUE_NUMBER ? start + end : end);
}
