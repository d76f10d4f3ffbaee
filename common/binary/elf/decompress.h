// Decompresses zlib and zstd ELF sections: entirely, or at any offset in memory that is independent
// of the section's size.
//
// Forward reads continue the stream. To seek backward, zlib resumes from one of a bounded number of
// checkpoints of the decoder state. A zstd decoder's state is too large to copy, so it restarts at
// offset 0.
#pragma once

#include "common/binary/elf/compression.h"

// Replaces the contents of `out` with the uncompressed contents of `section`, which need not be
// compressed. -EFBIG: they exceed `limit` bytes. -EBADMSG: the stream is corrupt, or its length
// differs from that in the compression header. -ENOTSUP: unknown compression type.
int elf_read_section_decompressed(const struct elf *elf, const struct elf_section *section,
				  size_t limit, struct buffer *out);

// Writes the uncompressed contents of the compressed section `stored` to `fd`.
int decompress_to_fd(const struct stored_section *stored, int fd);

struct decompressor;

// `stored` must be compressed.
int decompressor_new(const struct stored_section *stored, struct decompressor **ret);
void decompressor_free(struct decompressor *d);
DEFINE_CLEANUP(struct decompressor *, decompressor_free)

// `offset` and `size` refer to the uncompressed contents. -EBADMSG: corrupt or truncated stream.
int decompressor_read(struct decompressor *d, uint64_t offset, size_t size, uint8_t *ret);

// The number of bytes decompressed so far, including those discarded while seeking.
uint64_t decompressor_get_total_output(const struct decompressor *d);
size_t decompressor_get_memory_usage(const struct decompressor *d);
