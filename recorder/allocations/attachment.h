// Attaches the allocation program to the sites in the files of one process.
//
// These functions block. Different processes can be handled concurrently.
#pragma once

#include "recorder/allocations/site_cache.h"
#include "recorder/files/worker_context.h"
#include "recorder/sampler/process_uprobes.h"
#include "recorder/sampler/sampler.h"

// The state that all processes share.
struct attachment_context {
	struct worker_context *worker_context;
	struct site_cache cache;
	int program_fd, site_tables_fd, heap_sources_fd;
	bool used_indexes[ALLOCATION_ATTACHMENTS_MAX]; // atomic; the keys of `site_tables_fd`
	uint32_t warning_count;			       // atomic
};

struct attached_process {
	struct target target;
	int pidfd;
	bool has_go_heap;
	VEC(struct attached_file) files; // including those that failed, which are not retried
};

// Attaches the file at `path`, which the process may map later.
void attached_process_add_path(struct attachment_context *context, struct attached_process *process,
			       const char *path);

// Attaches the files that the process maps, and detaches those that it has unmapped.
void attached_process_update(struct attachment_context *context, struct attached_process *process);

void attached_process_detach(struct attachment_context *context, struct attached_process *process);

// Counts `incident`, and returns whether to log it. Only the first few are logged.
bool attachment_context_count_incident(struct attachment_context *context, enum incident incident);
