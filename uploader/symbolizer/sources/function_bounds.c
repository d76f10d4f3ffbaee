#include "uploader/symbolizer/sources/function_bounds.h"

#include "format/function_bounds.h"
#include "uploader/symbolizer/core/section.h"

bool elf_has_function_bounds(const struct elf *elf)
{
	return elf_find_section_by_name(elf, FUNCTION_BOUNDS_SECTION);
}

// Returns zeros past the end of `entries`.
static struct function_bounds read_bounds(struct cursor entries, size_t index)
{
	struct function_bounds bounds;
	struct cursor c = cursor_at(entries, index * sizeof(bounds));
	bounds.start = cursor_le32(&c);
	bounds.size = cursor_le32(&c);
	return bounds;
}

// Advances *position, an offset in `s`, past the entries that start at or before `offset`, and sets
// *last to the last of them.
static void skip_entries(struct section *s, uint64_t offset, uint64_t *position,
			 struct function_bounds *last)
{
	for (;;) {
		struct cursor window = section_view(s, *position, sizeof(*last));
		size_t count = window.left / sizeof(*last), low = 0;
		for (size_t high = count; low < high;) {
			size_t middle = (low + high) / 2;
			if (read_bounds(window, middle).start <= offset)
				low = middle + 1;
			else
				high = middle;
		}
		if (!low)
			return;
		*last = read_bounds(window, low - 1);
		*position += low * sizeof(*last);
	}
}

static bool has_function_name(const struct lookup *l, size_t index)
{
	return lookup_is_resolved(l, index) &&
	       l->frames.items[l->results[index].first_frame].function;
}

// Both the addresses and the bounds are ascending, so one pass reads the section.
void function_bounds_lookup(const struct elf *elf, struct lookup *l)
{
	const struct elf_section *header = elf_find_section_by_name(elf, FUNCTION_BOUNDS_SECTION);
	if (!header)
		return;
	_cleanup_(section_deinit) struct section section = {};
	section_init(&section, elf, header);
	struct function_bounds current = {};
	uint64_t position = 0;
	for (size_t i = 0; i < l->count; i++) {
		if (has_function_name(l, i) || l->addresses[i] < header->elf_vaddr)
			continue;
		uint64_t offset = l->addresses[i] - header->elf_vaddr;
		skip_entries(&section, offset, &position, &current);
		if (offset - current.start < current.size)
			l->results[i].function_offset_plus_one = offset - current.start + 1;
	}
}
