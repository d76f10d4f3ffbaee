#include "recorder/consumer/resident_memory.h"

#include <bpf/libbpf.h>

#define REMAINDER_KEY 0
#define REMAINDER_NAME "[resident before recording, or untracked]"

// A process that exits this close to the end of the recording keeps its last snapshot, so that a
// command's memory is reported even if a shell outlives it.
#define EXIT_GRACE_PERIOD_NS (500 * NS_PER_MS)

#define PERCPU_COUNTER_BATCH_MIN 32

void resident_memory_add_sample(struct resident_memory *m, const struct spool_sample *sample,
				uint64_t first_key, bool is_update)
{
	for (uint64_t i = 0; i <= sample->extra_count; i++)
		live_sets_add_sample(m->sets, sample, first_key + i, is_update);
}

// Returns a copy in `set` of the parent's entry, if that is older than the fork.
static struct live_entry *inherit_entry(struct live_sets *sets, struct live_set *set,
					const struct live_set *parent, uint64_t key)
{
	const struct live_entry *entry = parent ? live_set_find_entry(parent, key) : NULL;
	if (!entry || entry->time_boot_ns > set->process.start_boot_ns)
		return NULL;
	struct live_entry copy = *entry;
	copy.seen_boot_ns = 0;
	return live_set_put_entry(sets, set, &copy);
}

static void mark_blocks(struct live_sets *sets, struct live_set *set,
			const struct resident_record *record)
{
	struct segment_process forked = { record->parent_pid, record->exec_count,
					  record->parent_start_boot_ns };
	const struct live_set *parent =
		record->parent_pid ? live_sets_find(sets, &forked, SAMPLE_RESIDENT) : NULL;
	for (uint64_t bits = record->mapped; bits; bits &= bits - 1) {
		int index = __builtin_ctzll(bits);
		uint64_t key = record->first_key + index;
		struct live_entry *entry =
			live_set_find_entry(set, key) ?: inherit_entry(sets, set, parent, key);
		if (!entry || entry->seen_boot_ns > record->time_boot_ns)
			continue;
		entry->seen_boot_ns = record->time_boot_ns;
		entry->bytes = record->present >> index & 1 ? MEMORY_BLOCK_BYTES : 0;
	}
}

// Removes the entries whose pages the scan did not find, and returns the number of those that it
// found present. A scan can miss pages that mremap() is moving, so an entry that the previous scan
// found is only left out of this snapshot.
static uint64_t sweep_entries(struct live_sets *sets, struct live_set *set, live_entry_vec *entries,
			      uint64_t time_boot_ns)
{
	uint64_t present_count = 0;
	size_t retained_count = 0;
	vec_foreach(item, entries) {
		struct live_entry *entry = *item;
		if (entry->seen_boot_ns < time_boot_ns)
			entry->bytes = 0;
		present_count += entry->bytes != 0;
		if (entry->time_boot_ns >= time_boot_ns ||
		    (entry->seen_boot_ns && entry->seen_boot_ns >= set->scanned_boot_ns))
			entries->items[retained_count++] = entry;
		else
			live_set_remove_entry(sets, set, entry->key);
	}
	entries->count = retained_count;
	return present_count;
}

// From Linux 6.2 on, each CPU can hold back a batch of pages from the kernel's total.
static uint64_t get_counter_error_bytes(void)
{
	uint64_t cpu_count = MAX(libbpf_num_possible_cpus(), 1);
	return cpu_count * MAX(PERCPU_COUNTER_BATCH_MIN, 2 * cpu_count) * getpagesize();
}

static void set_remainder(struct live_sets *sets, struct live_set *set, uint64_t bytes)
{
	struct spool_code name = { (const uint8_t *)REMAINDER_NAME, sizeof(REMAINDER_NAME) };
	struct spool_sample sample = {
		.kind = SAMPLE_RESIDENT,
		.value = bytes,
		.thread =
			&(struct spool_thread){ set->process, set->process.pid, set->process.name },
		.frames = &(struct spool_frame){ &sets->registry->reserved[FILE_CODE].spool,
						 .type = FRAME_NATIVE, .code = &name },
		.frame_count = 1,
		.extra_count = MAX(bytes / getpagesize(), 1) - 1,
	};
	live_set_add_sample(sets, set, &sample, REMAINDER_KEY, false);
}

// Makes the entries of `set` add up to the kernel's total: the sampled pages are scaled down if
// they exceed it, and the remainder is the difference otherwise.
static int apply_scan(struct live_sets *sets, struct live_set *set,
		      const struct resident_record *record)
{
	_cleanup_vec_ live_entry_vec entries = {};
	if (live_set_list_entries(set, &entries) < 0)
		return -ENOMEM;
	uint64_t present_count = sweep_entries(sets, set, &entries, record->time_boot_ns);
	uint64_t limit_bytes = record->anonymous_bytes + get_counter_error_bytes() / 2;
	uint64_t entry_bytes = MIN(MEMORY_BLOCK_BYTES, limit_bytes / MAX(present_count, 1));
	vec_foreach(entry, &entries) {
		(*entry)->bytes = (*entry)->bytes ? entry_bytes : 0;
		(*entry)->count = MAX(entry_bytes / getpagesize(), 1);
	}
	set_remainder(sets, set,
		      record->anonymous_bytes -
			      MIN(record->anonymous_bytes, present_count * entry_bytes));
	set->scanned_boot_ns = record->time_boot_ns;
	return 0;
}

