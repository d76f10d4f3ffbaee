#include "recorder/files/short_lived.h"

#include <stdio.h>
#include <sys/stat.h>

#define IDLE_MIN_S 10
#define IDLE_MAX_S 60 // past this idle time the process is not short-lived, so stop checking

bool short_lived_can_evict(const struct short_lived_files *files, uint32_t slot, uint64_t tag,
			   uint32_t idle_s)
{
	uint32_t pid = __atomic_load_n(&files->pids[slot], __ATOMIC_RELAXED);
	bool was_evicted = files->evicted_tags[slot] == (uint32_t)tag;
	if (pid == PID_MULTIPLE || was_evicted || idle_s < IDLE_MIN_S || idle_s > IDLE_MAX_S)
		return false;

	char path[32];
	struct stat st;
	snprintf(path, sizeof(path), "/proc/%u", pid);
	return stat(path, &st) < 0;
}

void short_lived_record_eviction(struct short_lived_files *files, uint32_t slot, uint64_t tag)
{
	__atomic_store_n(&files->pids[slot], 0, __ATOMIC_RELAXED);
	files->evicted_tags[slot] = (uint32_t)tag;
}
