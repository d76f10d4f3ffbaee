// Tracks the target processes that report allocations: attaches them when BPF reports new code in
// them, detaches them when they exit, and schedules the snapshots of Go heaps.
//
// Only the event loop calls these functions. From allocation_tracker_start() on, they accept a
// zeroed tracker, which does nothing.
#pragma once

#include "recorder/allocations/attachment.h"
#include "recorder/system/workers.h"

struct allocation_tracker {
	struct attachment_context context;
	struct workers *workers; // NULL until threads can be created
	VEC(struct tracked_process *) processes;
	uint32_t running_count;
	bool is_enabled, is_stopping;

	struct task scan_task; // in progress while its `run` is set
	int scan_link_fd;
	bool scan_is_due;
	bool may_scan; // false from the start of a scan until the next tick
};

// Call it before sampler_release_bpf_object().
void allocation_tracker_init(struct allocation_tracker *t, struct worker_context *worker_context);

// Queues the targets of start-up: the `running` processes, and the command `command_pid` with the
// NUL-terminated `command_paths` that it may map. If the kernel requires privileges that the
// recorder will drop, it attaches them at once, and blocks.
void allocation_tracker_add_running(struct allocation_tracker *t,
				    const struct target_list *running);
void allocation_tracker_add_command(struct allocation_tracker *t, uint32_t command_pid,
				    struct cursor command_paths);

// Starts the queued work.
void allocation_tracker_start(struct allocation_tracker *t, struct workers *workers);

void allocation_tracker_handle_record(struct allocation_tracker *t,
				      const struct process_record *record);

// Call it once per second.
void allocation_tracker_tick(struct allocation_tracker *t);

// Starts a snapshot of each Go heap, or defers it to a later tick if a scan is in progress.
void allocation_tracker_snapshot_heaps(struct allocation_tracker *t);

static inline bool allocation_tracker_is_scanning(const struct allocation_tracker *t)
{
	return t->scan_task.run;
}

// Starts to detach all processes.
void allocation_tracker_stop(struct allocation_tracker *t);
