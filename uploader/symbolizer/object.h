// One program or library, with all of its symbol sources.
//
// Go's pclntab takes precedence, then DWARF, then the symbol tables. The sources are opened on the
// first cache miss, and a corrupt source affects only its own results.
#pragma once

#include "uploader/symbolizer/cache/result_store.h"
#include "uploader/symbolizer/core/symbol_file.h"
#include "uploader/symbolizer/debuginfo/context.h"

struct object;

struct object_origin {
	const struct content_id *bundle_id; // NULL: the file is not a bundle
	bool is_kernel;			    // a kernel bundle's addresses match no other file
};

// Takes ownership of `*file`. `context` must outlive *ret.
int object_new(struct symbol_context *context, struct symbol_file **file,
	       struct object_origin origin, struct object **ret);
void object_free(struct object *o);
DEFINE_CLEANUP(struct object *, object_free)

const struct symbol_file *object_get_file(const struct object *o);

// Whether its DWARF has been opened, which can be slow, and whether all of its debug files were
// found.
bool object_has_dwarf(const struct object *o);
bool object_is_complete(const struct object *o);

// Resolves `q` from `store`, after looking up and inserting the missing addresses. Fails only with
// -ENOMEM.
int object_resolve_query(struct object *o, struct result_store *store, struct query *q);

// Fills in `checksum` from the DWARF unit that contains `address`. Fails only with -ENOMEM.
int object_find_source_checksum(struct object *o, uint64_t address,
				struct source_checksum *checksum);

// Releases memory that the next query can reload cheaply. Returns false if there is none.
bool object_release_memory(struct object *o);
size_t object_get_memory_usage(const struct object *o);
