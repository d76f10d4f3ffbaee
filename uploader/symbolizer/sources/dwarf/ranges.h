// The address ranges of a DIE.
//
// When a linker discards a function, its DWARF remains with a tombstone address of 0, 1 or all
// ones, and such a range can extend into live code. So only ranges that start in executable code
// are used.
#pragma once

#include "uploader/symbolizer/sources/dwarf/unit.h"

struct range {
	uint64_t start, end;
};

struct ranges {
	struct range *items;
	size_t count, capacity;
};

// Reads the executable sections of `elf`, sorted and merged. The PLT is excluded: no unit covers
// it, so a lookup there would read every unit.
int code_ranges_read(const struct elf *elf, struct ranges *out);
bool code_ranges_contain(const struct ranges *code, uint64_t address);

// Appends the ranges of `die` that start within `code`.
int die_read_ranges(const struct unit *u, const struct die *die, const struct ranges *code,
		    struct ranges *out);
