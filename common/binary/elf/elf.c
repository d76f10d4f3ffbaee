#include "common/binary/elf/elf.h"

#include "common/binary/elf/handle.h"

#define SECTION_NAMES_MAX (16 * MIB)
#define NOTES_MAX MIB

static int read_header(struct elf *elf, Elf *libelf)
{
	GElf_Ehdr ehdr;
	if (!gelf_getehdr(libelf, &ehdr))
		return -EBADMSG;
	elf->word_size = gelf_getclass(libelf) == ELFCLASS64 ? 8 : 4;
	elf->type = ehdr.e_type;
	elf->machine = ehdr.e_machine;
	elf->entry = ehdr.e_entry;
	return 0;
}

static int read_segments(struct elf *elf, Elf *libelf)
{
	size_t count;
	errno = 0;
	if (elf_getphdrnum(libelf, &count) < 0 || count >= PN_XNUM)
		return get_libelf_error();
	if (count && !(elf->segments = calloc(count, sizeof(*elf->segments))))
		return -ENOMEM;

	for (size_t i = 0; i < count; i++) {
		GElf_Phdr phdr;
		if (!gelf_getphdr(libelf, i, &phdr))
			return get_libelf_error();
		elf->segments[elf->segment_count++] = (struct elf_segment){
			.type = phdr.p_type,
			.flags = phdr.p_flags,
			.file_off = phdr.p_offset,
			.elf_vaddr = phdr.p_vaddr,
			.file_size = phdr.p_filesz,
			.memory_size = phdr.p_memsz,
			.alignment = phdr.p_align,
		};
	}
	return 0;
}

static struct elf_section convert_section_header(const GElf_Shdr *shdr, struct cursor names)
{
	names = cursor_at(names, shdr->sh_name);
	return (struct elf_section){
		.name = cursor_string(&names),
		.type = shdr->sh_type,
		.link = shdr->sh_link,
		.info = shdr->sh_info,
		.flags = shdr->sh_flags,
		.elf_vaddr = shdr->sh_addr,
		.file_off = shdr->sh_offset,
		.size = shdr->sh_size,
		.alignment = shdr->sh_addralign,
		.entry_size = shdr->sh_entsize,
	};
}

// The string table is read like any other section. elf_strptr() cannot reach it in a copy of the
// headers, and would decompress one with SHF_COMPRESSED without a size limit.
static int read_section_names(const struct elf *elf, Elf *libelf, struct buffer *out)
{
	size_t index;
	GElf_Shdr shdr;
	if (elf_getshdrstrndx(libelf, &index) < 0 ||
	    !gelf_getshdr(elf_getscn(libelf, index), &shdr))
		return get_libelf_error();
	if (shdr.sh_size > SECTION_NAMES_MAX)
		return -EBADMSG;
	return elf_read(elf, shdr.sh_offset, shdr.sh_size, out);
}

static int read_sections(struct elf *elf, Elf *libelf)
{
	size_t count;
	errno = 0;
	if (elf_getshdrnum(libelf, &count) < 0 || !count || count > ELF_SECTIONS_MAX)
		return get_libelf_error();
	_cleanup_(buffer_deinit) struct buffer names = {};
	int r = read_section_names(elf, libelf, &names);
	if (r < 0)
		return r;

	_cleanup_free_ struct elf_section *sections = calloc(count, sizeof(*sections));
	if (!sections)
		return -ENOMEM;
	for (size_t i = 0; i < count; i++) {
		GElf_Shdr shdr;
		if (!gelf_getshdr(elf_getscn(libelf, i), &shdr))
			return get_libelf_error();
		sections[i] = convert_section_header(&shdr, buffer_cursor(&names));
	}
	elf->sections = take_ptr(&sections);
	elf->section_count = count;
	elf->section_names = (char *)take_ptr(&names.data);
	return 0;
}

int elf_new(const struct file_range *file, struct elf **ret)
{
	_cleanup_(elf_freep) struct elf *elf = calloc(1, sizeof(*elf));
	if (!elf)
		return -ENOMEM;
	elf->file = *file;

	_cleanup_(elf_handle_deinit) struct elf_handle h = {};
	int r = elf_handle_init(&h, file) ?: read_header(elf, h.libelf);
	if (r == 0)
		r = read_segments(elf, h.libelf);
	if (r < 0)
		return r;
	r = read_sections(elf, h.libelf);
	if (r < 0 && r != -EBADMSG)
		return r;

	*ret = take_ptr(&elf);
	return 0;
}

void elf_free(struct elf *elf)
{
	if (!elf)
		return;
	free(elf->sections);
	free(elf->segments);
	free(elf->section_names);
	free(elf);
}

static bool has_contents(const struct elf_section *s)
{
	return s->type != SHT_NULL && s->type != SHT_NOBITS;
}

const struct elf_section *elf_find_section_by_name(const struct elf *elf, const char *name)
{
	for (size_t i = 0; i < elf->section_count; i++)
		if (has_contents(&elf->sections[i]) && streq(elf->sections[i].name, name))
			return &elf->sections[i];
	return NULL;
}

