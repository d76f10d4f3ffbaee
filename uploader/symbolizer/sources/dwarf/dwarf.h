// Functions, files, lines and inline chains from DWARF 2 to 5, for a batch of addresses.
//
// One pass visits the units in file order, so that compressed sections are read as streams. It
// reads each unit's root DIE for its ranges, since .debug_aranges is often absent or incomplete,
// and the other DIEs only of units that contain an address. It stops when every address is
// resolved. The ranges are cached, so a later batch seeks directly to its units.
#pragma once

#include "common/binary/dwarf/header.h"
#include "uploader/symbolizer/core/lookup.h"
#include "uploader/symbolizer/debuginfo/debug_files.h"

struct dwarf;

// `file` and `search` must outlive the result.
int dwarf_new(const struct symbol_file *file, struct debug_search *search, struct dwarf **ret);
void dwarf_free(struct dwarf *d);
DEFINE_CLEANUP(struct dwarf *, dwarf_free)

// Resolves the unresolved addresses of `l` where possible. A frame's function may be unknown. After
// an error, which is one of those in core/section.h, no result is set and `d` is unusable.
//
// `symbols` is NULL, or holds each address's name from a complete symbol table, as string IDs of
// `l`. That avoids searching for nested functions where none can exist.
int dwarf_lookup(struct dwarf *d, struct lookup *l, const uint32_t *symbols);

// Runs the debug file search for every split unit that `d` refers to.
int dwarf_find_all_files(struct dwarf *d);

size_t dwarf_get_memory_usage(const struct dwarf *d);
