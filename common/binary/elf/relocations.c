#include "common/binary/elf/relocations.h"

// 32-bit x86 and Arm use REL relocations, whose addends are stored at the target, so only 64-bit
// files need this.
int elf_relocations_init(struct elf_relocations *r, const struct elf *elf)
{
	*r = (struct elf_relocations){ .elf = elf };
	const struct elf_segment *dynamic = elf_find_segment_by_type(elf, PT_DYNAMIC);
	if (!dynamic || elf->word_size != 8)
		return 0;

	_cleanup_(buffer_deinit) struct buffer tags = {};
	int e = elf_read(elf, dynamic->file_off, dynamic->file_size, &tags);
	if (e < 0)
		return e;
	uint64_t values[DT_RELASZ + 1] = {};
	struct cursor c = buffer_cursor(&tags);
	for (uint64_t tag; (tag = cursor_le64(&c)) != DT_NULL;) {
		uint64_t value = cursor_le64(&c);
		if (tag < ARRAY_SIZE(values))
			values[tag] = value;
	}

	r->symbols_vaddr = values[DT_SYMTAB];
	const struct elf_segment *load = elf_find_load_segment(elf, values[DT_RELA]);
	if (!load || !values[DT_RELASZ])
		return 0;
	return elf_read(elf, values[DT_RELA] - load->elf_vaddr + load->file_off, values[DT_RELASZ],
			&r->entries);
}

void elf_relocations_deinit(struct elf_relocations *r)
{
	buffer_deinit(&r->entries);
}

// Sets *ret to the value that the addend is added to. False: the relocation does not write an
// address.
static bool find_base(const struct elf_relocations *r, uint64_t info, uint64_t *ret)
{
	bool is_arm64 = r->elf->machine == EM_AARCH64;
	*ret = 0;
	if (ELF64_R_TYPE(info) == (is_arm64 ? R_AARCH64_RELATIVE : R_X86_64_RELATIVE))
		return true;

	uint8_t bytes[sizeof(Elf64_Sym)];
	uint64_t elf_vaddr = r->symbols_vaddr + ELF64_R_SYM(info) * sizeof(bytes);
	if (ELF64_R_TYPE(info) != (is_arm64 ? R_AARCH64_ABS64 : R_X86_64_64) ||
	    elf_read_vaddr(r->elf, elf_vaddr, sizeof(bytes), bytes) < 0)
		return false;
	struct cursor c = cursor_of(bytes, sizeof(bytes));
	*ret = elf_parse_symbol(r->elf, &c).elf_vaddr;
	return true;
}

void elf_relocations_apply(const struct elf_relocations *r, uint64_t elf_vaddr, uint8_t *bytes,
			   size_t size)
{
	for (struct cursor c = buffer_cursor(&r->entries); c.left >= sizeof(Elf64_Rela);) {
		uint64_t offset = cursor_le64(&c) - elf_vaddr;
		uint64_t info = cursor_le64(&c), addend = cursor_le64(&c), base;
		if (offset >= size || size - offset < sizeof(base) || !find_base(r, info, &base))
			continue;
		uint64_t value = htole64(base + addend);
		memcpy(bytes + offset, &value, sizeof(value));
	}
}
