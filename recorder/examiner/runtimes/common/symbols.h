// Dynamic relocations and GOT slots of the symbols of a runtime.
#pragma once

#include "recorder/examiner/symbols/runtime_symbols.h"

struct runtime_relocation {
	uint64_t elf_vaddr, addend;
	uint32_t type;
	uint32_t name; // st_name of the relocation's symbol
};

typedef void (*relocation_visitor)(void *context, const struct runtime_relocation *relocation);

// Calls `visit` for each dynamic relocation of a 64-bit file.
int runtime_relocations_visit(const struct elf *elf, relocation_visitor visit, void *context);

// Sets ret[i] to the address of the GOT slot through which the file accesses variables[i], or to 0
// if it has none. A copy relocation can move a library's variable into the executable, and then
// only the GOT slot has its address.
int runtime_symbols_find_got_slots(const struct elf *elf, const struct elf_symbol *variables,
				   size_t count, uint64_t *ret);
