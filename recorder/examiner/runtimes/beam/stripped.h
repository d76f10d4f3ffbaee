// Finds the variables of a stripped Erlang VM by analyzing the code that accesses them.
#pragma once

#include "common/binary/elf/elf.h"

#define BEAM_ATOM_SEGMENTS_OFFSET 120 // in erts_atom_table

// ELF addresses. 0: not found.
struct beam_addresses {
	uint64_t ranges, code_index, atom_segments;
	struct elf_symbol dirty_main;
};

// `atom_reader` is a function that accesses the atom table before any other variable.
int beam_search_code(const struct elf *elf, const struct elf_symbol *atom_reader,
		     struct beam_addresses *ret);
