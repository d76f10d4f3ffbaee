// Detects files that only one short-lived process used, such as a build's test programs, so that
// they can be evicted early. Files of idle processes and files that are executed repeatedly are
// retained.
#pragma once

#include "bpf/abi/shared_state.h"
#include "common/base.h"

#define PID_MULTIPLE UINT32_MAX

// Both arrays are indexed by slot. Must be zero-initialized.
struct short_lived_files {
	uint32_t pids[FILE_SLOTS];	   // atomic; the file's only process, 0, or PID_MULTIPLE
	uint32_t evicted_tags[FILE_SLOTS]; // low 32 bits of the last evicted file's tag
};

// Thread-safe. At worst, a race causes an unwind table to be rebuilt.
static inline void short_lived_record_use(struct short_lived_files *files, uint32_t file_id,
					  uint32_t pid)
{
	uint32_t *entry = &files->pids[file_id % FILE_SLOTS];
	uint32_t previous_pid = __atomic_load_n(entry, __ATOMIC_RELAXED);
	if (previous_pid != pid && previous_pid != PID_MULTIPLE)
		__atomic_store_n(entry, previous_pid ? PID_MULTIPLE : pid, __ATOMIC_RELAXED);
}

// Returns whether the file in `slot`, unused for `idle_s` seconds, can be evicted early. Does not
// block.
bool short_lived_can_evict(const struct short_lived_files *files, uint32_t slot, uint64_t tag,
			   uint32_t idle_s);

// Call it whenever a slot is freed.
void short_lived_record_eviction(struct short_lived_files *files, uint32_t slot, uint64_t tag);
