// Parses the metadata tables of an assembly (ECMA-335, II.22 and II.24) that symbolization needs.
#pragma once

#include "recorder/examiner/runtimes/dotnet/image.h"

enum metadata_table {
	TYPE_DEF = 0x02,
	METHOD_DEF = 0x06,
	NESTED_CLASS = 0x29,
	METADATA_TABLES,
};

// Column indexes in those tables.
enum {
	TYPE_NAME = 1,
	TYPE_NAMESPACE = 2,
	TYPE_FIRST_METHOD = 5,
	METHOD_NAME = 3,
	NESTED_INNER = 0,
	NESTED_OUTER = 1,
	METADATA_COLUMNS_MAX = 9,
};

struct metadata {
	struct buffer tables, strings;
	uint32_t rows[64];
	struct {
		struct cursor bytes;
		uint8_t column_offsets[METADATA_COLUMNS_MAX + 1]; // the last is the row size
	} layouts[METADATA_TABLES];
};

// `m` must be zero-initialized, and the caller must deinitialize it even on failure.
int metadata_read(const struct image *image, struct metadata *m);
void metadata_deinit(struct metadata *m);

// `row` is 1-based. Returns 0 for a row that does not exist.
uint32_t metadata_get_cell(const struct metadata *m, enum metadata_table table, uint32_t row,
			   unsigned column);
