// How a section's contents are stored: uncompressed, with SHF_COMPRESSED, or in GNU's legacy
// ".zdebug" format.
#pragma once

#include "common/binary/elf/elf.h"

enum compression {
	COMPRESSION_NONE,
	COMPRESSION_ZLIB,
	COMPRESSION_ZSTD,
};

struct stored_section {
	struct file_range bytes; // excludes the compression header
	enum compression compression;
	uint64_t uncompressed_size;
};

// -EBADMSG: `section` is out of the file's bounds. -ENOTSUP: unknown compression type.
int elf_get_section_storage(const struct elf *elf, const struct elf_section *section,
			    struct stored_section *ret);
