// Every linker assigns the Nth GOT slot to the Nth stub, and emits one relocation per slot.
#include "uploader/symbolizer/sources/plt.h"

#include "common/sorted.h"
#include "uploader/symbolizer/core/section.h"

#define STUBS_MAX (1u << 20)

// Sets each stub's `start` to the address of its GOT slot. -EBADMSG: unexpected relocation type.
static int read_got_slots(const struct elf *elf, const struct elf_section *header,
			  struct plt_stubs *out)
{
	bool is_x86 = elf->machine == EM_X86_64;
	_cleanup_(section_deinit) struct section relocations = {}, symbols = {};
	section_init(&relocations, elf, header);
	section_init(&symbols, elf, elf_find_section_by_type(elf, SHT_DYNSYM));

	for (uint64_t offset = 0; offset < header->size; offset += sizeof(Elf64_Rela)) {
		struct cursor c = section_view(&relocations, offset, sizeof(Elf64_Rela));
		struct plt_stub stub = { .start = cursor_le64(&c) };
		uint32_t type = cursor_le32(&c), index = cursor_le32(&c);
		stub.resolver = cursor_le64(&c);
		if (type == (is_x86 ? R_X86_64_JUMP_SLOT : R_AARCH64_JUMP_SLOT)) {
			c = section_view(&symbols, index * sizeof(Elf64_Sym), sizeof(Elf64_Sym));
			stub.name = elf_parse_symbol(elf, &c).name;
		} else if (type != (is_x86 ? R_X86_64_IRELATIVE : R_AARCH64_IRELATIVE)) {
			return -EBADMSG;
		}
		if (c.failed)
			return -EBADMSG;
		if (vec_push(out, stub) < 0)
			return -ENOMEM;
	}
	return vec_sort_by_key(out);
}

// The address of the first of `count` stubs, or 0. With indirect branch tracking, calls go to
// .plt.sec. Otherwise they go to .plt, which starts with a header of one or two stubs' size.
static uint64_t find_first_stub(const struct elf *elf, uint64_t count)
{
	uint64_t first = 0;
	for (size_t i = 0; i < elf->section_count; i++) {
		const struct elf_section *s = &elf->sections[i];
		uint64_t header = s->size - count * PLT_STUB_SIZE;
		if (streq(s->name, ".plt.sec"))
			return header ? 0 : s->elf_vaddr;
		if (streq(s->name, ".plt") &&
		    (header == PLT_STUB_SIZE || header == 2 * PLT_STUB_SIZE))
			first = s->elf_vaddr + header;
	}
	return first;
}

int plt_read(const struct elf *elf, struct plt_stubs *out)
{
	const struct elf_section *header = elf_find_section_by_name(elf, ".rela.plt");
	if (!header || header->size > STUBS_MAX * sizeof(Elf64_Rela) || elf->word_size != 8 ||
	    (elf->machine != EM_X86_64 && elf->machine != EM_AARCH64))
		return 0;
	int r = read_got_slots(elf, header, out);
	uint64_t first = r == 0 && out->count ? find_first_stub(elf, out->count) : 0;
	if (!first ||
	    out->items[out->count - 1].start - out->items[0].start != (out->count - 1) * 8)
		out->count = 0;
	for (size_t i = 0; i < out->count; i++)
		out->items[i].start = first + i * PLT_STUB_SIZE;
	return r == -ENOMEM ? r : 0;
}
