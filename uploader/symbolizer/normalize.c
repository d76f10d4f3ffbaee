#include "uploader/symbolizer/normalize.h"

#include "uploader/symbolizer/core/demangle.h"

static uint32_t normalize_function(struct profile *p, uint32_t index, bool is_go, bool no_demangle)
{
	struct function f = p->functions.items[index];
	_cleanup_(buffer_deinit) struct buffer display_name = {};
	const char *name = profile_get_string(p, f.name);
	if (no_demangle) {
		f.name = f.system_name ?: f.name;
	} else if (is_go ? go_append_display_name(&display_name, name)
			 : demangle(name, &display_name)) {
		f.system_name = f.system_name ?: f.name;
		f.name = profile_add_bytes(p, display_name.data, display_name.size);
	}
	p->failed |= display_name.failed;
	return f.name == p->functions.items[index].name ? index : profile_add_function(p, &f);
}

void normalize_imported_names(struct profile *p, size_t first, bool no_demangle)
{
	_cleanup_free_ uint32_t *normalized = calloc(p->functions.count, sizeof(*normalized));
	p->failed |= !normalized;
	for (size_t i = first; i < p->locations.count && !p->failed; i++) {
		const struct location *l = &p->locations.items[i];
		if (l->mapping && p->mappings.items[l->mapping].space != ADDRESS_FOREIGN)
			continue;
		for (uint32_t line_index = l->first_line;
		     line_index < l->first_line + l->line_count; line_index++) {
			uint32_t *function = &p->lines.items[line_index].function;
			if (!normalized[*function])
				normalized[*function] = normalize_function(
					p, *function, l->type == FRAME_GO, no_demangle);
			*function = normalized[*function];
		}
	}
}
