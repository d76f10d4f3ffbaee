#include "common/binary/elf/compression.h"

#define COMPRESS_ZSTD 2 // ELFCOMPRESS_ZSTD, which glibc 2.36 lacks
#define ZDEBUG_HEADER_SIZE 12

static int read_compression_header(const struct elf *elf, bool is_zdebug, struct stored_section *s)
{
	uint8_t bytes[sizeof(Elf64_Chdr)];
	size_t size = is_zdebug ? ZDEBUG_HEADER_SIZE : 3 * elf->word_size;
	int r = file_range_read(&s->bytes, 0, size, bytes);
	if (r < 0)
		return r;
	s->bytes.offset += size;
	s->bytes.size -= size;

	struct cursor c = cursor_of(bytes, size);
	if (is_zdebug) {
		s->compression = COMPRESSION_ZLIB;
		s->uncompressed_size =
			__builtin_bswap64(cursor_le64(&(struct cursor){ bytes + 4, 8 }));
		return memcmp(bytes, "ZLIB", 4) == 0 ? 0 : -EBADMSG;
	}
	uint32_t type = cursor_le(&c, elf->word_size);
	s->compression = type == ELFCOMPRESS_ZLIB ? COMPRESSION_ZLIB : COMPRESSION_ZSTD;
	s->uncompressed_size = cursor_le(&c, elf->word_size);
	return type == ELFCOMPRESS_ZLIB || type == COMPRESS_ZSTD ? 0 : -ENOTSUP;
}

int elf_get_section_storage(const struct elf *elf, const struct elf_section *section,
			    struct stored_section *ret)
{
	if (section->file_off > elf->file.size ||
	    section->size > elf->file.size - section->file_off)
		return -EBADMSG;
	*ret = (struct stored_section){
		.bytes = { elf->file.fd, elf->file.offset + section->file_off, section->size },
		.uncompressed_size = section->size,
	};
	bool is_zdebug = skip_prefix(section->name, ".zdebug");
	return is_zdebug || section->flags & SHF_COMPRESSED
		       ? read_compression_header(elf, is_zdebug, ret)
		       : 0;
}
