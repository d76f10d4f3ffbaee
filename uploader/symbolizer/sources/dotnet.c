#include "uploader/symbolizer/sources/dotnet.h"

#include "format/runtimes/dotnet.h"

#define NESTING_MAX 64

struct name_tables {
	struct cursor ranges, names, text;
};

struct pair {
	uint32_t first, second;
};

static struct pair read_pair(struct cursor pairs, uint64_t index)
{
	pairs = cursor_at(pairs, 8 * index);
	uint64_t both = cursor_le64(&pairs);
	return (struct pair){ both, both >> 32 };
}

static uint32_t find_name_index(const struct name_tables *n, uint32_t offset)
{
	size_t low = 0, high = n->ranges.left / 8;
	while (low < high) {
		size_t middle = (low + high) / 2;
		if (read_pair(n->ranges, middle).first <= offset)
			low = middle + 1;
		else
			high = middle;
	}
	return low ? read_pair(n->ranges, low - 1).second : 0;
}

// Joins the name's components as the runtime's stack traces do. Returns false on corrupt data.
static bool append_name(const struct name_tables *n, uint32_t name, unsigned depth,
			struct buffer *out)
{
	struct pair pair = read_pair(n->names, name);
	if (depth > NESTING_MAX || name >= n->names.left / 8 ||
	    (pair.first && !append_name(n, pair.first, depth + 1, out)))
		return false;
	struct cursor c = cursor_at(n->text, pair.second);
	const char *text = cursor_string(&c);
	buffer_append(out, ".", out->size ? 1 : 0);
	buffer_append(out, text, strlen(text));
	return !c.failed;
}

static void set_method_result(struct lookup *l, size_t index, const struct buffer *text)
{
	struct source_frame frame = { lookup_add_string(l, (const char *)text->data, text->size) };
	lookup_set_result(l, index, &frame, 1);
	l->results[index].is_dotnet = true;
}

int dotnet_symbols_lookup(const struct elf *elf, struct lookup *l)
{
	_cleanup_(buffer_deinit) struct buffer bytes = {}, text = {};
	const struct elf_section *section = elf_find_section_by_name(elf, DOTNET_NAMES_SECTION);
	int r = section ? elf_read_section(elf, section, &bytes) : -ENOENT;
	if (r < 0)
		return r;
	struct name_tables n = { .text = cursor_at(buffer_cursor(&bytes), 8) };
	struct pair counts = read_pair(buffer_cursor(&bytes), 0);
	n.ranges = cursor_split(&n.text, UINT64_C(8) * counts.first);
	n.names = cursor_split(&n.text, UINT64_C(8) * counts.second);
	if (n.text.failed)
		return -EBADMSG;

	for (size_t i = 0; i < l->count; i++) {
		uint64_t offset = l->addresses[i] - section->elf_vaddr;
		uint32_t name = offset <= UINT32_MAX ? find_name_index(&n, offset) : 0;
		text.size = 0;
		if (name && !append_name(&n, name, 0, &text))
			r = -EBADMSG;
		else if (text.size)
			set_method_result(l, i, &text);
	}
	return text.failed ? -ENOMEM : r;
}
