// Opens a file that a target has mapped, and verifies its identity.
//
// These functions can block indefinitely on a file system, so they run on worker threads.
#pragma once

#include "recorder/sampler/sampler.h"

// A file's key, path and address range at the time that BPF reported it.
struct mapping_snapshot {
	uint32_t id, tid;
	uint64_t start, end; // of the mapping, if known
	struct file_key key;
	uint64_t modify_ns;
	uint32_t links;
	char path[PATH_BYTES + 8];
};

// Converts the `parts` of a struct reversed_path to a path in `ret`, and returns `ret`. A
// `truncated` path starts with "...".
char *path_from_parts(const char *parts, size_t size, bool truncated,
		      char ret[static PATH_BYTES + 8]);

void mapping_snapshot_from_record(const struct file_record *record, struct mapping_snapshot *ret);

// Returns a descriptor that has passed mapped_file_verify(), or -ESTALE.
int mapped_file_open(struct sampler *sampler, const struct mapping_snapshot *snapshot);

// Returns whether `fd` is the file of `snapshot`, with unchanged contents.
bool mapped_file_verify(struct sampler *sampler, const struct mapping_snapshot *snapshot, int fd);
