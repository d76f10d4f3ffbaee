// Symbolization from Go's pclntab, which survives stripping.
#pragma once

#include "common/binary/elf/elf.h"
#include "uploader/symbolizer/core/lookup.h"

struct go_symbols;

// `elf` must outlive *ret. -ENOENT: not Go. -ENOTSUP: unsupported format. -EBADMSG: corrupt.
int go_symbols_new(const struct elf *elf, struct go_symbols **ret);
void go_symbols_free(struct go_symbols *source);
DEFINE_CLEANUP(struct go_symbols *, go_symbols_free)

// Resolves the addresses in Go code. -EBADMSG: corrupt data left some of them unresolved.
int go_symbols_lookup(struct go_symbols *source, struct lookup *l);

// Closes the table until the next lookup.
void go_symbols_release_memory(struct go_symbols *source);
size_t go_symbols_get_memory_usage(const struct go_symbols *source);
