// The cache directory, which persists symbolization results and downloads between runs.
//
// The cache is only an optimization, so I/O failures are not reported, and any file may be deleted
// at any time. When it exceeds its size limit, the least recently used files are evicted.
#pragma once

#include "common/base.h"

// A zero-initialized cache is opened on first use.
struct cache_directory {
	bool is_open_attempted;
	int fd;
	uint64_t limit;
	uint64_t write_budget; // bytes that may be written before the next scan
};

// Returns $XDG_CACHE_HOME/bobbin or ~/.cache/bobbin, and creates it if necessary. The caller frees
// the path. NULL: no usable base directory.
char *cache_directory_create(void);

// Logs an error and fails if BOBBIN_CACHE_SIZE is set to an invalid size.
int cache_directory_read_limit(struct cache_directory *c);
void cache_directory_deinit(struct cache_directory *c);

// Returns the directory's descriptor, which `c` owns, or a negative value.
int cache_directory_get_fd(struct cache_directory *c);

// Opens `name` and updates its access time for LRU eviction. Returns a negative value on failure.
int cache_directory_open_file(struct cache_directory *c, const char *name, int flags);

// Must be called after writing `bytes` to the directory. May evict files.
void cache_directory_account_write(struct cache_directory *c, uint64_t bytes);
