#include "common/binary/go/table.h"

#define HEADER_SIZE_MAX 72
#define STRING_MAX MIB

enum {
	PCDATA_INLINE_INDEX = 2,
	FUNCDATA_INLINE_TREE = 3,
	FLAG_WRITES_SP = 2,
};

void go_table_free(struct go_table *t)
{
	if (!t)
		return;
	go_region_deinit(&t->region);
	free(t);
}

// The size of the fields that were addresses until Go 1.18 made them offsets.
static size_t get_address_size(const struct go_table *t)
{
	return t->magic == GO_MAGIC_1_16 ? t->elf->word_size : 4;
}

static inline uint64_t read_address(const struct go_table *t, struct cursor *c)
{
	return get_address_size(t) == 4 ? cursor_le32(c) : cursor_le64(c);
}

static struct cursor read_subtable(struct go_table *t, enum go_part part, uint64_t offset,
				   uint64_t size)
{
	return go_region_read(&t->region, t->parts[part] + offset, size, t->parts[part + 1]);
}

static struct cursor read_function_record(struct go_table *t, uint64_t offset)
{
	if (offset > UINT32_MAX)
		return (struct cursor){ .failed = true };
	return go_table_read_cached(t, t->parts[GO_FUNCTIONS] + offset, t->parts[GO_PART_COUNT]);
}

int go_table_read_header(struct go_table *t)
{
	struct cursor c = go_region_read(&t->region, 0, HEADER_SIZE_MAX, UINT64_MAX);
	size_t word = t->elf->word_size;
	t->magic = cursor_le32(&c);
	uint16_t padding = cursor_le16(&c);
	t->quantum = cursor_u8(&c);
	if (t->magic >> 8 != 0xffffff || padding || !t->quantum || cursor_u8(&c) != word)
		return -EBADMSG;
	if (t->magic != GO_MAGIC_1_16 && t->magic != GO_MAGIC_1_18 && t->magic != GO_MAGIC_1_20)
		return -ENOTSUP;

	uint64_t count = cursor_le(&c, word);
	cursor_take(&c, word); // the count of files
	t->text_vaddr = t->magic == GO_MAGIC_1_16 ? 0 : cursor_le(&c, word);
	t->parts[GO_PART_COUNT] = t->region.file.size;
	for (int i = 0; i < GO_PART_COUNT; i++)
		t->parts[i] = cursor_le(&c, word);
	for (int i = 0; i < GO_PART_COUNT; i++)
		if (!t->parts[i] || t->parts[i] >= t->parts[i + 1])
			return -EBADMSG;
	if (!count || count > t->region.file.size)
		return -EBADMSG;

	uint64_t size = (2 * count + 1) * get_address_size(t);
	c = read_subtable(t, GO_FUNCTIONS, 0, size);
	t->directory = cursor_split(&c, size);
	t->function_count = count;
	return c.failed ? -EBADMSG : 0;
}

static struct cursor get_directory_entry(const struct go_table *t, uint32_t index)
{
	return cursor_at(t->directory, 2 * get_address_size(t) * index);
}

uint64_t go_table_get_entry_vaddr(const struct go_table *t, uint32_t index)
{
	struct cursor c = get_directory_entry(t, index);
	return t->text_vaddr + read_address(t, &c);
}

bool go_table_matches_code(const struct go_table *t)
{
	uint64_t first = go_table_get_entry_vaddr(t, 0), last = first;
	for (struct cursor c = t->directory; c.left; read_address(t, &c)) {
		uint64_t entry = t->text_vaddr + read_address(t, &c);
		if (entry < last)
			return false;
		last = entry;
	}
	const struct elf_segment *code = elf_find_load_segment(t->elf, first);
	return code && (code->flags & PF_X) && last - code->elf_vaddr <= code->file_size &&
	       last - first <= INT32_MAX;
}

bool go_table_find_function_index(const struct go_table *t, uint64_t elf_vaddr, uint32_t *ret_index)
{
	uint32_t low = 0, high = t->function_count;
	if (elf_vaddr < go_table_get_entry_vaddr(t, low) ||
	    elf_vaddr >= go_table_get_entry_vaddr(t, high))
		return false;
	while (high - low > 1) {
		uint32_t middle = low + (high - low) / 2;
		if (go_table_get_entry_vaddr(t, middle) <= elf_vaddr)
			low = middle;
		else
			high = middle;
	}
	*ret_index = low;
	return true;
}

// The fixed fields of a _func record are followed by two arrays: pcdata and funcdata.
static void read_pcdata_and_funcdata(struct go_table *t, uint64_t offset, uint32_t pcdata_count,
				     uint8_t funcdata_count, struct go_function *f)
{
	size_t size = get_address_size(t);
	uint64_t funcdata_offset = offset + 4 * (uint64_t)pcdata_count;
	if (funcdata_count)
		funcdata_offset = roundup(funcdata_offset, size);
	f->record_end = t->parts[GO_FUNCTIONS] + funcdata_offset + size * funcdata_count;
	if (pcdata_count <= PCDATA_INLINE_INDEX || funcdata_count <= FUNCDATA_INLINE_TREE)
		return;

	struct cursor c = read_function_record(t, offset + 4 * (size_t)PCDATA_INLINE_INDEX);
	f->inline_values = cursor_le32(&c);
	c = read_function_record(t, funcdata_offset + size * FUNCDATA_INLINE_TREE);
	uint64_t tree = read_address(t, &c);
	if (t->magic == GO_MAGIC_1_16 || tree != UINT32_MAX)
		f->tree_vaddr = t->gofunc_vaddr + tree;
}

