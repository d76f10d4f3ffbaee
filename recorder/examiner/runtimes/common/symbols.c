#include "recorder/examiner/runtimes/common/symbols.h"

int runtime_relocations_visit(const struct elf *elf, relocation_visitor visit, void *context)
{
	static const char *const sections[] = { ".rela.dyn", ".rela.plt" };
	const struct elf_section *table = elf_find_section_by_type(elf, SHT_DYNSYM);
	_cleanup_(buffer_deinit) struct buffer symbols = {}, bytes = {};
	int r = table ? elf_read_section(elf, table, &symbols) : 0;
	for (size_t i = 0; r >= 0 && i < ARRAY_SIZE(sections); i++) {
		const struct elf_section *section = elf_find_section_by_name(elf, sections[i]);
		if (!section)
			continue;
		r = elf_read_section(elf, section, &bytes);
		struct cursor c = buffer_cursor(&bytes);
		while (r >= 0 && c.left >= sizeof(Elf64_Rela)) {
			uint64_t elf_vaddr = cursor_le64(&c), info = cursor_le64(&c);
			struct cursor symbol = cursor_at(buffer_cursor(&symbols),
							 ELF64_R_SYM(info) * sizeof(Elf64_Sym));
			visit(context, &(struct runtime_relocation){ elf_vaddr, cursor_le64(&c),
								     ELF64_R_TYPE(info),
								     cursor_le32(&symbol) });
		}
	}
	return r;
}

struct slot_search {
	const struct elf_symbol *variables;
	size_t count;
	uint64_t *slots;
	uint32_t type;
};

static void match_slot(void *context, const struct runtime_relocation *relocation)
{
	const struct slot_search *s = context;
	for (size_t i = 0; relocation->type == s->type && i < s->count; i++)
		if (relocation->name == s->variables[i].name)
			s->slots[i] = relocation->elf_vaddr;
}

int runtime_symbols_find_got_slots(const struct elf *elf, const struct elf_symbol *variables,
				   size_t count, uint64_t *ret)
{
	memset(ret, 0, count * sizeof(*ret));
	uint32_t type = elf->machine == EM_AARCH64 ? R_AARCH64_GLOB_DAT : R_X86_64_GLOB_DAT;
	return runtime_relocations_visit(elf, match_slot,
					 &(struct slot_search){ variables, count, ret, type });
}
