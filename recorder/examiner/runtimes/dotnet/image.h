// Finds the assemblies in a file. A PE file is one assembly, and a single-file app has many after
// its ELF host.
#pragma once

#include "common/binary/elf/elf.h"
#include "common/vec.h"

#define IMAGE_SECTIONS_MAX 16

struct image_directory {
	uint32_t rva, size; // an RVA is relative to the start of the loaded image
};

struct image {
	const struct elf *elf;
	uint64_t file_off;
	uint16_t machine, section_count;
	struct image_section {
		uint32_t rva, size, file_off; // `file_off` is relative to the containing file
		bool is_code;
	} sections[IMAGE_SECTIONS_MAX];
	struct image_directory metadata, ready_to_run;
};

typedef VEC(struct image) image_vec;

// Leaves `out` empty for a file without assemblies. Skips damaged and compressed assemblies.
int images_find(const struct elf *elf, image_vec *out);

const struct image_section *image_find_section(const struct image *image, uint32_t rva);

// Replaces the contents of `out` with `directory`, truncated at the end of its section.
int image_read(const struct image *image, struct image_directory directory, struct buffer *out);

// As elf_new(), but represents a PE assembly as an ELF file without sections. A file with
// assemblies gets two additional executable segments, one for each kind of offset in
// format/runtimes/dotnet.h.
int elf_new_with_images(const struct file_range *file, struct elf **ret);

// Returns the ELF address of offset 0 in those segments.
uint64_t images_get_base_vaddr(const struct elf *elf);
