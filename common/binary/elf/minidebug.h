// .gnu_debugdata: an xz-compressed ELF file with the function symbols that .dynsym lacks.
#pragma once

#include "common/binary/elf/elf.h"

// Appends the decompressed file to `out`. -ENOENT: `elf` has no such section. -EBADMSG: it is
// corrupt. -EFBIG: it is too large.
int minidebug_decompress(const struct elf *elf, struct buffer *out);

// Like minidebug_decompress(), but returns only the file's symbol table, as Elf64_Sym entries, and
// that table's strings.
int minidebug_read_symbols(const struct elf *elf, struct buffer *ret_symbols,
			   struct buffer *ret_names);
