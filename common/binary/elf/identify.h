// Computes a file's identity (see common/identity.h).
#pragma once

#include "common/binary/elf/elf.h"
#include "common/identity.h"

// Fills in the build IDs, htlhash and code ranges. An oversized build ID is omitted, never
// truncated.
int elf_identify(const struct elf *elf, struct file_identity *ret);

// Neither of these parses the file.
int file_compute_htlhash(const struct file_range *file, uint8_t ret[static HTLHASH_SIZE]);
int file_compute_content_id(const struct file_range *file, struct content_id *ret);
