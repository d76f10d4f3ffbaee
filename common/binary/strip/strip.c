#include "common/binary/strip/strip.h"

#include "common/binary/elf/debug_link.h"
#include "common/binary/elf/minidebug.h"
#include "common/binary/strip/dwarf_filter.h"
#include "common/binary/strip/section_filter.h"

#define CHUNK_BYTES (4096 * sizeof(Elf64_Sym))
#define SECTION_ALIGNMENT 8

typedef int filter_function(struct dwarf_filter *dwarf, struct section_filter *section);

static int erase_remainder(struct section_filter *f)
{
	int r = section_filter_write(f);
	while (r == 0 && section_filter_get_remaining(f)) {
		r = section_filter_read(f, CHUNK_BYTES);
		if (r == 0)
			memset(f->chunk.data, 0, f->chunk.size);
		r = r ?: section_filter_write(f);
	}
	return r;
}

static int filter_units(struct dwarf_filter *dwarf, struct section_filter *f,
			int (*filter_unit)(struct dwarf_filter *, uint64_t, struct buffer *))
{
	int r = 0;
	while (r == 0 && section_filter_get_remaining(f)) {
		uint64_t offset = f->offset;
		r = section_filter_read(f, 4);
		struct cursor c = buffer_cursor(&f->chunk);
		if (r == 0 && cursor_le32(&c) == UINT32_MAX) // 64-bit DWARF
			r = section_filter_read(f, 8);
		c = buffer_cursor(&f->chunk);
		uint64_t length = read_initial_length(&c, &(struct dwarf_format){});
		if (r < 0 || length > section_filter_get_remaining(f))
			return r ?: erase_remainder(f);
		r = section_filter_read(f, length) ?: filter_unit(dwarf, offset, &f->chunk);
		r = r ?: section_filter_write(f);
	}
	return r;
}

static int filter_info(struct dwarf_filter *dwarf, struct section_filter *f)
{
	return filter_units(dwarf, f, dwarf_filter_info_unit);
}

static int filter_lines(struct dwarf_filter *dwarf, struct section_filter *f)
{
	return filter_units(dwarf, f, dwarf_filter_line_table);
}

static int filter_abbreviations(struct dwarf_filter *dwarf, struct section_filter *f)
{
	int r = section_filter_read(f, f->size);
	if (r == 0)
		dwarf_filter_abbreviations(&f->chunk);
	return r ?: section_filter_write(f);
}

static int copy_marked_strings(const struct string_marks *marks, struct section_filter *f)
{
	int r = 0;
	for (bool is_in_marked_string = false; r == 0 && section_filter_get_remaining(f);) {
		uint64_t offset = f->offset;
		r = section_filter_read(f, CHUNK_BYTES);
		if (r < 0)
			return r;
		string_marks_apply(marks, offset, f->chunk.data, f->chunk.size,
				   &is_in_marked_string);
		r = section_filter_write(f);
	}
	return r;
}

static int filter_strings(struct dwarf_filter *dwarf, struct section_filter *f)
{
	return copy_marked_strings(dwarf->strings, f);
}

static int filter_line_strings(struct dwarf_filter *dwarf, struct section_filter *f)
{
	return copy_marked_strings(&dwarf->line_strings, f);
}

// The value of an absolute symbol is a constant, from .equ or --defsym for example.
static void clear_absolute_symbols(struct buffer *entries)
{
	Elf64_Sym *symbols = (Elf64_Sym *)entries->data;
	for (size_t i = 0; i < entries->size / sizeof(*symbols); i++)
		if (symbols[i].st_shndx == SHN_ABS && ELF64_ST_TYPE(symbols[i].st_info) != STT_FUNC)
			symbols[i].st_value = 0;
}

static int filter_symbols(struct dwarf_filter *dwarf, struct section_filter *f)
{
	int r = 0;
	while (r == 0 && section_filter_get_remaining(f)) {
		r = section_filter_read(f, CHUNK_BYTES);
		if (r == 0)
			clear_absolute_symbols(&f->chunk);
		r = r ?: section_filter_write(f);
	}
	return r;
}

// The DWARF sections for functions, lines and inlined calls, in the order of writing: a string
// section follows the sections that reference it. Those without a filter hold only addresses,
// offsets and IDs.
static const struct debug_section_type {
	const char *name;
	filter_function *filter;
} DEBUG_SECTION_TYPES[] = {
	{ "info", filter_info },
	{ "line", filter_lines },
	{ "abbrev", filter_abbreviations },
	{ "str", filter_strings },
	{ "line_str", filter_line_strings },
	{ "addr" },
	{ "ranges" },
	{ "rnglists" },
	{ "str_offsets" },
	{ "sup" },
	{ "cu_index" },
};

