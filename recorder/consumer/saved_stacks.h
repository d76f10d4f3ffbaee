// Copies of stacks that outlive their ring records, for the snapshots of live_sets.h.
//
// A saved stack owns its labels and code records, and holds a reference to each of its files. Equal
// stacks and equal code records are stored once.
#pragma once

#include "recorder/spool/writer.h"

#define SAVED_STACKS_BYTES_MAX (32 * MIB)

struct saved_stack {
	uint64_t hash[2];
	uint32_t reference_count, size;
	uint32_t snapshot_index; // scratch member for the caller

	uint32_t tid;
	const char *thread_name;
	enum truncation truncated;
	uint32_t frame_count, label_count;
	struct segment_label *labels;
	struct spool_frame frames[];
};

// A zeroed store is empty.
struct saved_stacks {
	void *stacks, *codes; // tsearch() trees, ordered by hash
	size_t bytes;
	uint16_t code_generation;
};

// Returns a reference to a copy of the stack, labels and thread name of `sample`, or NULL if a new
// copy would exceed SAVED_STACKS_BYTES_MAX.
struct saved_stack *saved_stacks_acquire(struct saved_stacks *store,
					 const struct spool_sample *sample);
void saved_stacks_release(struct saved_stacks *store, struct saved_stack *stack);
