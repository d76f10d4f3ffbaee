// The memory that each process still holds, by stack: the source of the snapshot kinds.
//
// A live set belongs to one process and one kind. It maps a key that the event source chooses, such
// as an address, to a stack and a size. Keys never reach the spool. An entry that would exceed a
// limit is dropped, and counted as INCIDENT_LIVE_SET_FULL.
#pragma once

#include "recorder/consumer/saved_stacks.h"
#include "recorder/files/registry.h"

#define LIVE_ENTRIES_MAX (1 << 19) // in all sets
#define LIVE_SETS_MAX (1 << 15)

struct live_entry {
	uint64_t key;
	struct saved_stack *stack;
	uint64_t time_boot_ns; // of the sample
	uint64_t bytes;	       // 0: the entry is omitted from snapshots
	uint32_t count;
	uint64_t seen_boot_ns; // SAMPLE_RESIDENT: the last scan that found the page, or 0
};

struct live_set {
	enum sample_kind kind;
	struct segment_process process; // its strings are in `text`
	char *text;
	void *entries; // a tsearch() tree of struct live_entry
	size_t entry_count;
	uint64_t updated_boot_ns;  // the last insertion or snapshot
	uint64_t snapshot_boot_ns; // 0 before the first snapshot
	uint64_t scanned_boot_ns;  // SAMPLE_RESIDENT: the last scan
	bool has_exited;	   // SAMPLE_RESIDENT: that scan was at the process's exit
	bool has_own_schedule;	   // SAMPLE_HEAP: its event source requests its snapshots
};

typedef VEC(struct live_set *) live_set_vec;
typedef VEC(struct live_entry *) live_entry_vec;

// The caller sets `registry`, and zeroes the other members.
struct live_sets {
	struct file_registry *registry;
	struct saved_stacks stacks;
	void *sets; // a tsearch() tree
	size_t set_count, entry_count;
};

// Returns NULL if `process` has no set of `kind`.
struct live_set *live_sets_find(const struct live_sets *sets, const struct segment_process *process,
				enum sample_kind kind);

// Also updates the set's copy of `process`. Returns NULL at LIVE_SETS_MAX.
struct live_set *live_sets_get_or_add(struct live_sets *sets, const struct segment_process *process,
				      enum sample_kind kind);
void live_sets_delete(struct live_sets *sets, struct live_set *set);

// Fills the empty `ret` with the sets of `kind`, ordered by PID, start time and exec count. Returns
// 0 or -ENOMEM.
int live_sets_list(const struct live_sets *sets, enum sample_kind kind, live_set_vec *ret);
int live_set_list_entries(const struct live_set *set, live_entry_vec *ret);

// Returns NULL if `set` has no entry with `key`.
struct live_entry *live_set_find_entry(const struct live_set *set, uint64_t key);

// Adds a copy of `entry`, or replaces the entry that has its key. Takes another reference to its
// stack. Returns the copy, or NULL at LIVE_ENTRIES_MAX.
struct live_entry *live_set_put_entry(struct live_sets *sets, struct live_set *set,
				      const struct live_entry *entry);
void live_set_remove_entry(struct live_sets *sets, struct live_set *set, uint64_t key);
void live_set_clear(struct live_sets *sets, struct live_set *set);

// Stores the stack and the value of `sample`, whose kind is a snapshot kind, under `key`. With
// `is_update`, it only replaces the stack of the entry that the same sample inserted earlier.
void live_sets_add_sample(struct live_sets *sets, const struct spool_sample *sample, uint64_t key,
			  bool is_update);
void live_set_add_sample(struct live_sets *sets, struct live_set *set,
			 const struct spool_sample *sample, uint64_t key, bool is_update);

// Writes the entries of `set`, summed by stack, as the snapshot at `time_boot_ns`. `label` is added
// to each sample, unless it is NULL.
void live_set_write_snapshot(struct live_sets *sets, struct live_set *set, uint64_t time_boot_ns,
			     const struct segment_label *label);
