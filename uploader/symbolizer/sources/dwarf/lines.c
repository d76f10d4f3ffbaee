#include "uploader/symbolizer/sources/dwarf/lines.h"

#include "common/sorted.h"

#define PATHS_MAX (1u << 19)
#define INSTRUCTION_SIZE_MAX 64
#define MD5_SIZE 16

enum {
	DW_LNS_extended,
	DW_LNS_copy,
	DW_LNS_advance_pc,
	DW_LNS_advance_line,
	DW_LNS_set_file,
	DW_LNS_set_column,
	DW_LNS_negate_stmt,
	DW_LNS_set_basic_block,
	DW_LNS_const_add_pc,
	DW_LNS_fixed_advance_pc,
};

enum {
	DW_LNE_end_sequence = 1,
	DW_LNE_set_address,
	DW_LNE_set_discriminator = 4,
};

enum {
	DW_LNCT_path = 1,
	DW_LNCT_directory_index,
	DW_LNCT_MD5 = 5,
};

void line_table_deinit(struct line_table *t)
{
	vec_deinit(&t->directories);
	vec_deinit(&t->files);
	interner_deinit(&t->comp_dir_offsets);
	vec_deinit(&t->comp_dirs);
	buffer_deinit(&t->path);
}

// Before DWARF 5, the lists are indexed from 1 and terminated by an empty name.
static int read_legacy_path_entries(struct line_table *t, struct cursor *c,
				    struct path_entries *out)
{
	for (struct path_entry entry = {}; !c->failed;) {
		if (out->count == PATHS_MAX)
			return -EFBIG;
		if (vec_push(out, entry) < 0)
			return -ENOMEM;
		entry.name = (struct value){ t->program_off - c->left, VALUE_INLINE_STRING };
		if (!*cursor_string(c))
			break;
		if (out == &t->files) {
			entry.directory = cursor_uleb(c);
			cursor_uleb(c); // time
			cursor_uleb(c); // size
		}
	}
	return 0;
}

static int read_path_entries(struct line_table *t, struct cursor *c, struct path_entries *out)
{
	if (t->format.version < 5)
		return read_legacy_path_entries(t, c, out);
	struct {
		uint64_t content;
		struct form form;
	} columns[UINT8_MAX];
	uint8_t column_count = cursor_u8(c);
	for (size_t i = 0; i < column_count; i++) {
		columns[i].content = cursor_uleb(c);
		columns[i].form = form_lookup(cursor_uleb(c), t->format);
	}
	uint64_t count = cursor_uleb(c);
	if (count > MIN(PATHS_MAX, c->left) ||
	    !dwarf_file_charge_steps(t->unit->file, count * column_count))
		return -EBADMSG;
	if (vec_reserve(out, count) < 0)
		return -ENOMEM;

	while (out->count < count) {
		struct path_entry entry = {};
		for (size_t i = 0; i < column_count; i++) {
			if (columns[i].content == DW_LNCT_MD5 &&
			    columns[i].form.encoding == MD5_SIZE)
				entry.md5_off = t->program_off - c->left;
			struct value v =
				form_read_value(c, columns[i].form, t->format, t->program_off);
			if (columns[i].content == DW_LNCT_path)
				entry.name = v;
			else if (columns[i].content == DW_LNCT_directory_index)
				entry.directory = v.number;
		}
		out->items[out->count++] = entry;
	}
	return 0;
}

// `c` contains the header fields after header_length.
static int read_header(struct line_table *t, struct cursor c)
{
	t->instruction_size = cursor_u8(&c);
	cursor_take(&c, t->format.version >= 4 ? 2 : 1); // operations per instruction, is_stmt
	t->line_base = (int8_t)cursor_u8(&c);
	t->line_range = cursor_u8(&c);
	t->opcode_base = cursor_u8(&c);
	if (!t->line_range || !t->opcode_base)
		return -EBADMSG;
	cursor_copy(&c, t->operand_counts + 1, t->opcode_base - 1);
	int r = read_path_entries(t, &c, &t->directories) ?: read_path_entries(t, &c, &t->files);
	return r ?: c.failed ? -EBADMSG : 0;
}

// Appends a component to `t->path`, or replaces the path if the component is absolute.
static int append_component(struct line_table *t, struct value v, enum debug_section source_section)
{
	struct buffer *path = &t->path;
	size_t old_size = path->size;
	if (path->size && path->data[path->size - 1] != '/')
		buffer_append(path, "/", 1);
	size_t start = path->size;
	int r = unit_append_string(t->unit, v, source_section, path);
	if (r == 0 && path->size == start) {
		path->size = old_size;
	} else if (r == 0 && path->data[start] == '/') {
		path->size -= start;
		memmove(path->data, path->data + start, path->size);
	}
	return r;
}