static const struct elf_section *find_debug_section(const struct elf *elf, const char *name)
{
	const char *suffix = dwarf_get_section_suffix(elf);
	if (*suffix && streq(name, "line")) // a split unit uses its skeleton's line table
		return NULL;
	return dwarf_find_section(elf, name, streq(name, "cu_index") ? "" : suffix);
}

static bool is_in_file(const struct elf *elf, const struct elf_section *s)
{
	return s && s->type != SHT_NOBITS && s->file_off <= elf->file.size &&
	       s->size <= elf->file.size - s->file_off;
}

// Copies the contents of `s`, if it is present. A section of a separate debug file is appended.
static int select_section(struct elf_writer *w, const struct elf *elf, const struct elf_section *s,
			  bool is_filtered)
{
	if (!is_in_file(elf, s))
		return 0;
	struct output_section out = { *s, elf, .is_deferred = is_filtered };
	if (elf != w->header_template)
		return vec_push(&w->sections, out);
	if (s != elf->sections)
		w->sections.items[s - elf->sections] = out;
	return 0;
}

// A debug file has the same code section indexes as the stripped file, so st_shndx needs no
// remapping.
static int select_symbol_table(struct elf_writer *w, const struct elf *elf, uint32_t type)
{
	const struct elf_section *symbols = elf_find_section_by_type(elf, type);
	const struct elf_section *names = symbols ? elf_get_linked_section(elf, symbols) : NULL;
	if (!is_in_file(elf, symbols) || !is_in_file(elf, names) || names->type != SHT_STRTAB)
		return 0;
	int r = select_section(w, elf, names, false) ?: select_section(w, elf, symbols, true);
	if (r == 0 && elf != w->header_template)
		w->sections.items[w->sections.count - 1].header.link = w->sections.count - 2;
	return r;
}

// .gnu_debugdata can hold any section, so only its symbol table is copied. A corrupt one is
// omitted.
static int add_minidebug_symbols(struct elf_writer *w)
{
	_cleanup_(buffer_deinit) struct buffer symbols = {}, names = {};
	int r = minidebug_read_symbols(w->header_template, &symbols, &names);
	if (r < 0)
		return r == -ENOENT || r == -EBADMSG || r == -EFBIG ? 0 : r;
	clear_absolute_symbols(&symbols);
	r = elf_writer_add_bytes(w, (struct elf_section){ ".strtab", SHT_STRTAB }, &names);
	struct elf_section header = { ".symtab", SHT_SYMTAB, .link = r,
				      .alignment = SECTION_ALIGNMENT,
				      .entry_size = sizeof(Elf64_Sym) };
	r = r < 0 ? r : elf_writer_add_bytes(w, header, &symbols);
	return MIN(r, 0);
}

static int select_debug_data(struct elf_writer *w, const struct elf *elf)
{
	int r = select_section(w, elf, elf_find_section_by_name(elf, ".gnu_debugaltlink"), false);
	for (size_t i = 0; r == 0 && i < ARRAY_SIZE(DEBUG_SECTION_TYPES); i++)
		r = select_section(w, elf, find_debug_section(elf, DEBUG_SECTION_TYPES[i].name),
				   DEBUG_SECTION_TYPES[i].filter);
	return r;
}

static int add_empty_sections(struct elf_writer *w)
{
	const struct elf *elf = w->header_template;
	int r = vec_push(&w->sections, (struct output_section){ .header.name = "" });
	for (size_t i = 1; r == 0 && i < elf->section_count; i++) {
		struct output_section out = { elf->sections[i] };
		if (streq(out.header.name, ".shstrtab")) // the writer adds its own
			out.header.name = "";
		r = vec_push(&w->sections, out);
	}
	return r;
}

int strip_select_sections(struct elf_writer *w, const struct elf *debug, bool with_debug_data)
{
	static const char *const copied[] = { ".note.gnu.build-id", ".note.go.buildid", ".rela.plt",
					      DEBUG_LINK_SECTION };
	const struct elf *elf = w->header_template;
	int r = add_empty_sections(w);
	for (size_t i = 0; r == 0 && i < ARRAY_SIZE(copied); i++)
		r = select_section(w, elf, elf_find_section_by_name(elf, copied[i]), false);

	bool has_symtab = elf_find_section_by_type(elf, SHT_SYMTAB);
	r = r ?: select_symbol_table(w, elf, SHT_DYNSYM);
	r = r ?: select_symbol_table(w, debug && !has_symtab ? debug : elf, SHT_SYMTAB);
	if (r == 0 && !debug && !has_symtab)
		r = add_minidebug_symbols(w);
	return r ?: with_debug_data ? select_debug_data(w, debug ?: elf) : 0;
}

