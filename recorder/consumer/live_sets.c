#include "recorder/consumer/live_sets.h"

#include <search.h>

#include "common/text.h"

// The samples of a snapshot in progress, one for each stack.
struct snapshot {
	VEC(struct spool_sample) samples;
	VEC(struct spool_thread) threads; // by sample
	VEC(struct segment_label) labels; // of consecutive samples
};

static void snapshot_deinit(struct snapshot *snapshot)
{
	vec_deinit(&snapshot->samples);
	vec_deinit(&snapshot->threads);
	vec_deinit(&snapshot->labels);
}

static int compare_sets(const void *left, const void *right)
{
	const struct live_set *a = left, *b = right;
	return COMPARE(a->process.pid, b->process.pid)
		       ?: COMPARE(a->process.start_boot_ns, b->process.start_boot_ns)
		       ?: COMPARE(a->process.exec_count, b->process.exec_count)
				  ?: COMPARE(a->kind, b->kind);
}

static int compare_entries(const void *left, const void *right)
{
	return COMPARE(((const struct live_entry *)left)->key,
		       ((const struct live_entry *)right)->key);
}

static void count_overflow(struct live_sets *sets)
{
	spool_writer_count_incident(sets->registry->worker_context->spool, INCIDENT_LIVE_SET_FULL,
				    1);
}

struct live_set *live_sets_find(const struct live_sets *sets, const struct segment_process *process,
				enum sample_kind kind)
{
	struct live_set **node =
		tfind(&(struct live_set){ kind, *process }, &sets->sets, compare_sets);
	return node ? *node : NULL;
}

static int copy_process(struct live_set *set, struct segment_process process)
{
	const char **strings[] = {
		&process.name,		&process.executable,	&process.cgroup,
		&process.service_name,	&process.invoked_path,	&process.title,
		&process.pod_directory, &process.container_log,
	};
	size_t size = 0;
	for (size_t i = 0; i < ARRAY_SIZE(strings); i++)
		size += strlen(*strings[i]) + 1;
	char *text = malloc(size), *end = text;
	if (!text)
		return -ENOMEM;
	for (size_t i = 0; i < ARRAY_SIZE(strings); i++)
		*strings[i] = text_copy_to(&end, *strings[i], size);
	free(set->text);
	set->text = text;
	set->process = process;
	return 0;
}

struct live_set *live_sets_get_or_add(struct live_sets *sets, const struct segment_process *process,
				      enum sample_kind kind)
{
	struct live_set *set = live_sets_find(sets, process, kind);
	if (set) {
		copy_process(set, *process);
		return set;
	}
	set = sets->set_count < LIVE_SETS_MAX ? calloc(1, sizeof(*set)) : NULL;
	if (set) {
		set->kind = kind;
		if (copy_process(set, *process) == 0 && tsearch(set, &sets->sets, compare_sets)) {
			sets->set_count++;
			return set;
		}
		free(set->text);
		free(set);
	}
	count_overflow(sets);
	return NULL;
}

void live_set_clear(struct live_sets *sets, struct live_set *set)
{
	while (set->entries) // a tsearch() node starts with the pointer to its item
		live_set_remove_entry(sets, set, (*(struct live_entry **)set->entries)->key);
}

void live_sets_delete(struct live_sets *sets, struct live_set *set)
{
	live_set_clear(sets, set);
	tdelete(set, &sets->sets, compare_sets);
	sets->set_count--;
	free(set->text);
	free(set);
}

// Returns the item of a node that twalk_r() visits, or NULL unless this is the visit in key order.
static void *get_visited_item(const void *node, VISIT visit)
{
	return visit == postorder || visit == leaf ? *(void *const *)node : NULL;
}

static void list_set_callback(const void *node, VISIT visit, void *context)
{
	live_set_vec *list = context;
	struct live_set *set = get_visited_item(node, visit);
	if (set)
		list->items[list->count++] = set;
}

int live_sets_list(const struct live_sets *sets, enum sample_kind kind, live_set_vec *ret)
{
	if (vec_reserve(ret, sets->set_count) < 0)
		return -ENOMEM;
	twalk_r(sets->sets, list_set_callback, ret);
	size_t count = 0;
	vec_foreach(set, ret)
		if ((*set)->kind == kind)
			ret->items[count++] = *set;
	ret->count = count;
	return 0;
}

static void list_entry_callback(const void *node, VISIT visit, void *context)
{
	live_entry_vec *list = context;
	struct live_entry *entry = get_visited_item(node, visit);
	if (entry)
		list->items[list->count++] = entry;
}

int live_set_list_entries(const struct live_set *set, live_entry_vec *ret)
{
	if (vec_reserve(ret, set->entry_count) < 0)
		return -ENOMEM;
	twalk_r(set->entries, list_entry_callback, ret);
	return 0;
}

struct live_entry *live_set_find_entry(const struct live_set *set, uint64_t key)
{
	struct live_entry **node =
		tfind(&(struct live_entry){ key }, &set->entries, compare_entries);
	return node ? *node : NULL;
}

static struct live_entry *insert_entry(struct live_sets *sets, struct live_set *set, uint64_t key)
{
	_cleanup_free_ struct live_entry *entry =
		sets->entry_count < LIVE_ENTRIES_MAX ? malloc(sizeof(*entry)) : NULL;
	if (entry)
		*entry = (struct live_entry){ key };
	if (!entry || !tsearch(entry, &set->entries, compare_entries)) {
		count_overflow(sets);
		return NULL;
	}
	sets->entry_count++;
	set->entry_count++;
	return take_ptr(&entry);
}