static int read_comp_dir(struct line_table *t, const struct die *root, struct batch *b)
{
	bool is_in_table = t->format.version >= 5 && t->directories.count;
	struct value v =
		is_in_table ? t->directories.items[0].name : die_get_value(root, AT_COMP_DIR);
	uint32_t cached_index;
	if (v.class == VALUE_STRING &&
	    interner_find(&t->comp_dir_offsets, &v.number, 8, &cached_index)) {
		t->comp_dir = t->comp_dirs.items[cached_index];
		return 0;
	}
	t->path.size = 0;
	int r = append_component(t, v, is_in_table ? DEBUG_LINE : DEBUG_INFO)
			?: batch_add_string(b, (const char *)t->path.data, t->path.size,
					    &t->comp_dir);
	if (r == 0 && v.class == VALUE_STRING)
		r = vec_push(&t->comp_dirs, t->comp_dir)
			    ?: interner_add(&t->comp_dir_offsets, &v.number, 8, &cached_index);
	return MIN(r, 0);
}

int line_table_open(struct line_table *t, const struct unit *u, const struct die *root,
		    struct batch *b)
{
	t->unit = u;
	t->program_off = t->end = t->directories.count = t->files.count = 0;
	if (!root->classes[AT_STMT_LIST])
		return 0;

	struct section *section = &u->file->sections[DEBUG_LINE];
	uint64_t offset = root->numbers[AT_STMT_LIST];
	struct cursor c = section_view(section, offset, INSTRUCTION_SIZE_MAX);
	offset += c.left;
	t->format = u->format;
	uint64_t length = read_initial_length(&c, &t->format), start = offset - c.left;
	uint16_t version = cursor_le16(&c);
	cursor_take(&c, version >= 5 ? 2 : 0); // sizes of an address and a segment selector
	uint64_t header_size = read_sized_uint(&c, t->format.offset_size);
	offset -= c.left;
	if (c.failed || version < 2 || version > 5 || length > section->size - start ||
	    header_size > UNIT_LOAD_MAX || offset + header_size > start + length)
		return -EBADMSG;
	if (!dwarf_file_charge_steps(u->file, length))
		return -ETIME;

	t->format.version = version;
	t->program_off = offset + header_size;
	t->end = start + length;
	c = section_view(section, offset, MIN(t->end - offset, UNIT_LOAD_MAX));
	return read_header(t, cursor_split(&c, header_size)) ?: read_comp_dir(t, root, b);
}

// If one file of a table has a checksum, all must, so GNU as writes zeros for an unknown one.
static void read_checksum(const struct line_table *t, const struct path_entry *entry,
			  struct source_checksum *checksum)
{
	static const uint8_t zeros[MD5_SIZE];
	struct cursor c =
		section_view(&t->unit->file->sections[DEBUG_LINE], entry->md5_off, MD5_SIZE);
	cursor_copy(&c, checksum->md5, MD5_SIZE);
	checksum->is_known = !c.failed && memcmp(checksum->md5, zeros, MD5_SIZE) != 0;
}

int line_table_get_path(struct line_table *t, uint64_t file, struct batch *b, uint32_t *ret)
{
	struct path_entry *entry = file < t->files.count ? &t->files.items[file] : NULL;
	*ret = entry ? entry->string : 0;
	if (*ret || !entry || !entry->name.class)
		return 0;

	int r = 0;
	t->path.size = 0;
	buffer_append(&t->path, interner_key(&b->lookup->strings, t->comp_dir),
		      interner_key_size(&b->lookup->strings, t->comp_dir));
	if (entry->directory && entry->directory < t->directories.count)
		r = append_component(t, t->directories.items[entry->directory].name, DEBUG_LINE);
	r = r ?: append_component(t, entry->name, DEBUG_LINE)
		?: batch_add_string(b, (const char *)t->path.data, t->path.size, &entry->string);
	*ret = entry->string;
	struct source_checksum *checksum = b->lookup->checksum;
	if (r == 0 && checksum && !checksum->is_known && entry->md5_off &&
	    streq(interner_key(&b->lookup->strings, entry->string), checksum->path))
		read_checksum(t, entry, checksum);
	return r;
}