static bool is_symbol_table(const struct output_section *s)
{
	return s->header.type == SHT_SYMTAB || s->header.type == SHT_DYNSYM;
}

void strip_omit_debug_data(struct elf_writer *w)
{
	vec_foreach(s, &w->sections)
		if (skip_prefix(s->header.name, ".debug_") ||
		    skip_prefix(s->header.name, ".zdebug_"))
			*s = (struct output_section){ s->header, .bytes = s->bytes };
}

uint64_t strip_get_size_limit(const struct elf_writer *w)
{
	uint64_t size = elf_writer_get_size(w);
	vec_foreach(s, &w->sections)
		if (s->is_deferred)
			size += section_filter_get_size_limit(s->from, &s->header) +
				SECTION_ALIGNMENT;
	return size;
}

// A corrupt section, or one with an unknown compression, is omitted.
static int append_section(const struct elf_writer *w, const struct output_section *s,
			  filter_function *filter, struct dwarf_filter *dwarf, int fd)
{
	off_t size = lseek(fd, 0, SEEK_END), start = roundup(size, SECTION_ALIGNMENT);
	if (size < 0 || ftruncate(fd, start) < 0 || lseek(fd, start, SEEK_SET) < 0)
		return -errno;
	_cleanup_(section_filter_deinit) struct section_filter f = {};
	int r = section_filter_init(&f, s->from, &s->header, fd) ?: filter(dwarf, &f);
	if (r == -EBADMSG || r == -ENOTSUP)
		return ftruncate(fd, size) < 0 ? -errno : 0;
	return r ?: elf_writer_complete_section(w, s, start, lseek(fd, 0, SEEK_CUR) - start, fd);
}

// `elf` is the source of the debug data.
static int append_debug_sections(const struct elf_writer *w, const struct elf *elf,
				 struct string_marks *strings, int fd)
{
	_cleanup_(string_marks_deinit) struct string_marks own_strings = {};
	_cleanup_(dwarf_filter_deinit) struct dwarf_filter dwarf = { strings ?: &own_strings };
	int r = strings ? 0 : string_marks_init(&own_strings, elf, find_debug_section(elf, "str"));
	r = r ?: dwarf_filter_init(&dwarf, elf);
	for (const struct debug_section_type *type = DEBUG_SECTION_TYPES; type->filter; type++) {
		const struct elf_section *source = find_debug_section(elf, type->name);
		vec_foreach(s, &w->sections)
			if (r == 0 && source && s->is_deferred && !is_symbol_table(s) &&
			    s->header.name == source->name)
				r = append_section(w, s, type->filter, &dwarf, fd);
	}
	return r;
}

int strip_write(const struct elf_writer *w, struct string_marks *strings, int fd)
{
	const struct elf *dwarf_source = NULL;
	int r = elf_writer_write(w, fd);
	vec_foreach(s, &w->sections) {
		if (r == 0 && s->is_deferred && is_symbol_table(s))
			r = append_section(w, s, filter_symbols, NULL, fd);
		else if (s->is_deferred)
			dwarf_source = s->from;
	}
	return r ?: dwarf_source ? append_debug_sections(w, dwarf_source, strings, fd) : 0;
}

static int scan_section(struct dwarf_filter *dwarf, const struct elf *elf, const char *name,
			filter_function *filter)
{
	const struct elf_section *section = find_debug_section(elf, name);
	_cleanup_(section_filter_deinit) struct section_filter f = {};
	return section ? section_filter_init(&f, elf, section, -1) ?: filter(dwarf, &f) : 0;
}

int strip_mark_alt_strings(const struct elf *referrer, struct string_marks *alt_strings)
{
	_cleanup_(dwarf_filter_deinit) struct dwarf_filter dwarf = { .alt_strings = alt_strings };
	int r = dwarf_filter_init(&dwarf, referrer);
	r = r ?: scan_section(&dwarf, referrer, "info", filter_info);
	return r ?: scan_section(&dwarf, referrer, "line", filter_lines);
}