static bool mark_damaged(struct go_table *t)
{
	t->damaged = true;
	return false;
}

bool go_table_read_function(struct go_table *t, uint32_t index, struct go_function *ret)
{
	struct cursor c = get_directory_entry(t, index);
	uint64_t entry = read_address(t, &c), offset = read_address(t, &c);
	*ret = (struct go_function){ .elf_vaddr = t->text_vaddr + entry,
				     .size = read_address(t, &c) - entry };

	c = read_function_record(t, offset);
	size_t available = c.left;
	if (read_address(t, &c) != entry)
		return mark_damaged(t);
	ret->name = cursor_le32(&c);
	cursor_take(&c, 8); // args, deferreturn
	ret->sp_values = cursor_le32(&c);
	ret->file_values = cursor_le32(&c);
	ret->line_values = cursor_le32(&c);
	uint32_t pcdata_count = cursor_le32(&c);
	ret->unit = cursor_le32(&c);
	ret->start_line = t->magic == GO_MAGIC_1_20 ? cursor_le32(&c) : 0;
	ret->kind = cursor_u8(&c);
	ret->writes_sp = cursor_le16(&c) & FLAG_WRITES_SP;
	uint8_t funcdata_count = cursor_u8(&c);
	if (c.failed)
		return mark_damaged(t);

	read_pcdata_and_funcdata(t, offset + available - c.left, pcdata_count, funcdata_count, ret);
	return ret->record_end <= t->region.file.size || mark_damaged(t);
}

bool go_table_find_function_by_name(struct go_table *t, const char *name, struct go_function *ret)
{
	for (uint32_t i = 0; i < t->function_count; i++) {
		const char *candidate =
			go_table_read_function(t, i, ret) ? go_table_get_name(t, ret->name) : NULL;
		if (candidate && streq(candidate, name))
			return true;
	}
	return false;
}

// The linker does no tail merging, so an offset into the middle of a string indicates corruption.
static const char *read_string(struct go_table *t, enum go_part part, uint32_t offset)
{
	for (size_t size = 256; size <= STRING_MAX; size *= 64) {
		struct cursor c = read_subtable(t, part, offset ? offset - 1 : 0, size);
		if (offset && cursor_u8(&c))
			break;
		const char *text = cursor_string(&c);
		if (!c.failed)
			return text;
	}
	mark_damaged(t);
	return NULL;
}

const char *go_table_get_name(struct go_table *t, uint32_t name)
{
	return read_string(t, GO_NAMES, name);
}

const char *go_table_get_file(struct go_table *t, const struct go_function *f, int32_t file)
{
	struct cursor c = read_subtable(t, GO_UNITS, 4 * ((uint64_t)f->unit + (uint32_t)file), 4);
	uint32_t offset = cursor_le32(&c);
	return read_string(t, GO_FILES, c.failed ? UINT32_MAX : offset);
}

bool go_table_locate_tree(struct go_table *t, const struct go_function *f, uint64_t count,
			  uint64_t *ret_file_off)
{
	// All inline trees are in one segment.
	const struct elf_segment *load =
		t->trees.type ? NULL : elf_find_load_segment(t->elf, f->tree_vaddr);
	if (load)
		t->trees = *load;
	uint64_t offset = f->tree_vaddr - t->trees.elf_vaddr, size = t->trees.file_size;
	*ret_file_off = t->trees.file_off + offset;
	return (offset <= size && count * go_inlined_call_size(t) <= size - offset) ||
	       mark_damaged(t);
}

bool go_table_read_inlined_call(struct go_table *t, const struct go_function *f, uint32_t index,
				struct go_inlined_call *ret)
{
	uint64_t file_off;
	if (!go_table_locate_tree(t, f, (uint64_t)index + 1, &file_off))
		return false;
	file_off += index * go_inlined_call_size(t);
	struct cursor c = go_cache_read(&t->cache, &t->elf->file, file_off, UINT64_MAX);
	bool is_go_1_20_format = t->magic == GO_MAGIC_1_20;
	cursor_take(&c, is_go_1_20_format ? 0 : 2); // the parent's index
	ret->kind = cursor_u8(&c);
	cursor_take(&c, is_go_1_20_format ? 3 : 9); // padding; formerly file and line
	ret->name = cursor_le32(&c);
	ret->caller_offset = cursor_le32(&c);
	ret->start_line = is_go_1_20_format ? cursor_le32(&c) : 0;
	return !c.failed || mark_damaged(t);
}
