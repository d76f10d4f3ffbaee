#include "common/binary/elf/minidebug.h"

#include <gelf.h>
#include <lzma.h>

#define UNCOMPRESSED_SIZE_MAX (64 * MIB)
#define DECODER_MEMORY_MAX (80 * MIB) // enough for xz -9
#define CHUNK_BYTES (64 * KIB)

DEFINE_CLEANUP(Elf *, elf_end)

int minidebug_decompress(const struct elf *elf, struct buffer *out)
{
	const struct elf_section *section = elf_find_section_by_name(elf, ".gnu_debugdata");
	if (!section || section->type == SHT_NOBITS)
		return -ENOENT;
	_cleanup_(buffer_deinit) struct buffer compressed = {};
	int r = section->size > UNCOMPRESSED_SIZE_MAX ? -EFBIG
						      : elf_read_section(elf, section, &compressed);
	if (r < 0)
		return r;

	_cleanup_(lzma_end) lzma_stream stream = LZMA_STREAM_INIT;
	lzma_ret status = lzma_stream_decoder(&stream, DECODER_MEMORY_MAX, 0);
	stream.next_in = compressed.data;
	stream.avail_in = compressed.size;
	while (status == LZMA_OK) {
		stream.next_out = buffer_reserve(out, CHUNK_BYTES);
		stream.avail_out = CHUNK_BYTES;
		if (!stream.next_out)
			return -ENOMEM;
		status = lzma_code(&stream, LZMA_FINISH);
		out->size += CHUNK_BYTES - stream.avail_out;
		if (stream.total_out > UNCOMPRESSED_SIZE_MAX)
			return -EFBIG;
	}
	return status == LZMA_STREAM_END ? 0 : -EBADMSG;
}

// libelf allocates memory for each section, so a count beyond the header's 16 bits is refused.
static bool has_bounded_section_count(const struct buffer *image)
{
	const Elf64_Ehdr *header = (const void *)image->data;
	return image->size >= sizeof(*header) && header->e_ident[EI_CLASS] == ELFCLASS64 &&
	       header->e_ident[EI_DATA] == ELFDATA2LSB && header->e_shnum;
}

static int append_section_data(Elf_Scn *section, uint32_t type, struct buffer *out)
{
	GElf_Shdr header;
	bool is_valid = gelf_getshdr(section, &header) && header.sh_type == type &&
			!(header.sh_flags & SHF_COMPRESSED);
	const Elf_Data *data = is_valid ? elf_rawdata(section, NULL) : NULL;
	if (!data || !data->d_buf)
		return -EBADMSG;
	buffer_append(out, data->d_buf, data->d_size);
	return out->failed ? -ENOMEM : 0;
}

int minidebug_read_symbols(const struct elf *elf, struct buffer *ret_symbols,
			   struct buffer *ret_names)
{
	_cleanup_(buffer_deinit) struct buffer image = {};
	int r = minidebug_decompress(elf, &image);
	if (r < 0 || !has_bounded_section_count(&image))
		return r ?: -EBADMSG;
	_cleanup_(elf_endp) Elf *libelf = elf_memory((char *)image.data, image.size);
	GElf_Shdr header;
	for (Elf_Scn *section = NULL; (section = elf_nextscn(libelf, section));)
		if (gelf_getshdr(section, &header) && header.sh_type == SHT_SYMTAB)
			return append_section_data(section, SHT_SYMTAB, ret_symbols)
				       ?: append_section_data(elf_getscn(libelf, header.sh_link),
							      SHT_STRTAB, ret_names);
	return -EBADMSG;
}