const struct elf_section *elf_find_section_by_type(const struct elf *elf, uint32_t type)
{
	for (size_t i = 0; i < elf->section_count; i++)
		if (elf->sections[i].type == type)
			return &elf->sections[i];
	return NULL;
}

const struct elf_section *elf_get_linked_section(const struct elf *elf,
						 const struct elf_section *from)
{
	if (from->link >= elf->section_count || !has_contents(&elf->sections[from->link]))
		return NULL;
	return &elf->sections[from->link];
}

const struct elf_segment *elf_find_segment_by_type(const struct elf *elf, uint32_t type)
{
	for (size_t i = 0; i < elf->segment_count; i++)
		if (elf->segments[i].type == type)
			return &elf->segments[i];
	return NULL;
}

const struct elf_segment *elf_find_load_segment(const struct elf *elf, uint64_t elf_vaddr)
{
	for (size_t i = 0; i < elf->segment_count; i++) {
		const struct elf_segment *s = &elf->segments[i];
		if (s->type == PT_LOAD && elf_vaddr - s->elf_vaddr < s->file_size)
			return s;
	}
	return NULL;
}

int elf_read(const struct elf *elf, uint64_t file_off, uint64_t size, struct buffer *out)
{
	out->size = 0;
	if (size > elf->file.size)
		return -EBADMSG;
	if (size > ELF_READ_MAX)
		return -EFBIG;
	uint8_t *destination = buffer_reserve(out, size);
	if (!destination)
		return -ENOMEM;
	int r = file_range_read(&elf->file, file_off, size, destination);
	if (r == 0)
		out->size = size;
	return r;
}

int elf_read_vaddr(const struct elf *elf, uint64_t elf_vaddr, size_t size, void *ret)
{
	const struct elf_segment *load = elf_find_load_segment(elf, elf_vaddr);
	if (!load || size > load->file_size - (elf_vaddr - load->elf_vaddr))
		return -EBADMSG;
	return file_range_read(&elf->file, elf_vaddr - load->elf_vaddr + load->file_off, size, ret);
}

static int find_note(struct cursor notes, uint64_t alignment, const char *owner, uint32_t type,
		     struct cursor *ret)
{
	// gelf_getnote() requires an Elf_Data that belongs to a handle, but not its own buffer.
	_cleanup_(elf_handle_deinit) struct elf_handle h = {};
	Elf_Data *data;
	if (elf_handle_init_empty(&h) < 0 ||
	    !(data = elf_getdata_rawchunk(h.libelf, 0, 0,
					  alignment == 8 ? ELF_T_NHDR8 : ELF_T_NHDR)))
		return -ENOMEM;
	// The size is rounded up to accept a last note without padding. libelf reads only note
	// headers, which the loop condition keeps within `notes`.
	data->d_buf = (void *)notes.pos;
	data->d_size = roundup(notes.left, 8);

	for (size_t offset = 0; offset + sizeof(GElf_Nhdr) <= notes.left;) {
		GElf_Nhdr nhdr;
		size_t name_off, descriptor_off;
		offset = gelf_getnote(data, offset, &nhdr, &name_off, &descriptor_off);
		if (!offset)
			break;
		struct cursor name = cursor_at(notes, name_off),
			      c = cursor_at(notes, descriptor_off);
		name = cursor_split(&name, nhdr.n_namesz);
		*ret = cursor_split(&c, nhdr.n_descsz);
		if (!c.failed && nhdr.n_type == type && streq(cursor_string(&name), owner))
			return 0;
	}
	return -ENOENT;
}

bool elf_find_note(struct cursor notes, uint64_t alignment, const char *owner, uint32_t type,
		   struct cursor *ret)
{
	return find_note(notes, alignment, owner, type, ret) == 0;
}

static int read_note_in_range(const struct elf *elf, struct elf_segment range, const char *owner,
			      uint32_t type, struct buffer *out)
{
	if (range.file_size > NOTES_MAX)
		return -ENOENT;
	int r = elf_read(elf, range.file_off, range.file_size, out);
	if (r < 0)
		return r == -EBADMSG ? -ENOENT : r;

	struct cursor descriptor;
	r = find_note(buffer_cursor(out), range.alignment, owner, type, &descriptor);
	if (r < 0)
		return r;
	memmove(out->data, descriptor.pos, descriptor.left);
	out->size = descriptor.left;
	return 0;
}

int elf_read_note(const struct elf *elf, const char *owner, uint32_t type, struct buffer *out)
{
	int r = -ENOENT;
	for (size_t i = 0; i < elf->section_count && r == -ENOENT; i++) {
		const struct elf_section *s = &elf->sections[i];
		struct elf_segment range = { .file_off = s->file_off,
					     .file_size = s->size,
					     .alignment = s->alignment };
		if (s->type == SHT_NOTE)
			r = read_note_in_range(elf, range, owner, type, out);
	}
	// In a debug file or a bundle, the program headers describe contents that were removed.
	for (size_t i = 0; !elf->section_count && i < elf->segment_count && r == -ENOENT; i++)
		if (elf->segments[i].type == PT_NOTE)
			r = read_note_in_range(elf, elf->segments[i], owner, type, out);
	return r;
}
