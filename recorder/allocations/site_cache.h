// Caches the allocation sites of each file, so that the examiner parses a file once, however many
// processes map it. Thread-safe.
#pragma once

#include <pthread.h>
#include <sys/stat.h>

#include "common/interner.h"
#include "recorder/ipc/examiner_client.h"

// Identifies one version of a file.
struct file_version {
	uint64_t device, inode, size, change_ns;
};

// The caller sets `examiner` and `lock`, and zeroes the other members.
struct site_cache {
	struct examiner_client *examiner;
	pthread_mutex_t lock;
	struct interner versions;
	VEC(struct cached_sites) entries; // by the id of a version
};

struct file_version make_file_version(const struct stat *st);

// Returns whether the file is known to have no sites. It need not be opened then.
bool site_cache_is_known_empty(struct site_cache *cache, const struct file_version *version);

// Fills in `ret`, with a `count` of 0 if the file `fd` has no sites. Blocks. -ENOTSUP: see struct
// allocation_sites. -ESTALE: the file is not, or no longer, `version`.
int site_cache_get(struct site_cache *cache, int fd, const struct file_version *version,
		   struct allocation_sites *ret);
