// PE headers follow ECMA-335, II.25. The manifest of a single-file app has the format that the
// SDK's Microsoft.NET.HostModel.Bundle writes.
#include "recorder/examiner/runtimes/dotnet/image.h"

#include "format/runtimes/dotnet.h"
#include "recorder/examiner/unwind/cpu.h"

#define HEADERS_BYTES 4096
#define PE32_PLUS 0x20b
#define CLI_DIRECTORY 14
#define CLI_HEADER_BYTES 72
#define SECTION_IS_CODE 0x20000000

#define HOST_DATA_MAX MIB
#define MANIFEST_MAX (4 * MIB)
#define MANIFEST_VERSION 6
#define ENTRY_IS_ASSEMBLY 1

// In the host's .data section, this signature follows the manifest's file offset.
static const uint8_t MANIFEST_SIGNATURE[] = { 0x8b, 0x12, 0x02, 0xb9, 0x6a, 0x61, 0x20, 0x38,
					      0x72, 0x7b, 0x93, 0x02, 0x14, 0xd7, 0xa0, 0x32 };

const struct image_section *image_find_section(const struct image *image, uint32_t rva)
{
	for (size_t i = 0; i < image->section_count; i++)
		if (rva - image->sections[i].rva < image->sections[i].size)
			return &image->sections[i];
	return NULL;
}

int image_read(const struct image *image, struct image_directory directory, struct buffer *out)
{
	const struct image_section *s = image_find_section(image, directory.rva);
	out->size = 0;
	if (!s)
		return directory.size ? -EBADMSG : 0;
	uint32_t skipped = directory.rva - s->rva;
	return elf_read(image->elf, s->file_off + skipped, MIN(directory.size, s->size - skipped),
			out);
}

static struct image_directory read_directory(struct cursor c, uint64_t offset)
{
	c = cursor_at(c, offset);
	uint32_t rva = cursor_le32(&c);
	return (struct image_directory){ rva, cursor_le32(&c) };
}

static bool read_sections(struct image *image, struct cursor c, uint64_t image_size)
{
	for (size_t i = 0; i < image->section_count; i++) {
		struct image_section *s = &image->sections[i];
		cursor_take(&c, 12); // Name and VirtualSize
		s->rva = cursor_le32(&c);
		s->size = cursor_le32(&c);
		uint64_t offset = cursor_le32(&c);
		cursor_take(&c, 12);
		s->is_code = cursor_le32(&c) & SECTION_IS_CODE;
		s->file_off = image->file_off + offset;
		if (offset + s->size > image_size)
			return false;
	}
	return !c.failed;
}

static int image_open(struct image *image, uint64_t size)
{
	_cleanup_(buffer_deinit) struct buffer bytes = {};
	int r = elf_read(image->elf, image->file_off, MIN(size, HEADERS_BYTES), &bytes);
	if (r < 0)
		return r;
	struct cursor c = buffer_cursor(&bytes), start = cursor_at(c, 0x3c);
	bool is_pe = cursor_le16(&c) == 0x5a4d; // "MZ"
	c = cursor_at(buffer_cursor(&bytes), cursor_le32(&start));
	is_pe &= cursor_le32(&c) == 0x4550; // "PE"
	image->machine = cursor_le16(&c);
	image->section_count = cursor_le16(&c);
	cursor_take(&c, 12);
	uint16_t optional_size = cursor_le32(&c);
	struct cursor optional = cursor_split(&c, optional_size);
	if (!is_pe || image->section_count > IMAGE_SECTIONS_MAX || !read_sections(image, c, size))
		return -EBADMSG;

	uint64_t directories = cursor_le16(&optional) == PE32_PLUS ? 110 : 94;
	r = image_read(image, read_directory(optional, directories + 8 * CLI_DIRECTORY), &bytes);
	image->metadata = read_directory(buffer_cursor(&bytes), 8);
	image->ready_to_run = read_directory(buffer_cursor(&bytes), 64);
	return r ?: bytes.size < CLI_HEADER_BYTES ? -EBADMSG : 0;
}

static int image_add(const struct elf *elf, uint64_t file_off, uint64_t size, image_vec *out)
{
	struct image image = { elf, file_off };
	if (file_off > elf->file.size || size > elf->file.size - file_off)
		return 0;
	int r = image_open(&image, size) ?: vec_push(out, image);
	return r == -EBADMSG ? 0 : r;
}

