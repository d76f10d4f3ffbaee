// Holds the stack of each waker until the sample of the wait that it ended is written.
//
// A waker is evicted by the one that is WAKER_CACHE_SIZE later, and is not stored if the stacks
// would exceed SAVED_STACKS_BYTES_MAX. Its wait then counts as INCIDENT_WAKER_LOST.
#pragma once

#include "bpf/abi/waits.h"
#include "recorder/consumer/saved_stacks.h"

#define WAKER_CACHE_SIZE 16384
#define WAKER_LABELS_MAX 5

// A zeroed cache is empty.
struct waker_cache {
	struct saved_stacks stacks;
	struct cached_waker {
		uint32_t serial, pid;
		struct saved_stack *stack; // NULL in a free entry
	} entries[WAKER_CACHE_SIZE];	   // indexed by serial number
};

// A waker in the form that the spool writer takes.
struct waker_description {
	struct spool_sample stack;
	struct segment_label labels[WAKER_LABELS_MAX];
	size_t label_count;
	char pid[16], tid[16];
};

// Copies the thread and the frames of `sample`. With `is_update`, it only replaces an entry that
// has `serial`.
void waker_cache_insert(struct waker_cache *cache, uint32_t serial,
			const struct spool_sample *sample, bool is_update);

// Fills in `ret`, which is valid until the next insertion or removal. Returns false if `details`
// refers to a stack that is not in the cache, and `ret` then has only the waker's type.
bool waker_cache_describe(const struct waker_cache *cache, const struct wait_details *details,
			  struct waker_description *ret);

void waker_cache_remove(struct waker_cache *cache, uint32_t serial);