struct live_entry *live_set_put_entry(struct live_sets *sets, struct live_set *set,
				      const struct live_entry *entry)
{
	struct live_entry *copy =
		live_set_find_entry(set, entry->key) ?: insert_entry(sets, set, entry->key);
	if (!copy)
		return NULL;
	entry->stack->reference_count++;
	if (copy->stack)
		saved_stacks_release(&sets->stacks, copy->stack);
	*copy = *entry;
	set->updated_boot_ns = MAX(set->updated_boot_ns, entry->time_boot_ns);
	return copy;
}

void live_set_remove_entry(struct live_sets *sets, struct live_set *set, uint64_t key)
{
	struct live_entry *entry = live_set_find_entry(set, key);
	if (!entry)
		return;
	tdelete(entry, &set->entries, compare_entries);
	saved_stacks_release(&sets->stacks, entry->stack);
	free(entry);
	sets->entry_count--;
	set->entry_count--;
}

void live_set_add_sample(struct live_sets *sets, struct live_set *set,
			 const struct spool_sample *sample, uint64_t key, bool is_update)
{
	const struct live_entry *previous = is_update ? live_set_find_entry(set, key) : NULL;
	if (is_update && (!previous || previous->time_boot_ns != sample->time_boot_ns))
		return;

	struct live_entry entry = { key, .time_boot_ns = sample->time_boot_ns,
				    .bytes = sample->value, .count = 1 + sample->extra_count };
	entry = is_update ? *previous : entry;
	entry.stack = sample->value ? saved_stacks_acquire(&sets->stacks, sample) : NULL;
	if (entry.stack) {
		live_set_put_entry(sets, set, &entry);
		saved_stacks_release(&sets->stacks, entry.stack);
		return;
	}
	if (sample->value)
		count_overflow(sets);
	if (!is_update)
		live_set_remove_entry(sets, set, key);
}

void live_sets_add_sample(struct live_sets *sets, const struct spool_sample *sample, uint64_t key,
			  bool is_update)
{
	const struct segment_process *process = &sample->thread->process;
	struct live_set *set = is_update ? live_sets_find(sets, process, sample->kind)
					 : live_sets_get_or_add(sets, process, sample->kind);
	if (set)
		live_set_add_sample(sets, set, sample, key, is_update);
}

static int add_stack(struct snapshot *snapshot, const struct live_set *set,
		     const struct saved_stack *stack, const struct segment_label *label)
{
	struct spool_thread thread = { set->process, stack->tid, stack->thread_name };
	struct spool_sample sample = {
		.kind = set->kind,
		.truncated = stack->truncated,
		.time_boot_ns = set->snapshot_boot_ns,
		.frames = stack->frames,
		.frame_count = stack->frame_count,
		.label_count = stack->label_count + (label != NULL),
	};
	int r = 0;
	for (size_t i = 0; i < sample.label_count && r == 0; i++)
		r = vec_push(&snapshot->labels, i < stack->label_count ? stack->labels[i] : *label);
	return r ?: vec_push(&snapshot->threads, thread) ?: vec_push(&snapshot->samples, sample);
}

static int add_entry(struct snapshot *snapshot, const struct live_set *set,
		     const struct live_entry *entry, const struct segment_label *label)
{
	struct saved_stack *stack = entry->stack;
	bool is_new = stack->snapshot_index >= snapshot->samples.count ||
		      snapshot->samples.items[stack->snapshot_index].frames != stack->frames;
	if (is_new) {
		stack->snapshot_index = snapshot->samples.count;
		if (add_stack(snapshot, set, stack, label) < 0)
			return -ENOMEM;
	}
	struct spool_sample *sample = &snapshot->samples.items[stack->snapshot_index];
	sample->value += entry->bytes;
	sample->extra_count =
		MIN((uint64_t)sample->extra_count + entry->count - is_new, SEGMENT_EXTRA_COUNT_MAX);
	return 0;
}

static int build_snapshot(struct snapshot *snapshot, const struct live_set *set,
			  const struct segment_label *label)
{
	_cleanup_vec_ live_entry_vec entries = {};
	int r = live_set_list_entries(set, &entries);
	for (size_t i = 0; i < entries.count && r == 0; i++)
		if (entries.items[i]->bytes)
			r = add_entry(snapshot, set, entries.items[i], label);
	const struct saved_stack empty = { .tid = set->process.pid,
					   .thread_name = set->process.name };
	if (r == 0 && !snapshot->samples.count)
		r = add_stack(snapshot, set, &empty, NULL);

	for (size_t i = 0, first_label = 0; i < snapshot->samples.count && r == 0; i++) {
		struct spool_sample *sample = &snapshot->samples.items[i];
		sample->thread = &snapshot->threads.items[i];
		sample->labels = sample->label_count ? &snapshot->labels.items[first_label] : NULL;
		first_label += sample->label_count;
	}
	return r;
}

void live_set_write_snapshot(struct live_sets *sets, struct live_set *set, uint64_t time_boot_ns,
			     const struct segment_label *label)
{
	// Timestamps identify snapshots, and are stored in microseconds.
	set->snapshot_boot_ns = MAX(time_boot_ns, set->snapshot_boot_ns + NS_PER_US);
	set->updated_boot_ns = MAX(set->updated_boot_ns, set->snapshot_boot_ns);
	struct spool_writer *spool = sets->registry->worker_context->spool;
	_cleanup_(snapshot_deinit) struct snapshot snapshot = {};
	if (build_snapshot(&snapshot, set, label) < 0) {
		spool_writer_count_lost(spool, LOST_NO_MEMORY, 1 + snapshot.samples.count);
		return;
	}
	spool_writer_add_samples(spool, snapshot.samples.items, snapshot.samples.count);
	vec_foreach(sample, &snapshot.samples)
		file_registry_resolve_frames(sets->registry, sample);
}
