#include "common/binary/go/module.h"

#include "common/binary/elf/relocations.h"

// Word indexes of moduledata's fields. Those up to WORD_TEXT are the same in all releases.
enum {
	WORD_NAMES = 1,
	WORD_FUNCTIONS = 13,
	WORD_FUNCTIONS_SIZE = 14,
	WORD_DIRECTORY_COUNT = 17,
	WORD_FIRST_PC = 20,
	WORD_END_PC = 21,
	WORD_TEXT = 22,
	WORD_GOFUNC_1_18 = 38,
	WORD_GOFUNC_1_20 = 40,
	WORD_COUNT = 56,
};

#define GOFUNC_ALIGNMENT_MAX 64

struct module_search {
	struct go_table *table;
	uint64_t table_vaddr;
	struct elf_relocations relocations;
};

// Go 1.26 removed the text address from the header, and placed the funcdata directly after the
// pclntab. The index of the gofunc field has changed since then, so it is identified by its value.
static uint64_t find_gofunc_vaddr(const struct module_search *s, const uint64_t words[WORD_COUNT])
{
	const struct go_table *t = s->table;
	if (t->magic == GO_MAGIC_1_18)
		return words[WORD_GOFUNC_1_18];

	uint8_t text[8] = {};
	size_t word = t->elf->word_size;
	uint64_t text_field_vaddr = s->table_vaddr + 8 + 2 * word;
	if (elf_read_vaddr(t->elf, text_field_vaddr, word, text) < 0)
		return 0;
	elf_relocations_apply(&s->relocations, text_field_vaddr, text, word);
	if (memcmp(text, &(uint64_t){ 0 }, sizeof(text)) != 0)
		return words[WORD_GOFUNC_1_20];

	uint64_t table_end = words[WORD_FUNCTIONS] + words[WORD_FUNCTIONS_SIZE];
	for (size_t i = WORD_GOFUNC_1_20; i < WORD_COUNT; i++)
		if (words[i] - table_end < GOFUNC_ALIGNMENT_MAX)
			return words[i];
	return 0;
}

static bool match_module_data(const struct module_search *s, struct cursor c)
{
	struct go_table *t = s->table;
	uint64_t words[WORD_COUNT];
	for (size_t i = 0; i < WORD_COUNT; i++)
		words[i] = cursor_le(&c, t->elf->word_size);
	if (words[WORD_NAMES] != s->table_vaddr + t->parts[GO_NAMES] ||
	    words[WORD_FUNCTIONS] != s->table_vaddr + t->parts[GO_FUNCTIONS] ||
	    words[WORD_DIRECTORY_COUNT] != t->function_count + 1)
		return false;

	t->text_vaddr = words[WORD_TEXT];
	if (words[WORD_FIRST_PC] != go_table_get_entry_vaddr(t, 0) ||
	    words[WORD_END_PC] != go_table_get_entry_vaddr(t, t->function_count))
		return false;
	t->gofunc_vaddr = find_gofunc_vaddr(s, words);
	return t->gofunc_vaddr;
}

static int search_range(const struct module_search *s, uint64_t file_off, uint64_t elf_vaddr,
			uint64_t size)
{
	_cleanup_(buffer_deinit) struct buffer data = {};
	int r = elf_read(s->table->elf, file_off, size, &data);
	if (r < 0)
		return r;
	elf_relocations_apply(&s->relocations, elf_vaddr, data.data, data.size);

	size_t word = s->table->elf->word_size, attempt_count = 0;
	for (struct cursor c = buffer_cursor(&data); c.left >= word && attempt_count < 64;) {
		struct cursor module = c;
		if ((word == 8 ? cursor_le64(&c) : cursor_le32(&c)) != s->table_vaddr)
			continue;
		if (match_module_data(s, module))
			return 0;
		attempt_count++;
	}
	return -EBADMSG;
}

static int search_file(const struct module_search *s)
{
	const struct elf *elf = s->table->elf;
	const struct elf_section *section = elf_find_section_by_name(elf, ".go.module")
						    ?: elf_find_section_by_name(elf, ".noptrdata");
	int r = section ? search_range(s, section->file_off, section->elf_vaddr, section->size)
			: -EBADMSG;
	for (size_t i = 0; i < MIN(elf->segment_count, GO_SEGMENTS_MAX) && r == -EBADMSG; i++) {
		const struct elf_segment *load = &elf->segments[i];
		if (load->type == PT_LOAD && (load->flags & PF_W))
			r = search_range(s, load->file_off, load->elf_vaddr, load->file_size);
	}
	return r;
}

static int relocate_table(const struct module_search *s)
{
	struct go_region *region = &s->table->region;
	if (!go_region_load(region, 0, region->file.size))
		return -EBADMSG;
	elf_relocations_apply(&s->relocations, s->table_vaddr, region->bytes, region->file.size);
	s->table->relocated = true;
	return 0;
}

int go_table_find_bases(struct go_table *t, uint64_t table_vaddr)
{
	struct module_search s = { .table = t, .table_vaddr = table_vaddr };
	bool has_absolute_addresses = t->magic == GO_MAGIC_1_16;

	// Most linkers also store the final pointer at each relocation target, so try without
	// relocations first.
	int r = has_absolute_addresses ? 0 : search_file(&s);
	if (t->elf->type != ET_DYN || (!has_absolute_addresses && r != -EBADMSG))
		return r;

	r = elf_relocations_init(&s.relocations, t->elf);
	if (r == 0)
		r = has_absolute_addresses ? relocate_table(&s) : search_file(&s);
	elf_relocations_deinit(&s.relocations);
	return r;
}
