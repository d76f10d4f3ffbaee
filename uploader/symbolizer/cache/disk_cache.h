// Persists a result store's blocks in the cache directory: one file per cache_key, with one block
// appended per lookup.
//
// The key covers everything that the results depend on, so a file never becomes stale. When better
// symbols become available, their results are written to another file and the old one is eventually
// evicted.
#pragma once

#include "uploader/symbolizer/cache/directory.h"
#include "uploader/symbolizer/cache/result_store.h"

// Adds the file's intact blocks to `store`. Returns 0 or -ENOMEM.
int disk_cache_load(struct cache_directory *c, const struct cache_key *key,
		    struct result_store *store);

void disk_cache_append(struct cache_directory *c, const struct cache_key *key,
		       const struct result_block *block);
