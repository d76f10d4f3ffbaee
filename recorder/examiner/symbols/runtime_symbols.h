// Symbol lookup by name, which identifies a runtime regardless of its file name.
#pragma once

#include "common/binary/elf/elf.h"
#include "common/vec.h"

struct runtime_symbol {
	struct elf_symbol symbol;
	uint8_t prefix_hash;
};

// The defined symbols of one symbol table.
struct runtime_symbols {
	VEC(struct runtime_symbol) defined;
	struct buffer names;
};

// `ret` must be zero-initialized, and deinitialized whatever the result.
int runtime_symbols_read(const struct elf *elf, uint32_t table_type, struct runtime_symbols *ret);
void runtime_symbols_deinit(struct runtime_symbols *symbol_table);

static inline const char *runtime_symbol_get_name(const struct runtime_symbols *symbol_table,
						  const struct runtime_symbol *s)
{
	return (const char *)symbol_table->names.data + s->symbol.name;
}

// Sets ret[i] to the symbol names[i], or to zeros if it is not defined.
void runtime_symbols_find(const struct runtime_symbols *symbol_table, const char *const *names,
			  size_t count, struct elf_symbol *ret);

// Also looks `names` up in .symtab, and leaves ret[i] unchanged if it is not there. .symtab can be
// large, so call this only after detecting the runtime.
int runtime_local_symbols_find(const struct elf *elf, const char *const *names, size_t count,
			       struct elf_symbol *ret);
