// Parses arbitrary text as a source map, as a script, and as a C++ name.
#include "uploader/report/frames/short_name.h"
#include "uploader/report/source/script_index.h"
#include "uploader/report/source/source_map.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	_cleanup_free_ char *text = strndup((const char *)data, size);
	_cleanup_(buffer_deinit) struct buffer name = {}, json = {};
	if (name_shorten(text, &name) && strlen((char *)name.data) != name.size)
		abort();

	_cleanup_(script_index_deinit) struct script_index index = {};
	bool is_indexed = script_index_init(&index, cursor_of(data, size)) == 0;
	for (uint32_t offset = 0; is_indexed && offset < 64; offset++) {
		struct function_columns columns =
			script_index_find_function(&index, offset % 3, offset, "a");
		if (columns.start && columns.name >= columns.start)
			abort();
	}

	// The second form reaches the decoder of the mappings without a seed.
	buffer_printf(&json,
		      "{\"version\":3,\"sources\":[\"a\",null,\"b\"],"
		      "\"names\":[\"n\"],\"mappings\":\"%s\"}",
		      text);
	const char *inputs[] = { text, (char *)json.data };
	for (size_t i = 0; i < ARRAY_SIZE(inputs); i++) {
		_cleanup_(source_map_deinit) struct source_map map = {};
		if (source_map_parse(inputs[i], &map) < 0)
			continue;
		for (uint32_t line = 0; line < 8; line++) {
			const struct source_map_segment *s = source_map_find(&map, line, line % 3);
			if (s && (s->source >= map.sources.count || !map.sources.items[s->source]))
				abort();
			const char *original = source_map_find_name(&map, line, line % 3);
			if (original && strlen(original) > 6 * size + 1)
				abort();
		}
	}
	return 0;
}
