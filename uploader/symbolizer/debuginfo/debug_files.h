// Finds a program's external debug files.
//
// Each search tries the input packs, then --debug-dir, the system directory and the paths that the
// program refers to, and finally debuginfod. A path only selects a candidate: a file is accepted by
// its build ID, CRC or DWO ID. Each function returns -ENOENT if none is accepted.
#pragma once

#include "uploader/symbolizer/core/symbol_file.h"
#include "uploader/symbolizer/debuginfo/context.h"

struct debug_search {
	struct symbol_context *context;
	const struct symbol_file *program;
	bool is_incomplete; // some referenced debug data is missing or unreadable

	bool has_missing_split_unit;

	// Optional: called for each accepted file, with its member name in a pack.
	void (*on_found)(void *context, const char *name, const struct symbol_file *file);
	void *on_found_context;
};

// Finds the separate debug file with the program's DWARF, or at least its symbol table.
int debug_find_separate(struct debug_search *s, struct symbol_file **ret);

// Like debug_find_separate(), for an unavailable program of which only the hex `build_id` is known.
int debug_find_by_build_id(struct symbol_context *context, const char *build_id, const char *path,
			   struct symbol_file **ret);

// Finds the dwz supplementary file of `referrer`. Warns if it refers to one that is missing.
int debug_find_alt(struct debug_search *s, const struct symbol_file *referrer,
		   struct symbol_file **ret);

struct verifier {
	bool (*is_match)(void *context, const struct symbol_file *candidate);
	void *context;
};

struct split_unit_id {
	const char *comp_dir, *name;
	uint64_t id;
};

// Finds the .dwp or .dwo file that contains `unit`. Warns if it is missing.
int debug_find_split(struct debug_search *s, const struct split_unit_id *unit,
		     struct verifier verifier, struct symbol_file **ret);
