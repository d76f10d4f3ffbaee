#include "uploader/report/source/source_map.h"

#include "uploader/codec/json.h"

#define BASE64_DIGITS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
#define VLQ_CONTINUATION 32

// The fields of a segment, each relative to its previous value.
enum {
	FIELD_GENERATED_COLUMN,
	FIELD_SOURCE,
	FIELD_LINE,
	FIELD_COLUMN,
	FIELD_NAME,
	FIELD_COUNT
};

void source_map_deinit(struct source_map *map)
{
	vec_foreach(source, &map->sources)
		free(*source);
	vec_deinit(&map->sources);
	vec_foreach(name, &map->names)
		free(*name);
	vec_deinit(&map->names);
	vec_deinit(&map->segments);
	vec_deinit(&map->line_ends);
}

// Reads a base64 VLQ, whose lowest bit is the sign, and adds it to `*field`.
static bool read_field(const char **text, int64_t *field)
{
	int64_t value = 0, digit = VLQ_CONTINUATION;
	for (unsigned shift = 0; digit & VLQ_CONTINUATION; shift += 5) {
		const char *position = **text ? strchr(BASE64_DIGITS, **text) : NULL;
		if (!position || shift > 30)
			return false;
		digit = position - (const char *)BASE64_DIGITS;
		value |= (digit & ~VLQ_CONTINUATION) << shift;
		++*text;
	}
	*field += value & 1 ? -(value >> 1) : value >> 1;
	return *field >= 0 && *field <= INT32_MAX;
}

static int read_segment(const char **text, int64_t *fields, struct source_map *map)
{
	size_t count = 0;
	for (; **text && **text != ',' && **text != ';'; count++)
		if (count == FIELD_COUNT || !read_field(text, &fields[count]))
			return -EBADMSG;
	bool has_source = count > FIELD_COLUMN;
	if (has_source ? (size_t)fields[FIELD_SOURCE] >= map->sources.count : count != 1)
		return -EBADMSG;
	bool has_name = count > FIELD_NAME && (size_t)fields[FIELD_NAME] < map->names.count;
	has_source = has_source && map->sources.items[fields[FIELD_SOURCE]];
	return vec_push(&map->segments,
			(struct source_map_segment){
				fields[FIELD_GENERATED_COLUMN],
				has_source ? fields[FIELD_SOURCE] : SOURCE_MAP_NO_SOURCE,
				fields[FIELD_LINE],
				fields[FIELD_COLUMN],
				has_name ? fields[FIELD_NAME] : SOURCE_MAP_NO_NAME,
			});
}

static int compare_segments(const void *left, const void *right)
{
	const struct source_map_segment *a = left, *b = right;
	return COMPARE(a->generated_column, b->generated_column);
}

// The format does not require a line's segments to be sorted.
static int finish_line(struct source_map *map)
{
	size_t first = map->line_ends.count ? map->line_ends.items[map->line_ends.count - 1] : 0;
	if (map->segments.count > first)
		qsort(map->segments.items + first, map->segments.count - first,
		      sizeof(*map->segments.items), compare_segments);
	return vec_push(&map->line_ends, map->segments.count);
}

static int read_mappings(const char *text, struct source_map *map)
{
	int64_t fields[FIELD_COUNT] = {};
	int r = 0;
	while (r == 0 && *text) {
		if (*text == ';') {
			fields[FIELD_GENERATED_COLUMN] = 0;
			r = finish_line(map);
		}
		if (*text == ';' || *text == ',')
			text++;
		else
			r = read_segment(&text, fields, map);
	}
	return r ?: finish_line(map);
}

static int read_sources(struct json_object *sources, const char *root, struct source_map *map)
{
	const char *separator = *root && !has_suffix(root, "/") ? "/" : "";
	size_t count = json_object_array_length(sources);
	if (strlen(root) > PATH_MAX)
		return -EBADMSG;
	if (vec_reserve(&map->sources, count) < 0)
		return -ENOMEM;
	for (size_t i = 0; i < count; i++) {
		struct json_object *source = json_object_array_get_idx(sources, i);
		char *url = NULL;
		if (json_object_is_type(source, json_type_string) &&
		    asprintf(&url, "%s%s%s", root, separator, json_object_get_string(source)) < 0)
			return -ENOMEM;
		map->sources.items[map->sources.count++] = url;
	}
	return 0;
}

static int read_names(struct json_object *names, struct source_map *map)
{
	size_t count = names ? json_object_array_length(names) : 0;
	if (vec_reserve(&map->names, count) < 0)
		return -ENOMEM;
	for (size_t i = 0; i < count; i++) {
		char *name =
			strdup(json_object_get_string(json_object_array_get_idx(names, i)) ?: "");
		if (!name)
			return -ENOMEM;
		map->names.items[map->names.count++] = name;
	}
	return 0;
}

int source_map_parse(const char *json, struct source_map *ret)
{
	// A map may start with a byte order mark, or with a line that prevents its use as a script.
	json = skip_prefix(json, "\xef\xbb\xbf") ?: json;
	json = skip_prefix(json, ")]}'") ? strchrnul(json, '\n') : json;
	_cleanup_(json_object_putp) struct json_object *object = json_tokener_parse(json);
	if (json_get_member(object, "sections", json_type_array))
		return -ENOTSUP;
	struct json_object *sources = json_get_member(object, "sources", json_type_array);
	struct json_object *mappings = json_get_member(object, "mappings", json_type_string);
	struct json_object *root = json_get_member(object, "sourceRoot", json_type_string);
	if (!sources || !mappings ||
	    json_object_get_int(json_get_member(object, "version", json_type_int)) != 3)
		return -EBADMSG;
	return read_sources(sources, json_object_get_string(root) ?: "", ret)
		       ?: read_names(json_get_member(object, "names", json_type_array), ret)
		       ?: read_mappings(json_object_get_string(mappings), ret);
}

static const struct source_map_segment *find_by_line(const struct source_map_segment *segments,
						     size_t count)
{
	const struct source_map_segment *first = NULL;
	uint32_t lowest = UINT32_MAX, highest = 0;
	for (const struct source_map_segment *s = segments; s < segments + count; s++) {
		if (s->source == SOURCE_MAP_NO_SOURCE)
			continue;
		first = first ?: s;
		lowest = MIN(lowest, s->line);
		highest = MAX(highest, s->line);
		if (s->source != first->source || highest - lowest >= SOURCE_MAP_LINE_SPAN_MAX)
			return NULL;
	}
	return first;
}

const struct source_map_segment *source_map_find(const struct source_map *map, uint32_t line,
						 uint32_t column)
{
	if (!line || line > map->line_ends.count)
		return NULL;
	size_t first = line > 1 ? map->line_ends.items[line - 2] : 0;
	size_t count = map->line_ends.items[line - 1] - first;
	if (!count)
		return NULL;
	const struct source_map_segment *segments = map->segments.items + first;
	if (!column)
		return find_by_line(segments, count);
	size_t low = 0;
	for (size_t high = count; low < high;) {
		size_t middle = low + (high - low) / 2;
		if (segments[middle].generated_column < column)
			low = middle + 1;
		else
			high = middle;
	}
	return low && segments[low - 1].source != SOURCE_MAP_NO_SOURCE ? &segments[low - 1] : NULL;
}

const char *source_map_find_name(const struct source_map *map, uint32_t line, uint32_t column)
{
	const struct source_map_segment *s = column ? source_map_find(map, line, column) : NULL;
	return s && s->generated_column == column - 1 && s->name != SOURCE_MAP_NO_NAME
		       ? map->names.items[s->name]
		       : NULL;
}
