// JavaScript source maps (ECMA-426), which map positions in generated code to the original source.
#pragma once

#include "common/buffer.h"
#include "common/vec.h"

// Without a column, a generated line is mapped only if its code comes from at most this many
// consecutive lines of one source.
#define SOURCE_MAP_LINE_SPAN_MAX 20

#define SOURCE_MAP_NO_SOURCE UINT32_MAX
#define SOURCE_MAP_NO_NAME UINT32_MAX

// All members count from 0.
struct source_map_segment {
	uint32_t generated_column;
	uint32_t source; // an index into `sources`, or SOURCE_MAP_NO_SOURCE
	uint32_t line, column;
	uint32_t name; // an index into `names`, or SOURCE_MAP_NO_NAME
};

// A zeroed map is empty.
struct source_map {
	VEC(char *) sources; // URLs relative to the map, with its sourceRoot; NULL if unknown
	VEC(char *) names;   // original identifiers
	VEC(struct source_map_segment) segments; // sorted by column within a line
	VEC(uint32_t) line_ends; // for each generated line, its end index in `segments`
};

void source_map_deinit(struct source_map *map);

// `json` is NUL-terminated. -EBADMSG: it is not a valid map of version 3. -ENOTSUP: an index map.
int source_map_parse(const char *json, struct source_map *ret);

// `line` and `column` count from 1, and `column` is 0 if it is unknown. Returns NULL unless the
// original position is certain.
const struct source_map_segment *source_map_find(const struct source_map *map, uint32_t line,
						 uint32_t column);

// Returns the original name of the identifier that starts at `line` and `column`, or NULL.
const char *source_map_find_name(const struct source_map *map, uint32_t line, uint32_t column);
