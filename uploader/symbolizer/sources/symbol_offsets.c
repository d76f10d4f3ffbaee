#include "uploader/symbolizer/sources/symbol_offsets.h"

#include "common/sorted.h"
#include "uploader/symbolizer/core/section.h"

#define SYMBOLS_MAX (8u << 20)

struct symbol {
	uint64_t start, size;
	uint32_t name;
	bool is_local, is_function;
};

struct table {
	struct section entries, names;
	VEC(struct symbol) symbols; // by address
	struct interner local_names;
	VEC(uint32_t) local_counts; // for each of `local_names`
};

static void table_deinit(struct table *t)
{
	section_deinit(&t->entries);
	section_deinit(&t->names);
	vec_deinit(&t->symbols);
	interner_deinit(&t->local_names);
	vec_deinit(&t->local_counts);
}

static int read_symbols(struct table *t, const struct elf *elf)
{
	size_t entry_size = elf->word_size == 8 ? sizeof(Elf64_Sym) : sizeof(Elf32_Sym);
	if (t->entries.size / entry_size > SYMBOLS_MAX)
		return -EFBIG;
	for (uint64_t offset = 0; offset + entry_size <= t->entries.size; offset += entry_size) {
		struct cursor c = section_view(&t->entries, offset, entry_size);
		struct elf_symbol s = elf_parse_symbol(elf, &c);
		if (c.failed)
			return -EBADMSG;
		struct symbol symbol = { s.elf_vaddr, s.size, s.name, s.binding == STB_LOCAL,
					 s.type == STT_FUNC };
		if (s.name && s.section != SHN_UNDEF && s.section < SHN_LORESERVE &&
		    (symbol.is_local || symbol.is_function) && vec_push(&t->symbols, symbol) < 0)
			return -ENOMEM;
	}
	return vec_sort_by_key(&t->symbols);
}

// Must be called for each symbol in the order of addresses.
static int format_name(struct table *t, const struct symbol *s, struct buffer *ret)
{
	size_t size;
	const char *name = section_read_string(&t->names, s->name, &size);
	if (!name)
		return -EBADMSG;
	ret->size = 0;
	buffer_append(ret, name, size);
	if (s->is_local) {
		uint32_t id;
		int added = interner_add(&t->local_names, name, size, &id);
		if (added < 0 || (added && vec_push(&t->local_counts, 0) < 0))
			return -ENOMEM;
		buffer_printf(ret, "/%u", ++t->local_counts.items[id]);
	}
	return ret->failed ? -ENOMEM : 0;
}

int symbol_offsets_lookup(const struct elf *elf, struct lookup *l)
{
	const struct elf_section *header = elf_find_section_by_type(elf, SHT_SYMTAB);
	if (!header)
		return -ENOENT;
	_cleanup_(table_deinit) struct table t = {};
	_cleanup_(buffer_deinit) struct buffer name = {};
	section_init(&t.entries, elf, header);
	section_init(&t.names, elf, elf_get_linked_section(elf, header));
	int r = read_symbols(&t, elf);
	for (size_t i = 0, next = 0; r == 0 && i < t.symbols.count && next < l->count; i++) {
		const struct symbol *s = &t.symbols.items[i];
		r = format_name(&t, s, &name);
		while (next < l->count && l->addresses[next] < s->start)
			next++;
		for (; r == 0 && s->is_function && next < l->count &&
		       l->addresses[next] - s->start < s->size;
		     next++) {
			struct source_frame frame = { lookup_add_string(l, (const char *)name.data,
									name.size),
						      .column = l->addresses[next] - s->start };
			lookup_set_result(l, next, &frame, 1);
		}
	}
	return r;
}
