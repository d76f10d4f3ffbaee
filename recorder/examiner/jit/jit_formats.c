#include "recorder/examiner/jit/jit_formats.h"

#include <ctype.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "recorder/ipc/examiner_protocol.h"

#define WINDOW_BYTES (64 * KIB)
#define LINE_BYTES_MAX (16 * KIB)
#define LINES_BYTES_MAX MIB
#define MOVE_SEARCH_MAX 65536 // entries searched for the source of a JIT_CODE_MOVE

#define JITDUMP_MAGIC 0x4a695444
#define JITDUMP_HEADER_BYTES 40
#define RECORD_HEADER_BYTES 16
#define LOAD_NAME_OFFSET 56

// V8 writes this value to the header's padding field, and adds to each line entry's address the
// size of the ELF header that `perf inject` puts before the code.
#define V8_PADDING 0xdeadbeef
#define V8_LINE_BIAS 64

enum {
	JIT_CODE_LOAD,
	JIT_CODE_MOVE,
	JIT_CODE_DEBUG_INFO,
};

struct cursor jit_file_read_at(struct jit_file *f, uint64_t offset, size_t size)
{
	uint64_t left = f->range.size - MIN(offset, f->range.size);
	size = MIN(size, left);
	if (offset < f->window_offset || offset + size > f->window_offset + f->window.size) {
		size_t read_size = MIN(MAX(size, WINDOW_BYTES), left);
		f->window.size = 0;
		f->window_offset = offset;
		if (buffer_reserve(&f->window, read_size) &&
		    file_range_read(&f->range, offset, read_size, f->window.data) == 0)
			f->window.size = read_size;
	}
	return cursor_at(buffer_cursor(&f->window), offset - f->window_offset);
}

void jit_file_init(struct jit_file *f)
{
	struct cursor c = jit_file_read_at(f, 0, JITDUMP_HEADER_BYTES);
	f->is_jitdump = cursor_le32(&c) == JITDUMP_MAGIC;
	c = cursor_at(c, 12);
	f->line_bias = cursor_le32(&c) == V8_PADDING ? V8_LINE_BIAS : 0;
}

// Returns the name at `offset` without its line terminator, or an empty cursor if it exceeds
// JIT_TEXT_MAX.
static struct cursor read_name(struct jit_file *f, uint64_t offset)
{
	struct cursor c = jit_file_read_at(f, offset, JIT_TEXT_MAX + 1);
	size_t size = 0;
	while (size < c.left && size <= JIT_TEXT_MAX && c.pos[size] &&
	       (f->is_jitdump || (c.pos[size] != '\n' && c.pos[size] != '\r')))
		size++;
	return cursor_of(c.pos, size <= JIT_TEXT_MAX ? size : 0);
}

static int add_entry(struct jit_file *f, struct jit_entry entry, struct jit_entries *entries)
{
	struct cursor name =
		entry.name_offset ? read_name(f, entry.name_offset) : (struct cursor){};
	entry.name_hash = XXH3_64bits(name.pos, name.left);
	return vec_push(entries, entry) ?: 1;
}

// ---- Perf maps: lines of START SIZE NAME

// Consumes a hexadecimal number, with an optional 0x prefix, and the blanks after it.
static uint64_t take_hex(struct cursor *c)
{
	if (c->left > 2 && c->pos[0] == '0' && tolower(c->pos[1]) == 'x')
		cursor_take(c, 2);
	uint64_t value = 0;
	size_t digits = 0;
	for (; c->left && isxdigit(*c->pos) && value >> 60 == 0; digits++) {
		uint8_t digit = cursor_u8(c);
		value = value << 4 | (isdigit(digit) ? digit - '0' : tolower(digit) - 'a' + 10);
	}
	if (!digits || !c->left || !isblank(*c->pos))
		cursor_fail(c);
	while (c->left && isblank(*c->pos))
		cursor_u8(c);
	return value;
}

static int read_perf_map_line(struct jit_file *f, struct jit_position *p, struct jit_entry entry,
			      struct jit_entries *entries)
{
	struct cursor c = jit_file_read_at(f, p->offset, LINE_BYTES_MAX);
	const uint8_t *end = c.left ? memchr(c.pos, '\n', c.left) : NULL;
	if (!end && c.left < LINE_BYTES_MAX)
		return 0;
	c.left = end ? (size_t)(end - c.pos) : c.left;
	p->offset += c.left + (end != NULL);

