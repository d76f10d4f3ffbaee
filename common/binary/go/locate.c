// Locates a file's pclntab: by section, by symbol, or by a scan that validates each candidate.

#include "common/binary/go/bundle.h"
#include "common/binary/go/module.h"

#define SCAN_ATTEMPTS_MAX 64

static int open_header(struct go_table *t, uint64_t file_off, uint64_t size)
{
	go_region_deinit(&t->region);
	t->relocated = false;
	int r = go_region_init(&t->region, &t->elf->file, file_off, size);
	return r < 0 ? r : go_table_read_header(t);
}

static int open_at_vaddr(struct go_table *t, uint64_t elf_vaddr)
{
	const struct elf_segment *load = elf_find_load_segment(t->elf, elf_vaddr);
	if (!load)
		return -EBADMSG;
	uint64_t segment_off = elf_vaddr - load->elf_vaddr;
	int r = open_header(t, load->file_off + segment_off, load->file_size - segment_off);
	if (r == 0)
		r = go_table_find_bases(t, elf_vaddr);
	return r < 0 || go_table_matches_code(t) ? r : -EBADMSG;
}

static int open_bundle(struct go_table *t)
{
	_cleanup_(buffer_deinit) struct buffer note = {};
	int r = elf_read_note(t->elf, GO_NOTE_OWNER, GO_NOTE_TYPE, &note);
	if (r < 0)
		return r == -ENOENT ? -EBADMSG : r;
	const struct elf_section *table = elf_find_section_by_name(t->elf, GO_TABLE_SECTION);
	const struct elf_section *trees = elf_find_section_by_name(t->elf, GO_TREES_SECTION);
	r = table ? open_header(t, table->file_off, table->size) : -ENOTSUP;
	if (r < 0)
		return r;

	struct cursor c = buffer_cursor(&note);
	t->text_vaddr = cursor_le64(&c);
	t->gofunc_vaddr = cursor_le64(&c);
	t->trees = (struct elf_segment){ .type = PT_LOAD,
					 .elf_vaddr = cursor_le64(&c),
					 .file_off = trees ? trees->file_off : 0,
					 .file_size = trees ? trees->size : 0 };
	return c.failed || !go_table_matches_code(t) ? -EBADMSG : 0;
}

static int find_symbol(const struct elf *elf, const char *symbol_name, uint64_t *ret_vaddr)
{
	const struct elf_section *symtab = elf_find_section_by_type(elf, SHT_SYMTAB);
	const struct elf_section *strtab = symtab ? elf_get_linked_section(elf, symtab) : NULL;
	if (!strtab)
		return -ENOENT;
	_cleanup_(buffer_deinit) struct buffer symbols = {}, names = {};
	int r = elf_read_section(elf, symtab, &symbols) ?: elf_read_section(elf, strtab, &names);
	if (r < 0)
		return r;

	size_t size = strlen(symbol_name) + 1;
	for (struct cursor c = buffer_cursor(&symbols); c.left;) {
		struct elf_symbol symbol = elf_parse_symbol(elf, &c);
		struct cursor name = cursor_at(buffer_cursor(&names), symbol.name);
		if (name.left >= size && memcmp(name.pos, symbol_name, size) == 0) {
			*ret_vaddr = symbol.elf_vaddr;
			return 0;
		}
	}
	return -ENOENT;
}

// Matches the magic number's upper three bytes, the padding, a quantum of 1, 2 or 4, and the word
// size.
static bool is_header_candidate(const struct elf *elf, uint64_t first_word)
{
	uint8_t quantum = first_word >> 48;
	return (first_word & 0xff00fffffffffff0) == ((uint64_t)elf->word_size << 56 | 0xfffffff0) &&
	       (quantum == 1 || quantum == 2 || quantum == 4);
}

// Continues after an invalid candidate, and stores the most specific error in *result.
static void scan_segment(struct go_table *t, const struct elf_segment *load, size_t *attempt_count,
			 int *result)
{
	uint8_t chunk[64 * KIB];
	for (uint64_t done = 0; done < load->file_size; done += sizeof(chunk)) {
		size_t size = MIN(sizeof(chunk), load->file_size - done);
		if (file_range_read(&t->elf->file, load->file_off + done, size, chunk) < 0)
			return;
		for (size_t offset = 0; offset + 8 <= size; offset += 8) {
			struct cursor c = cursor_of(chunk + offset, 8);
			if (!is_header_candidate(t->elf, cursor_le64(&c)))
				continue;
			if (++*attempt_count > SCAN_ATTEMPTS_MAX)
				return;
			int r = open_at_vaddr(t, load->elf_vaddr + done + offset);
			if (r != -EBADMSG || *result == -ENOENT)
				*result = r;
			if (r == 0)
				return;
		}
	}
}

static int open_by_scan(struct go_table *t)
{
	int r = -ENOENT;
	size_t attempt_count = 0;
	for (size_t i = 0; i < MIN(t->elf->segment_count, GO_SEGMENTS_MAX) && r < 0; i++)
		if (t->elf->segments[i].type == PT_LOAD)
			scan_segment(t, &t->elf->segments[i], &attempt_count, &r);
	return r;
}

// Avoids the scan for files that are not Go. Checks two markers, because the build ID is optional
// and some strip tools mangle section names.
static bool has_go_markers(const struct elf *elf)
{
	_cleanup_(buffer_deinit) struct buffer note = {};
	return elf_find_section_by_name(elf, ".noptrdata") ||
	       elf_read_note(elf, "Go", NT_GO_BUILD_ID, &note) == 0;
}

static int open_table(struct go_table *t)
{
	const struct elf *elf = t->elf;
	if (elf_find_section_by_name(elf, GO_NOTE_SECTION))
		return open_bundle(t);

	const struct elf_section *section =
		elf_find_section_by_name(elf, GO_TABLE_SECTION)
			?: elf_find_section_by_name(elf, ".data.rel.ro" GO_TABLE_SECTION);
	if (section)
		return open_at_vaddr(t, section->elf_vaddr);

	bool is_go = has_go_markers(elf);
	if (!is_go && elf->section_count)
		return -ENOENT;
	uint64_t elf_vaddr;
	if (find_symbol(elf, "runtime.pclntab", &elf_vaddr) == 0)
		return open_at_vaddr(t, elf_vaddr);

	// Without Go markers, an invalid candidate is a coincidence and not a corrupt table.
	int r = open_by_scan(t);
	return !is_go && (r == -EBADMSG || r == -ENOTSUP) ? -ENOENT : r;
}

int go_table_new(const struct elf *elf, struct go_table **ret)
{
	_cleanup_(go_table_freep) struct go_table *t = malloc(sizeof(*t));
	if (!t)
		return -ENOMEM;
	memset(t, 0, offsetof(struct go_table, cache.slots)); // unused slots are never faulted in
	t->elf = elf;
	int r = open_table(t);
	if (r == 0)
		*ret = take_ptr(&t);
	return r == -EFBIG ? -EBADMSG : r;
}
