// Fuzzes debug sections, wrapped in a generated ELF file so that their sizes can change freely.
//
// The input is one byte of options, then the sections of NAMES in order, each terminated by
// SEPARATOR. The code is at 0x1000. The file is its own supplementary file, so references into that
// also resolve.
#include "tests/fuzz/symbols.h"

#define SEPARATOR "\xfeSEC"

static const char *const NAMES[] = {
	".debug_info",
	".debug_abbrev",
	".debug_line",
	".debug_str",
	".debug_line_str",
	".debug_str_offsets",
	".debug_addr",
	".debug_ranges",
	".debug_rnglists",
	".debug_info.dwo",
	".debug_abbrev.dwo",
	".debug_str.dwo",
	".debug_str_offsets.dwo",
	".debug_rnglists.dwo",
	".debug_cu_index",
};

struct image {
	struct buffer bytes, names, headers;
};

static void add_section(struct image *image, const char *name, Elf64_Shdr header, const void *bytes)
{
	header.sh_name = image->names.size;
	header.sh_offset = image->bytes.size;
	buffer_append(&image->names, name, strlen(name) + 1);
	if (header.sh_type == SHT_STRTAB) {
		bytes = image->names.data;
		header.sh_size = image->names.size;
	}
	buffer_append(&image->bytes, bytes, bytes ? header.sh_size : 0);
	buffer_append(&image->headers, &header, sizeof(header));
}

static void add_debug_sections(struct image *image, struct cursor input)
{
	static const char note[] = "\4\0\0\0\4\0\0\0\3\0\0\0GNU\0self", link[] = "program\0self";
	add_section(image, ".note",
		    (Elf64_Shdr){ .sh_type = SHT_NOTE, .sh_size = sizeof(note) - 1 }, note);
	add_section(image, ".gnu_debugaltlink",
		    (Elf64_Shdr){ .sh_type = SHT_PROGBITS, .sh_size = sizeof(link) - 1 }, link);
	for (size_t i = 0; i < ARRAY_SIZE(NAMES) && input.left; i++) {
		const uint8_t *end = memmem(input.pos, input.left, SEPARATOR, strlen(SEPARATOR));
		size_t size = end ? (size_t)(end - input.pos) : input.left;
		add_section(image, NAMES[i],
			    (Elf64_Shdr){ .sh_type = SHT_PROGBITS, .sh_size = size }, input.pos);
		cursor_take(&input, size + strlen(SEPARATOR));
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct cursor input = cursor_of(data, size);
	bool no_inlines = cursor_u8(&input) & 1;
	Elf64_Ehdr header = { .e_ident = ELFMAG "\2\1\1", .e_shentsize = sizeof(Elf64_Shdr) };
	struct image image = {};
	buffer_append(&image.bytes, &header, sizeof(header));
	add_section(&image, "", (Elf64_Shdr){}, NULL);
	add_section(
		&image, ".text",
		(Elf64_Shdr){ 0, SHT_NOBITS, SHF_ALLOC | SHF_EXECINSTR, 0x1000, .sh_size = 0x1000 },
		NULL);
	add_debug_sections(&image, input);
	add_section(&image, ".shstrtab", (Elf64_Shdr){ .sh_type = SHT_STRTAB }, NULL);

	header.e_shoff = image.bytes.size;
	header.e_shnum = image.headers.size / sizeof(Elf64_Shdr);
	header.e_shstrndx = header.e_shnum - 1;
	buffer_append(&image.bytes, image.headers.data, image.headers.size);
	memcpy(image.bytes.data, &header, sizeof(header));
	symbolize_addresses(image.bytes.data, image.bytes.size, no_inlines);
	buffer_deinit(&image.bytes);
	buffer_deinit(&image.names);
	buffer_deinit(&image.headers);
	return 0;
}
