#include "uploader/output/json.h"

#include <inttypes.h>

#include "common/text.h"

void json_append_string(struct buffer *out, const char *text)
{
	buffer_append(out, "\"", 1);
	text_append_json(out, text, strlen(text));
	buffer_append(out, "\"", 1);
}

void json_append_member(struct buffer *out, const char *name, const char *text)
{
	buffer_append(out, ",\"", 2);
	buffer_append(out, name, strlen(name));
	buffer_append(out, "\":", 2);
	if (*text)
		json_append_string(out, text);
	else
		buffer_append(out, "null", 4);
}

void json_append_number(struct buffer *out, const char *name, uint64_t number)
{
	if (number)
		buffer_printf(out, ",\"%s\":%" PRIu64, name, number);
	else
		buffer_printf(out, ",\"%s\":null", name);
}

static void append_frame(struct buffer *out, const struct profile *p,
			 const struct location *location, const struct line *line, bool inlined)
{
	const struct function *function = &p->functions.items[line->function];
	const struct mapping *mapping = &p->mappings.items[location->mapping];

	buffer_printf(out, "{\"type\":\"%s\"", frame_type_name(location->type));
	json_append_member(out, "function", profile_get_string(p, function->name));
	json_append_member(out, "file", profile_get_string(p, function->file));
	json_append_number(out, "line", line->line);
	json_append_number(out, "column", line->column);
	json_append_number(out, "start_line", function->start_line);
	buffer_printf(out, ",\"inlined\":%s", inlined ? "true" : "false");
	json_append_member(out, "object", profile_get_string(p, mapping->path));
	json_append_member(out, "build_id", profile_get_string(p, mapping->gnu_build_id));
	json_append_member(out, "go_build_id", profile_get_string(p, mapping->go_build_id));
	json_append_member(out, "htlhash", profile_get_string(p, mapping->htlhash));
	buffer_printf(out, ",\"address\":%" PRIu64 "}", location->address);
}

void json_append_frames(struct buffer *out, const struct profile *p, uint32_t location)
{
	const struct location *l = &p->locations.items[location];
	uint32_t count = MAX(l->line_count, 1); // entry 0 of `lines` means unknown
	for (uint32_t i = 0; i < count; i++) {
		if (i)
			buffer_append(out, ",", 1);
		append_frame(out, p, l, &p->lines.items[l->first_line + i], i + 1 < count);
	}
}