// Returns whether data was appended to the ELF file. Normally only the section headers follow the
// last section.
static bool has_trailing_data(const struct elf *elf)
{
	uint64_t end = 0;
	for (size_t i = 0; i < elf->section_count; i++)
		if (elf->sections[i].type != SHT_NOBITS)
			end = MAX(end, elf->sections[i].file_off + elf->sections[i].size);
	return end + (elf->section_count + 1) * sizeof(Elf64_Shdr) < elf->file.size;
}

// Leaves `out` empty if the file has no manifest.
static int manifest_read(const struct elf *elf, struct buffer *out)
{
	_cleanup_(buffer_deinit) struct buffer bytes = {};
	const struct elf_section *data = elf_find_section_by_name(elf, ".data");
	if (!data || !data->size || data->size > HOST_DATA_MAX || !has_trailing_data(elf))
		return 0;
	int r = elf_read_section(elf, data, &bytes);
	const uint8_t *signature = r < 0 ? NULL
					 : memmem(bytes.data, bytes.size, MANIFEST_SIGNATURE,
						  sizeof(MANIFEST_SIGNATURE));
	if (!signature)
		return r;
	struct cursor c = cursor_at(buffer_cursor(&bytes), signature - bytes.data - 8);
	uint64_t file_off = cursor_le64(&c);
	return file_off ? elf_read(elf, file_off, MIN(elf->file.size - file_off, MANIFEST_MAX), out)
			: 0;
}

static int add_manifest_images(const struct elf *elf, image_vec *out)
{
	_cleanup_(buffer_deinit) struct buffer manifest = {};
	int r = manifest_read(elf, &manifest);
	struct cursor c = buffer_cursor(&manifest);
	if (r < 0 || cursor_le64(&c) != MANIFEST_VERSION)
		return r == -EBADMSG ? 0 : r;
	uint32_t count = cursor_le32(&c);
	cursor_take(&c, cursor_uleb(&c)); // the bundle ID
	cursor_take(&c, 40);		  // the locations of two JSON files, and flags

	for (uint64_t end = 0; r == 0 && count-- && !c.failed;) {
		uint64_t file_off = cursor_le64(&c);
		uint64_t size = cursor_le64(&c);
		bool is_compressed = cursor_le64(&c);
		bool is_assembly = cursor_u8(&c) == ENTRY_IS_ASSEMBLY;
		cursor_take(&c, cursor_uleb(&c)); // the entry's path
		if (is_assembly && !is_compressed && file_off >= end) {
			r = image_add(elf, file_off, size, out);
			end = file_off + size;
		}
	}
	return r;
}

int images_find(const struct elf *elf, image_vec *out)
{
	if (elf->file.size >= DOTNET_METHODS)
		return 0;
	return elf->section_count ? add_manifest_images(elf, out)
				  : image_add(elf, 0, elf->file.size, out);
}

uint64_t images_get_base_vaddr(const struct elf *elf)
{
	return elf->section_count ? UINT64_C(1) << 32 : 0; // above the host's segments
}

static int add_segment(struct elf *elf, uint64_t file_off, uint64_t size)
{
	struct elf_segment *segments =
		reallocarray(elf->segments, elf->segment_count + 1, sizeof(*segments));
	if (!segments)
		return -ENOMEM;
	elf->segments = segments;
	segments[elf->segment_count++] = (struct elf_segment){
		PT_LOAD, PF_R | PF_X, file_off, images_get_base_vaddr(elf) + file_off, size, size, 1
	};
	return 0;
}

int elf_new_with_images(const struct file_range *file, struct elf **ret)
{
	_cleanup_(elf_freep) struct elf *elf = NULL;
	_cleanup_vec_ image_vec images = {};
	int elf_result = elf_new(file, &elf);
	if (elf_result == -EBADMSG && (elf = malloc(sizeof(*elf))))
		*elf = (struct elf){ *file, 8, ET_DYN, CPU_ELF_MACHINE };
	if (!elf)
		return elf_result == -EBADMSG ? -ENOMEM : elf_result;

	int r = images_find(elf, &images);
	if (r == 0 && images.count) {
		uint64_t start = images.items[0].file_off;
		r = add_segment(elf, start, file->size - start)
			    ?: add_segment(elf, DOTNET_METHODS + start, file->size - start);
	} else if (r == 0) {
		r = elf_result;
	}
	if (r == 0)
		*ret = take_ptr(&elf);
	return r;
}
