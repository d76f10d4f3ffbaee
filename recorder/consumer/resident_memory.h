// Turns the scans of bpf/events/resident.h into snapshots, and ends the live sets of processes that
// have exited.
#pragma once

#include "bpf/abi/memory.h"
#include "recorder/consumer/live_sets.h"

// The caller sets `sets`, and zeroes the other members.
struct resident_memory {
	struct live_sets *sets;
	bool is_last_round; // set by the caller when the recording ends
	uint64_t previous_round_boot_ns, last_scan_boot_ns, last_exit_boot_ns;
};

// `sample` is a SAMPLE_RESIDENT whose count is the number of blocks, from `first_key` on.
// `is_update` is that of live_sets_add_sample().
void resident_memory_add_sample(struct resident_memory *m, const struct spool_sample *sample,
				uint64_t first_key, bool is_update);

// `process` is that of the record's thread, or NULL if it has none.
void resident_memory_handle_record(struct resident_memory *m, const struct resident_record *record,
				   const struct segment_process *process);

// Writes the last snapshots of the processes that have exited since the previous round.
void resident_memory_finish(struct resident_memory *m);
