#include "recorder/examiner/symbols/runtime_symbols.h"

// Hashes the first two bytes of `name`, which rules out most symbols without a string comparison.
static uint8_t hash_prefix(const char *name)
{
	return name[0] ? 31 * name[0] + name[1] : 0;
}

int runtime_symbols_read(const struct elf *elf, uint32_t table_type, struct runtime_symbols *ret)
{
	const struct elf_section *table = elf_find_section_by_type(elf, table_type);
	const struct elf_section *strings = table ? elf_get_linked_section(elf, table) : NULL;
	if (!strings)
		return 0;
	_cleanup_(buffer_deinit) struct buffer symbols = {};
	int r = elf_read_section(elf, table, &symbols)
			?: elf_read_section(elf, strings, &ret->names);
	if (r < 0 || !ret->names.size)
		return r;

	ret->names.data[ret->names.size - 1] = 0;
	r = vec_reserve(&ret->defined, symbols.size / sizeof(Elf64_Sym));
	for (struct cursor c = buffer_cursor(&symbols); r == 0 && c.left;) {
		struct runtime_symbol s = { elf_parse_symbol(elf, &c) };
		if (c.failed || s.symbol.section == SHN_UNDEF || s.symbol.name >= ret->names.size)
			continue;
		s.prefix_hash = hash_prefix(runtime_symbol_get_name(ret, &s));
		r = vec_push(&ret->defined, s);
	}
	return r;
}

void runtime_symbols_deinit(struct runtime_symbols *symbol_table)
{
	vec_deinit(&symbol_table->defined);
	buffer_deinit(&symbol_table->names);
}

// Leaves ret[i] unchanged if names[i] is not defined.
static void match_names(const struct runtime_symbols *symbol_table, const char *const *names,
			size_t count, struct elf_symbol *ret)
{
	bool is_requested[256] = {};
	for (size_t i = 0; i < count; i++)
		is_requested[hash_prefix(names[i])] = true;
	vec_foreach(s, &symbol_table->defined)
		for (size_t i = 0; is_requested[s->prefix_hash] && i < count; i++)
			if (streq(runtime_symbol_get_name(symbol_table, s), names[i]))
				ret[i] = s->symbol;
}

void runtime_symbols_find(const struct runtime_symbols *symbol_table, const char *const *names,
			  size_t count, struct elf_symbol *ret)
{
	memset(ret, 0, count * sizeof(*ret));
	match_names(symbol_table, names, count, ret);
}

int runtime_local_symbols_find(const struct elf *elf, const char *const *names, size_t count,
			       struct elf_symbol *ret)
{
	_cleanup_(runtime_symbols_deinit) struct runtime_symbols symbol_table = {};
	int r = runtime_symbols_read(elf, SHT_SYMTAB, &symbol_table);
	match_names(&symbol_table, names, count, ret);
	return r;
}