// Also writes the process's live heap, unless its event source does.
static void write_snapshots(struct live_sets *sets, struct live_set *set,
			    const struct segment_label *label)
{
	live_set_write_snapshot(sets, set, set->scanned_boot_ns, label);
	struct live_set *heap = live_sets_find(sets, &set->process, SAMPLE_HEAP);
	if (heap && !heap->has_own_schedule)
		live_set_write_snapshot(sets, heap, set->scanned_boot_ns, label);
}

// An empty snapshot supersedes the earlier ones.
static void end_set(struct live_sets *sets, struct live_set *set, uint64_t time_boot_ns)
{
	live_set_clear(sets, set);
	if (set->snapshot_boot_ns)
		live_set_write_snapshot(sets, set, time_boot_ns, NULL);
	live_sets_delete(sets, set);
}

static void end_process(struct live_sets *sets, struct live_set *set, uint64_t time_boot_ns)
{
	struct live_set *heap =
		set->kind == SAMPLE_HEAP ? NULL : live_sets_find(sets, &set->process, SAMPLE_HEAP);
	if (heap)
		end_set(sets, heap, time_boot_ns);
	end_set(sets, set, time_boot_ns);
}

// The snapshots at the process's exit remain its last.
static void preserve_process(struct live_sets *sets, struct live_set *set,
			     const struct segment_label *label)
{
	write_snapshots(sets, set, label);
	struct live_set *heap = live_sets_find(sets, &set->process, SAMPLE_HEAP);
	if (heap)
		live_sets_delete(sets, heap);
	live_sets_delete(sets, set);
}

// `next` is the set that follows `set` in the order of live_sets_list(), or NULL.
static bool has_ended(const struct resident_memory *m, const struct live_set *set,
		      const struct live_set *next, uint64_t time_boot_ns)
{
	if (set->has_exited)
		return !m->is_last_round &&
		       set->scanned_boot_ns + EXIT_GRACE_PERIOD_NS < time_boot_ns;
	bool has_called_exec = next && next->process.pid == set->process.pid &&
			       next->process.start_boot_ns == set->process.start_boot_ns;
	// One round can miss a process that is about to report its exit.
	return has_called_exec ||
	       MAX(set->scanned_boot_ns, set->updated_boot_ns) < m->previous_round_boot_ns;
}

static void end_round(struct resident_memory *m, uint64_t time_boot_ns)
{
	_cleanup_vec_ live_set_vec resident = {}, heaps = {};
	live_sets_list(m->sets, SAMPLE_RESIDENT, &resident);
	for (size_t i = 0; i < resident.count; i++)
		if (has_ended(m, resident.items[i],
			      i + 1 < resident.count ? resident.items[i + 1] : NULL, time_boot_ns))
			end_process(m->sets, resident.items[i], time_boot_ns);
	live_sets_list(m->sets, SAMPLE_HEAP, &heaps);
	vec_foreach(heap, &heaps)
		if (!live_sets_find(m->sets, &(*heap)->process, SAMPLE_RESIDENT) &&
		    has_ended(m, *heap, NULL, time_boot_ns))
			end_set(m->sets, *heap, time_boot_ns);
	m->previous_round_boot_ns = time_boot_ns;
}

static void end_scan(struct resident_memory *m, struct live_set *set,
		     const struct resident_record *record)
{
	if (apply_scan(m->sets, set, record) < 0) {
		spool_writer_count_lost(m->sets->registry->worker_context->spool, LOST_NO_MEMORY,
					1);
	} else if (record->stage == RESIDENT_END) {
		m->last_scan_boot_ns = record->time_boot_ns;
		write_snapshots(m->sets, set, NULL);
	} else if (record->stage == RESIDENT_OOM_KILL) {
		preserve_process(m->sets, set, &(struct segment_label){ OOM_KILLED_KEY, "true" });
	} else {
		m->last_exit_boot_ns = MAX(m->last_exit_boot_ns, record->time_boot_ns);
		set->has_exited = true;
	}
}

void resident_memory_handle_record(struct resident_memory *m, const struct resident_record *record,
				   const struct segment_process *process)
{
	struct segment_process identity = { record->pid, record->exec_count,
					    record->start_boot_ns };
	struct live_set *set = live_sets_find(m->sets, &identity, SAMPLE_RESIDENT);
	if (record->stage == RESIDENT_ROUND_END)
		end_round(m, record->time_boot_ns);
	else if (record->stage == RESIDENT_BEGIN && process)
		live_sets_get_or_add(m->sets, process, SAMPLE_RESIDENT);
	// Each thread reports a process whose main thread has exited.
	else if (!set || set->has_exited || set->scanned_boot_ns >= record->time_boot_ns)
		return;
	else if (record->stage == RESIDENT_BLOCKS)
		mark_blocks(m->sets, set, record);
	else if (record->stage != RESIDENT_BEGIN)
		end_scan(m, set, record);
}

void resident_memory_finish(struct resident_memory *m)
{
	_cleanup_vec_ live_set_vec resident = {};
	live_sets_list(m->sets, SAMPLE_RESIDENT, &resident);
	uint64_t end_boot_ns = MAX(m->last_scan_boot_ns, m->last_exit_boot_ns);
	vec_foreach(set, &resident) {
		if (!(*set)->has_exited)
			continue;
		if ((*set)->scanned_boot_ns + EXIT_GRACE_PERIOD_NS < end_boot_ns)
			end_process(m->sets, *set, end_boot_ns);
		else
			preserve_process(m->sets, *set, NULL);
	}
}
