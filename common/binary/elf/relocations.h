// Applies dynamic relocations as the loader would for a position-independent file with a load bias
// of 0. Some linkers leave the relocation targets zeroed in the file.
#pragma once

#include "common/binary/elf/elf.h"

// A zero-initialized struct applies no relocations.
struct elf_relocations {
	const struct elf *elf;
	struct buffer entries;
	uint64_t symbols_vaddr;
};

int elf_relocations_init(struct elf_relocations *r, const struct elf *elf);
void elf_relocations_deinit(struct elf_relocations *r);

// Relocates `bytes`, a copy of the `size` bytes at `elf_vaddr`.
void elf_relocations_apply(const struct elf_relocations *r, uint64_t elf_vaddr, uint8_t *bytes,
			   size_t size);