	while (c.left && (isblank(*c.pos) || *c.pos >= 0x80)) // also a byte order mark
		cursor_u8(&c);
	entry.start = take_hex(&c);
	uint64_t size = take_hex(&c);
	entry.size = size;
	entry.name_offset = p->offset - (end != NULL) - c.left;
	return c.failed || size > UINT32_MAX ? 1 : add_entry(f, entry, entries);
}

// ---- jitdump

static int add_move(struct jit_file *f, struct cursor c, struct jit_entry entry,
		    struct jit_entries *entries)
{
	entry.start = cursor_le64(&c);
	struct jit_entry moved = entry;
	moved.start = cursor_le64(&c);
	moved.size = entry.size = cursor_le64(&c);
	for (size_t i = entries->count; i-- && entries->count - i < MOVE_SEARCH_MAX;) {
		if (entries->items[i].start == entry.start) {
			moved.name_offset = entries->items[i].name_offset;
			moved.lines_offset = entries->items[i].lines_offset;
			break;
		}
	}
	int r = add_entry(f, entry, entries); // no name: invalidates the old address range
	return r < 0 ? r : add_entry(f, moved, entries);
}

static int read_jitdump_record(struct jit_file *f, struct jit_position *p, struct jit_entry entry,
			       struct jit_entries *entries)
{
	uint64_t record_offset = p->offset;
	struct cursor c = jit_file_read_at(f, record_offset, 64);
	if (!record_offset) // after its magic, the file header has its size field where a record
			    // does
		cursor_le32(&c);
	uint32_t kind = cursor_le32(&c), size = cursor_le32(&c);
	if (c.failed || size < RECORD_HEADER_BYTES || size > f->range.size - record_offset)
		return 0;
	p->offset += size;
	if (!record_offset)
		return 1;

	cursor_le64(&c); // timestamp; the file does not specify its clock
	if (kind == JIT_CODE_DEBUG_INFO) {
		p->lines_code_address = cursor_le64(&c);
		p->lines_offset = record_offset;
	}
	c = cursor_at(c, 16); // pid, tid and vma
	if (kind == JIT_CODE_MOVE && size >= 64)
		return add_move(f, c, entry, entries);
	if (kind != JIT_CODE_LOAD || size <= LOAD_NAME_OFFSET)
		return 1;

	entry.start = cursor_le64(&c);
	entry.size = cursor_le64(&c);
	entry.name_offset = record_offset + LOAD_NAME_OFFSET;
	entry.lines_offset = p->lines_code_address == entry.start ? p->lines_offset : 0;
	p->lines_offset = 0;
	return add_entry(f, entry, entries);
}

int jit_file_read_entry(struct jit_file *f, struct jit_position *position, uint64_t since_boot_ns,
			struct jit_entries *entries)
{
	struct jit_entry entry = { .since_boot_ns = since_boot_ns };
	return (f->is_jitdump ? read_jitdump_record : read_perf_map_line)(f, position, entry,
									  entries);
}

// Appends the source file and line of the last debug entry at or before code offset `offset`.
static void append_source_location(struct jit_file *f, uint64_t record_offset, uint64_t offset,
				   struct buffer *out)
{
	struct cursor c = cursor_at(jit_file_read_at(f, record_offset, RECORD_HEADER_BYTES), 4);
	uint32_t size = cursor_le32(&c), line = 0;
	c = jit_file_read_at(f, record_offset, MIN(size, LINES_BYTES_MAX));
	c = cursor_at(cursor_split(&c, size), RECORD_HEADER_BYTES);

	const char *file = "";
	uint64_t address = cursor_le64(&c) + f->line_bias + offset;
	for (uint64_t rows = cursor_le64(&c); rows && cursor_le64(&c) <= address; rows--) {
		uint32_t row_line = cursor_le64(&c); // the upper 32 bits are the column
		const char *row_file = cursor_string(&c);
		if (c.failed)
			return;
		line = row_line;
		file = streq(row_file, "\xff") ? file : row_file;
	}
	if (strlen(file) > JIT_TEXT_MAX)
		return;
	buffer_append(out, file, strlen(file) + 1);
	buffer_le(out, line, 4);
}

void jit_file_append_code_record(struct jit_file *f, const struct jit_entry *entry,
				 uint64_t address, struct buffer *out)
{
	struct cursor name =
		entry->name_offset ? read_name(f, entry->name_offset) : (struct cursor){};
	if (!name.left)
		return;
	buffer_append(out, name.pos, name.left);
	buffer_le(out, 0, 1);
	if (entry->lines_offset)
		append_source_location(f, entry->lines_offset, address - entry->start, out);
}
