// Function names from ELF symbol tables.
//
// A symbol applies only to the bytes within its size. An unsized symbol extends to the next symbol,
// but only in .symtab: .dynsym omits the functions between its symbols.
#pragma once

#include "uploader/symbolizer/core/lookup.h"
#include "uploader/symbolizer/core/section.h"

struct symtab;

// Merges the program's .symtab, .dynsym and PLT stubs with the .symtab of a debug file, which may
// be NULL. Both must outlive the result.
int symtab_new(const struct elf *program, const struct elf *debug, struct symtab **ret);
void symtab_free(struct symtab *t);

// For each unresolved address of `l`, sets ret_names[index] to a string ID of `l` or to 0, and
// ret_is_folded[index] to whether the function was merged with others by ICF.
int symtab_lookup(struct symtab *t, struct lookup *l, uint32_t *ret_names, bool *ret_is_folded);

// The next two functions are valid after an address has been looked up.
//
// Whether local functions are listed too, which implies that code without a symbol is padding.
bool symtab_has_locals(const struct symtab *t);

// Whether a table was skipped or truncated because it is corrupt or too large.
bool symtab_is_damaged(const struct symtab *t);
size_t symtab_get_memory_usage(const struct symtab *t);
