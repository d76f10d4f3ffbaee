// Go's pclntab, from Go 1.16 on: each function's name and pc-value tables. Used for unwinding,
// symbolization and function lookup. The layout is that of runtime/symtab.go.
//
// The table is read from the file lazily. On corrupt data a lookup fails and sets `damaged`.
#pragma once

#include "common/binary/elf/elf.h"
#include "common/binary/go/cache.h"
#include "common/binary/go/region.h"

#define GO_MAGIC_1_16 0xfffffffa
#define GO_MAGIC_1_18 0xfffffff0
#define GO_MAGIC_1_20 0xfffffff1 // and every release since

#define GO_SEGMENTS_MAX 32 // the number of program headers to search

enum go_part {
	GO_NAMES,
	GO_UNITS,
	GO_FILES,
	GO_VALUES,
	GO_FUNCTIONS,
	GO_PART_COUNT
};

struct go_table {
	const struct elf *elf;
	struct go_region region; // starts at the header
	uint32_t magic;
	uint8_t quantum; // the unit of pc deltas
	uint32_t function_count;
	uint64_t parts[GO_PART_COUNT + 1]; // start offsets, and the end of the last
	struct cursor directory;	   // functab: entry and record offset pairs

	// The bases of function entries and of inline trees. Go 1.16 and 1.17 store absolute
	// addresses.
	uint64_t text_vaddr, gofunc_vaddr;

	struct elf_segment trees; // of inline trees; set lazily, except in a bundle
	bool relocated;		  // `region` is fully loaded and relocated
	bool damaged, out_of_memory;
	struct go_cache cache; // last, because its slots are not initialized
};

// Opens the pclntab of a program, library, plugin or bundle. `elf` must outlive *ret. -ENOENT: not
// Go. -ENOTSUP: unsupported format. -EBADMSG: corrupt.
int go_table_new(const struct elf *elf, struct go_table **ret);
void go_table_free(struct go_table *t);
DEFINE_CLEANUP(struct go_table *, go_table_free)

// For go_table_new(): reads the header and the directory at the start of `t->region`.
int go_table_read_header(struct go_table *t);

// Whether the function entries are in ascending order and within an executable segment.
// `text_vaddr` must be set.
bool go_table_matches_code(const struct go_table *t);

// Like go_cache_read(), with `offset` and `limit` relative to the table.
static inline struct cursor go_table_read_cached(struct go_table *t, uint64_t offset,
						 uint64_t limit)
{
	if (t->relocated)
		return go_region_read(&t->region, offset, GO_CACHE_OVERLAP, limit);
	uint64_t start = t->region.file.offset - t->elf->file.offset;
	return go_cache_read(&t->cache, &t->elf->file, start + offset, start + limit);
}

// Returns the entry address of function `index`. For `function_count`, returns the end of the last
// function.
uint64_t go_table_get_entry_vaddr(const struct go_table *t, uint32_t index);

// Finds the index of the function that contains `elf_vaddr`.
bool go_table_find_function_index(const struct go_table *t, uint64_t elf_vaddr,
				  uint32_t *ret_index);

struct go_function {
	uint64_t elf_vaddr;
	uint32_t size; // includes trailing padding
	uint32_t name, unit;
	uint32_t start_line; // 0 before Go 1.20
	uint8_t kind;	     // the runtime's FuncID
	bool writes_sp;	     // beyond what `sp_values` describes; not set by Go 1.16

	// pc-value table offsets for go_values_start(), or 0. C code linked by Go's internal linker
	// has none.
	uint32_t sp_values, file_values, line_values, inline_values;
	uint64_t tree_vaddr; // or 0
	uint64_t record_end; // offset in the table
};

bool go_table_read_function(struct go_table *t, uint32_t index, struct go_function *ret);

// Finds the first function called `name`, by linear search.
bool go_table_find_function_by_name(struct go_table *t, const char *name, struct go_function *ret);

// These return NULL on corrupt data. The string is valid for the lifetime of `t`.
const char *go_table_get_name(struct go_table *t, uint32_t name);
const char *go_table_get_file(struct go_table *t, const struct go_function *f, int32_t file);

// One entry of an inline tree.
struct go_inlined_call {
	uint32_t name, start_line;
	uint32_t caller_offset; // parentPc: the call's offset in the function
	uint8_t kind;
};

static inline size_t go_inlined_call_size(const struct go_table *t)
{
	return t->magic == GO_MAGIC_1_20 ? 16 : 20;
}

// Finds the file offset of `f`'s inline tree, and checks that `count` entries are within bounds.
bool go_table_locate_tree(struct go_table *t, const struct go_function *f, uint64_t count,
			  uint64_t *ret_file_off);
bool go_table_read_inlined_call(struct go_table *t, const struct go_function *f, uint32_t index,
				struct go_inlined_call *ret);
