// Resolves the names and declaration lines of the functions that a batch encounters.
//
// A DIE often has these only through references, which with LTO or dwz point to other units and
// files, and its name is an offset into a string section. Following each immediately would cause
// random access to compressed data. So references outside the loaded unit are queued, and read in
// offset order.
#pragma once

#include "uploader/symbolizer/sources/dwarf/batch.h"

struct dwarf_function {
	struct string_location name_location; // of the best name so far, if still unread
	uint32_t name;			      // a string ID of the lookup
	uint32_t start_line;
	uint8_t reference_depth;
	bool has_name, has_linkage_name;
};

struct reference {
	uint64_t offset;
	uint32_t function;
};

struct references {
	struct reference *items;
	size_t count, capacity;
};

struct reference_queue {
	struct dwarf_file *file;
	struct references current_pass; // a min-heap of offsets from `position` on
	struct references next_pass;	// offsets before `position`
	uint64_t position;
};

struct functions {
	struct batch *batch;
	VEC(struct dwarf_function) list; // entry 0 is unknown
	struct interner origins;	 // deduplicates inlined instances
	VEC(uint32_t) by_origin;
	struct reference_queue queues[2]; // for the main file and the supplementary one
};

int functions_init(struct functions *f, struct batch *b, struct dwarf_file *file);
void functions_deinit(struct functions *f);

// Sets *ret to the function index for a subprogram or inlined subroutine `die`. `is_loaded` is the
// result of unit_load().
int functions_add(struct functions *f, const struct unit *u, bool is_loaded, const struct die *die,
		  uint32_t *ret);

// Resolves the queued references into `u`, a unit of the main file. Call it for each unit in file
// order.
int functions_resolve_unit(struct functions *f, const struct unit *u);

// Resolves all remaining references, and reads the names.
int functions_finish(struct functions *f);
