// The event loop's registry of the files that frames are located in. It starts the analysis of each
// new file, retries failures, and evicts unused files.
#pragma once

#include <sys/queue.h>

#include "recorder/files/mapped_file.h"
#include "recorder/files/worker_context.h"
#include "recorder/spool/writer.h"
#include "recorder/system/workers.h"

struct file_entry {
	struct spool_file spool;

	// Set for code without a backing file (the kernel, the vDSO). Generates an ELF file on a
	// worker thread, and returns its descriptor.
	int (*generate_elf)(struct worker_context *w, struct file_entry *file);

	struct mapping_snapshot *snapshot; // set for mapped files
	uint32_t failure_count;		   // consecutive failures to open or bundle the file
	uint32_t retry_at_s;		   // CLOCK_BOOTTIME of the next retry, or 0
	bool bundling;
};

struct file_registry {
	struct worker_context *worker_context;
	struct workers *workers;
	struct shared *shared;
	uint32_t *last_used_s; // indexed by slot
	uint32_t now_s, next_sweep_s;
	bool has_freed_buffers;		     // a file task has finished since the heap was trimmed
	struct task trim_task;		     // in progress while its `run` is set
	LIST_HEAD(, file_task) bundle_tasks; // in progress
	struct file_entry *by_slot[FILE_SLOTS];
	struct file_entry reserved[FILE_FIRST_SLOT];
};

// `registry` must be zero-initialized. Blocks while it loads the vDSO's unwind table.
void file_registry_init(struct file_registry *registry, struct worker_context *worker_context,
			struct workers *workers);

void file_registry_handle_record(struct file_registry *registry, const struct file_record *record);

// Preloads the unwind tables of running processes on a worker thread. Takes ownership of the
// contents of `targets`.
void file_registry_start_preload(struct file_registry *registry, struct target_list *targets);

// Returns the entry for file `id`, or the "[unknown]" entry, and records its use by process `pid`.
static inline struct file_entry *file_registry_lookup(struct file_registry *registry, uint32_t id,
						      uint32_t pid)
{
	short_lived_record_use(&registry->worker_context->short_lived, id, pid);
	struct file_entry *file = registry->by_slot[id % FILE_SLOTS];
	registry->last_used_s[id % FILE_SLOTS] = registry->now_s;
	return file && (!file->snapshot || file->snapshot->id == id)
		       ? file
		       : &registry->reserved[FILE_UNKNOWN];
}

// Starts bundling `file` if it is unresolved and no such task is in progress.
void file_registry_resolve(struct file_registry *registry, struct file_entry *file);

// Evicts unused files and schedules retries. Call it once per second, directly after draining the
// ring.
void file_registry_tick(struct file_registry *registry);

// Writes the identities of files whose bundles are unfinished, and warns about each. Call it before
// the last segment is sealed.
void file_registry_finish(struct file_registry *registry);

// Calls file_registry_resolve() for each unresolved file of `sample`.
static inline void file_registry_resolve_frames(struct file_registry *registry,
						const struct spool_sample *sample)
{
	for (size_t i = 0; i < sample->frame_count; i++)
		if (!sample->frames[i].file->resolved)
			file_registry_resolve(registry,
					      (struct file_entry *)sample->frames[i].file);
}
