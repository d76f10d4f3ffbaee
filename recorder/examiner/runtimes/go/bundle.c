#include "common/binary/go/bundle.h"
#include "common/binary/go/values.h"
#include "common/binary/strip/strip.h"
#include "recorder/examiner/runtimes/go/go.h"

#define TEXT_PADDING_MAX 64 // bytes around the functions

struct tree {
	uint64_t file_off, size;
};

struct inline_tree_scan {
	VEC(struct tree) trees;
	uint64_t first_off, end_off; // file range that covers all trees
	uint64_t table_size;
	struct go_values indices;
};

static void inline_tree_scan_deinit(struct inline_tree_scan *s)
{
	vec_deinit(&s->trees);
	go_values_deinit(&s->indices);
}

// An inline tree has no length field. Its last record is the highest index that any pc refers to.
static int scan_inline_tree(struct inline_tree_scan *s, struct go_table *t,
			    const struct go_function *f)
{
	int32_t max_index = -1;
	go_values_start(&s->indices, t, f, f->tree_vaddr ? f->inline_values : 0);
	go_values_extend(&s->indices, f->size);
	vec_foreach(run, &s->indices.runs)
		max_index = MAX(max_index, run->value);

	uint64_t count = (int64_t)max_index + 1;
	struct tree tree = { .size = count * go_inlined_call_size(t) };
	if (!count || !go_table_locate_tree(t, f, count, &tree.file_off))
		return 0;
	s->first_off = MIN(s->first_off, tree.file_off);
	s->end_off = MAX(s->end_off, tree.file_off + tree.size);
	return vec_push(&s->trees, tree);
}

static int scan_functions(struct inline_tree_scan *s, struct go_table *t)
{
	s->table_size = t->directory.pos + t->directory.left - t->region.bytes;
	for (uint32_t i = 0; i < t->function_count; i++) {
		struct go_function f;
		if (!go_table_read_function(t, i, &f))
			continue;
		s->table_size = MAX(s->table_size, f.record_end);
		if (scan_inline_tree(s, t, &f) < 0 || t->out_of_memory)
			return -ENOMEM;
	}
	return 0;
}

static int compare_trees(const void *a, const void *b)
{
	return COMPARE(((const struct tree *)a)->file_off, ((const struct tree *)b)->file_off);
}

static int copy_trees(struct inline_tree_scan *s, const struct elf *elf, struct buffer *out)
{
	int r = s->trees.count ? elf_read(elf, s->first_off, s->end_off - s->first_off, out) : 0;
	if (r < 0)
		return r;
	vec_sort(&s->trees, compare_trees);
	uint64_t covered_end = 0;
	vec_foreach(tree, &s->trees) {
		uint64_t start = tree->file_off - s->first_off;
		if (start > covered_end)
			memset(out->data + covered_end, 0, start - covered_end);
		covered_end = MAX(covered_end, start + tree->size);
	}
	return 0;
}

static int add_section(struct elf_writer *w, const char *name, struct buffer *bytes)
{
	struct elf_section header = { .name = name, .type = SHT_PROGBITS, .alignment = 8 };
	int r = bytes->size ? elf_writer_add_bytes(w, header, bytes) : 0;
	return MIN(r, 0);
}

static int add_note(struct elf_writer *w, uint64_t text_vaddr, uint64_t gofunc_vaddr,
		    uint64_t trees_vaddr)
{
	uint64_t bases[] = { htole64(text_vaddr), htole64(gofunc_vaddr), htole64(trees_vaddr) };
	int r = elf_writer_add_note(w, GO_NOTE_SECTION, GO_NOTE_OWNER, GO_NOTE_TYPE, bases,
				    sizeof(bases));
	return MIN(r, 0);
}

static int add_table(struct elf_writer *w, struct go_table *t)
{
	_cleanup_(inline_tree_scan_deinit) struct inline_tree_scan s = { .first_off = UINT64_MAX };
	_cleanup_(buffer_deinit) struct buffer table = {}, trees = {};
	int r = scan_functions(&s, t) ?: copy_trees(&s, t->elf, &trees);
	if (r < 0)
		return r;
	if (!go_region_load(&t->region, 0, s.table_size))
		return -EBADMSG;

	table = (struct buffer){ take_ptr(&t->region.bytes), s.table_size, s.table_size };
	uint64_t trees_vaddr = t->trees.elf_vaddr + s.first_off - t->trees.file_off;
	r = add_section(w, GO_TABLE_SECTION, &table) ?: add_section(w, GO_TREES_SECTION, &trees);
	return r ?: add_note(w, t->text_vaddr, t->gofunc_vaddr, trees_vaddr);
}

// Returns whether the table covers all code but the PLT, as in the output of Go's own linker.
static bool covers_all_code(const struct go_table *t)
{
	uint64_t start = go_table_get_entry_vaddr(t, 0),
		 end = go_table_get_entry_vaddr(t, t->function_count);
	for (size_t i = 0; i < t->elf->section_count; i++) {
		const struct elf_section *s = &t->elf->sections[i];
		if (s->flags & SHF_EXECINSTR && !streq(s->name, ".plt") &&
		    (s->elf_vaddr + TEXT_PADDING_MAX < start ||
		     s->elf_vaddr + s->size > end + TEXT_PADDING_MAX))
			return false;
	}
	return true;
}

// The table takes precedence over DWARF, so DWARF is needed only for code outside it.
int go_add_to_bundle(const struct elf *elf, struct elf_writer *w)
{
	_cleanup_(go_table_freep) struct go_table *t = NULL;
	int r = go_table_new(elf, &t);
	bool is_dwarf_redundant = r == 0 && covers_all_code(t);
	r = r ?: add_table(w, t);
	if (r == 0 && is_dwarf_redundant)
		strip_omit_debug_data(w);
	if (r == -ENOENT)
		return 0;
	return r < 0 && r != -ENOMEM ? add_note(w, 0, 0, 0) : r;
}
