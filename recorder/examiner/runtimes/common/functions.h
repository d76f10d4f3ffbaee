// The functions of a file, from its .eh_frame, because a stripped runtime has symbols for few.
#pragma once

#include "common/binary/elf/elf.h"
#include "recorder/examiner/runtimes/common/references.h"

struct function {
	uint64_t elf_vaddr, size;
};

// Sorted by address.
struct functions {
	struct function *items;
	size_t count, capacity;
};

// -ENOENT: the file has no FDE.
int functions_read(const struct elf *elf, struct functions *out);

// Returns the function that contains `elf_vaddr`, or NULL.
const struct function *functions_find(const struct functions *functions, uint64_t elf_vaddr);

// Returns the function that `reference` calls or jumps to, or NULL.
const struct function *functions_find_callee(const struct functions *functions,
					     const struct reference *reference);

// Appends the references in the first `max_size` bytes of `f`.
int function_collect_references(const struct elf *elf, const struct function *f, size_t max_size,
				struct references *out);