struct line_state {
	uint64_t address, previous_address;
	struct position registers, previous_row; // `file` is a file index here
	// The first target that no row of this sequence has passed, and its address. Before the
	// first row, `next` is NULL and `limit` is 0.
	struct target *next;
	uint64_t limit;
	size_t unresolved_count;
};

// The slow path of emit_row(): rows far outnumber targets.
static void resolve_passed_targets(struct line_state *m, struct batch *b)
{
	struct target *end = b->targets.items + b->targets.count;
	if (!m->next)
		m->next = code_ranges_contain(b->code, m->address)
				  ? b->targets.items + vec_lower_bound(&b->targets, m->address)
				  : end;
	for (; m->next < end && m->next->address < m->address; m->next++) {
		if (m->next->has_position || m->next->address < m->previous_address)
			continue;
		m->next->position = m->previous_row;
		m->next->has_position = true;
		m->unresolved_count--;
	}
	m->limit = m->next < end ? m->next->address : UINT64_MAX;
}

static inline void emit_row(struct line_state *m, struct batch *b)
{
	if (m->address > m->limit || !m->next)
		resolve_passed_targets(m, b);
	m->previous_row = m->registers;
	m->previous_address = m->address;
	m->registers.discriminator = 0;
}

static void start_sequence(struct line_state *m)
{
	*m = (struct line_state){ .registers = { .file = 1, .line = 1 },
				  .unresolved_count = m->unresolved_count };
}

static void run_extended(struct line_state *m, struct cursor operands, struct batch *b)
{
	uint8_t opcode = cursor_u8(&operands);
	if (opcode == DW_LNE_end_sequence) {
		emit_row(m, b);
		start_sequence(m);
	} else if (opcode == DW_LNE_set_address) {
		m->address = read_sized_uint(&operands, MIN(operands.left, 8));
	} else if (opcode == DW_LNE_set_discriminator) {
		m->registers.discriminator = cursor_uleb(&operands);
	}
}

static inline void run_instruction(const struct line_table *t, struct line_state *m,
				   struct cursor *c, uint32_t reciprocal, struct batch *b)
{
	uint8_t opcode = cursor_u8(c);
	if (opcode >= t->opcode_base) {
		uint32_t special = opcode - t->opcode_base, advance = special * reciprocal >> 16;
		m->address += advance * t->instruction_size;
		m->registers.line += t->line_base + special - advance * t->line_range;
		emit_row(m, b);
	} else if (opcode == DW_LNS_set_column) {
		m->registers.column = cursor_uleb(c);
	} else if (opcode == DW_LNS_advance_line) {
		m->registers.line += cursor_sleb(c);
	} else if (opcode == DW_LNS_copy) {
		emit_row(m, b);
	} else if (opcode == DW_LNS_set_file) {
		m->registers.file = cursor_uleb(c);
	} else if (opcode == DW_LNS_extended) {
		run_extended(m, cursor_split(c, cursor_uleb(c)), b);
	} else if (opcode == DW_LNS_advance_pc) {
		m->address += cursor_uleb(c) * t->instruction_size;
	} else if (opcode == DW_LNS_const_add_pc) {
		m->address += ((255 - t->opcode_base) * reciprocal >> 16) * t->instruction_size;
	} else if (opcode == DW_LNS_fixed_advance_pc) {
		m->address += cursor_le16(c);
	} else {
		for (uint8_t i = 0; i < t->operand_counts[opcode]; i++)
			cursor_uleb(c);
	}
}

static int run_program(const struct line_table *t, struct batch *b)
{
	struct line_state m = { .unresolved_count = b->targets.count };
	start_sequence(&m);
	for (uint64_t offset = t->program_off; offset < t->end && m.unresolved_count;) {
		// Fixed-point reciprocal: (n * reciprocal) >> 16 equals n / line_range for n < 256.
		uint32_t reciprocal = (1 << 16) / t->line_range + 1;
		struct cursor c = section_view(&t->unit->file->sections[DEBUG_LINE], offset,
					       MIN(t->end - offset, 64 * KIB));
		c.left = MIN(c.left, t->end - offset);
		offset += c.left;
		size_t margin = offset < t->end ? 32 * KIB : 0;
		while (c.left > margin && m.unresolved_count)
			run_instruction(t, &m, &c, reciprocal, b);
		if (c.failed)
			return -EBADMSG;
		offset -= c.left;
	}
	return 0;
}

int line_table_run(struct line_table *t, struct batch *b)
{
	int r = run_program(t, b);
	vec_foreach(target, &b->targets)
		if (r == 0 && target->has_position)
			r = line_table_get_path(t, target->position.file, b,
						&target->position.file);
	return r;
}
