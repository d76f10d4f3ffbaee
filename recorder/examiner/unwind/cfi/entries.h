// The entries of .eh_frame (LSB 5.0, section 10.6) and .debug_frame (DWARF 5, section 6.4.1).
#pragma once

#include "common/buffer.h"

struct cfi_section {
	struct cursor bytes;
	uint64_t elf_vaddr;
	bool is_eh_frame;
};

// Common Information Entry: the fields that several FDEs share.
struct cie {
	uint64_t offset_plus_one; // 0: none has been read
	uint64_t code_alignment_factor;
	int64_t data_alignment_factor;
	uint64_t return_column;
	uint8_t pointer_encoding;
	bool has_augmentation_data, is_signal_frame;
	struct cursor instructions;
};

// Frame Description Entry: the CFI of one function.
struct fde {
	uint64_t elf_vaddr, size;
	struct cursor instructions;
};

// Reads the entry at *offset and advances *offset to the next. `cie` caches the CIE across calls;
// on success it is the CIE of `ret`. Returns 1 for an FDE, 0 for a CIE or an invalid entry, and
// -ENOENT at the end of the section.
int cfi_read_entry(const struct cfi_section *s, uint64_t *offset, struct cie *cie, struct fde *ret);

// Consumes a pointer in the DW_EH_PE encoding `encoding`. An unknown encoding fails the cursor.
uint64_t cfi_take_pointer(const struct cfi_section *s, struct cursor *c, uint8_t encoding);
