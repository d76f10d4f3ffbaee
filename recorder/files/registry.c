#include "recorder/files/registry.h"

#include <malloc.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/text.h"
#include "recorder/files/analysis.h"
#include "recorder/files/preload.h"
#include "recorder/sampler/unwind_table_pool.h"
#include "recorder/system/procfs.h"

#define SWEEP_INTERVAL_S 10
#define IDLE_TIMEOUT_S 3600	// a file without samples is evicted after this time
#define IMMEDIATE_RETRIES_MAX 8 // a short-lived process often exits before its file is opened
#define RETRY_INTERVAL_S 10
#define WARNED_FILES_MAX 5

struct file_task {
	struct task task;
	struct file_registry *registry;
	struct file_entry *file; // the file to bundle; NULL to load only the unwind table
	bool executed;		 // reported by exec, not by a sample
	struct mapping_snapshot snapshot;
	struct analysis_result result;
	LIST_ENTRY(file_task) link; // in `bundle_tasks`, if `file` is set
};

static struct file_slot *get_slot(const struct file_registry *registry, uint32_t id)
{
	return &registry->shared->files[id % FILE_SLOTS];
}

// Makes BPF send a new file record with the file's next sample, from a process that still maps it.
static void request_file_record(struct file_registry *registry, uint32_t id)
{
	__atomic_store_n(&get_slot(registry, id)->reported, false, __ATOMIC_SEQ_CST);
}

static void file_task_run(struct task *task)
{
	struct file_task *t = (struct file_task *)task;
	struct worker_context *w = t->registry->worker_context;
	bool is_generated = t->file && t->file->generate_elf;
	int fd = is_generated ? t->file->generate_elf(w, t->file)
			      : mapped_file_open(w->sampler, &t->snapshot);
	if (fd < 0) {
		if (t->file)
			worker_context_count_incident(w, is_generated ? INCIDENT_EXAMINER_FAILED
								      : INCIDENT_FILE_UNVERIFIED);
		return;
	}

	struct analysis_input input = { fd, is_generated ? NULL : &t->snapshot };
	if (!is_generated)
		analysis_load_unwind_table(w, t->snapshot.id, input, t->executed);
	if (t->file)
		analysis_build_bundle(w, &input, &t->result);
	closep(&input.fd);
	if (t->executed) // the process has mapped its shared libraries by now
		preload_processes(w, &(struct target){ t->snapshot.tid, t->snapshot.tid }, 1);
}

static void update_retry_state(struct file_registry *registry, struct file_entry *file, bool failed)
{
	file->failure_count = failed ? file->failure_count + 1 : 0;
	if (!failed || !file->snapshot)
		return;
	if (file->failure_count <= IMMEDIATE_RETRIES_MAX &&
	    file->spool.metadata.bundle != BUNDLE_FAILED)
		request_file_record(registry, file->snapshot->id);
	else
		file->retry_at_s =
			registry->now_s + RETRY_INTERVAL_S * MIN(file->failure_count,
								 IDLE_TIMEOUT_S / RETRY_INTERVAL_S);
}

static bool bundle_is_retryable(const struct file_entry *file)
{
	enum bundle_state state = file->spool.metadata.bundle;
	return state == BUNDLE_UNREACHABLE || state == BUNDLE_FAILED || state == BUNDLE_NO_SPACE;
}

// Copies the task's result so far to its file's metadata.
static void update_metadata(struct file_task *t)
{
	struct segment_file result, *metadata = &t->file->spool.metadata;
	analysis_result_read(&t->result, &result);
	result.path = metadata->path;
	if (!result.identity.code_count) // an earlier attempt may have identified the file
		result.identity = metadata->identity;
	*metadata = result;
}

// Writes the identities of files whose bundles are unfinished, so that --binary can symbolize
// their frames if the bundles never appear.
static void write_partial_results(struct file_registry *registry)
{
	struct file_task *t;
	LIST_FOREACH(t, &registry->bundle_tasks, link)
	{
		update_metadata(t);
		spool_writer_resolve_file(registry->worker_context->spool, &t->file->spool);
	}
}

static void file_task_finish(struct task *task)
{
	_cleanup_free_ struct file_task *t = (struct file_task *)task;
	struct file_registry *registry = t->registry;
	struct file_entry *file = t->file;
	registry->has_freed_buffers = true;
	if (file) {
		LIST_REMOVE(t, link);
		update_metadata(t);
		if (file->spool.metadata.bundle == BUNDLE_UNFINISHED)
			file->spool.metadata.bundle = BUNDLE_UNREACHABLE;
		file->spool.resolved = true;
		file->bundling = false;
		spool_writer_resolve_file(registry->worker_context->spool, &file->spool);
	} else {
		file = registry->by_slot[t->snapshot.id % FILE_SLOTS];
	}
	if (file) {
		bool lacks_table = file->snapshot &&
				   get_slot(registry, file->snapshot->id)->state == TABLE_UNKNOWN;
		update_retry_state(registry, file, lacks_table || bundle_is_retryable(file));
	}
}

static void start_task(struct file_registry *registry, struct file_entry *file,
		       const struct mapping_snapshot *snapshot, bool executed)
{
	struct file_task *t = malloc(sizeof(*t));
	if (!t)
		return;
	*t = (struct file_task){
		.task = { file_task_run, file_task_finish, snapshot ? snapshot->key.device : 0 },
		.registry = registry,
		.file = file,
		.executed = executed,
		.result.lock = PTHREAD_MUTEX_INITIALIZER,
	};
	if (snapshot)
		t->snapshot = *snapshot;
	if (file) {
		LIST_INSERT_HEAD(&registry->bundle_tasks, t, link);
		file->bundling = true;
		file->spool.resolved = false;
	}
	if (workers_start(registry->workers, &t->task) < 0) {
		worker_context_count_incident(registry->worker_context, INCIDENT_FILE_QUEUE_FULL);
		file_task_finish(&t->task);
	}
}

void file_registry_resolve(struct file_registry *registry, struct file_entry *file)
{
	if (!file->spool.resolved && !file->bundling)
		start_task(registry, file, file->snapshot, false);
}

static struct file_entry *get_or_add_entry(struct file_registry *registry,
					   const struct mapping_snapshot *snapshot)
{
	struct file_entry **file = &registry->by_slot[snapshot->id % FILE_SLOTS];
	if (*file) {
		// Keep the old path: segments may point to it, and every path of the file is
		// equally valid.
		(*file)->snapshot->tid = snapshot->tid;
		(*file)->snapshot->start = snapshot->start;
		(*file)->snapshot->end = snapshot->end;
		return *file;
	}

	*file = calloc(1, sizeof(**file) + sizeof(*snapshot));
	if (!*file)
		return NULL;
	(*file)->snapshot = memcpy(*file + 1, snapshot, sizeof(*snapshot));
	(*file)->spool.metadata.path = (*file)->snapshot->path;
	return *file;
}

void file_registry_handle_record(struct file_registry *registry, const struct file_record *record)
{
	uint32_t index = record->id % FILE_SLOTS;
	const struct file_slot *slot = get_slot(registry, index);
	if (make_file_id(slot->generation, index) != record->id)
		return; // the slot was freed after the record was sent

	if (!record->sampled) // after exec, the TID equals the PID
		short_lived_record_use(&registry->worker_context->short_lived, index, record->tid);
	struct mapping_snapshot snapshot;
	mapping_snapshot_from_record(record, &snapshot);
	struct file_entry *file = record->sampled ? get_or_add_entry(registry, &snapshot) : NULL;
	if (file && !file->bundling && (!file->spool.resolved || bundle_is_retryable(file)))
		start_task(registry, file, &snapshot, false);
	else if (slot->state == TABLE_UNKNOWN)
		start_task(registry, NULL, &snapshot, !record->sampled);
}

struct preload_task {
	struct task task;
	struct worker_context *worker_context;
	struct target_list targets;
};

static void preload_task_run(struct task *task)
{
	struct preload_task *t = (struct preload_task *)task;
	preload_processes(t->worker_context, t->targets.items, t->targets.count);
}

static void preload_task_finish(struct task *task)
{
	vec_deinit(&((struct preload_task *)task)->targets);
	free(task);
}

void file_registry_start_preload(struct file_registry *registry, struct target_list *targets)
{
	struct preload_task *t = targets->count ? malloc(sizeof(*t)) : NULL;
	if (!t)
		return;
	*t = (struct preload_task){ { preload_task_run, preload_task_finish },
				    registry->worker_context,
				    *targets };
	*targets = (struct target_list){};
	if (workers_start(registry->workers, &t->task) < 0)
		preload_task_finish(&t->task);
}

static int generate_vdso_elf(struct worker_context *w, struct file_entry *file)
{
	return procfs_copy_vdso();
}

void file_registry_init(struct file_registry *registry, struct worker_context *worker_context,
			struct workers *workers)
{
	registry->worker_context = worker_context;
	registry->workers = workers;
	registry->shared = sampler_get_shared(worker_context->sampler);
	registry->last_used_s = unwind_table_pool_get_use_times(worker_context->table_pool);
	registry->now_s = clock_ns(CLOCK_BOOTTIME) / NS_PER_S;

	registry->reserved[FILE_ANONYMOUS].spool =
		(struct spool_file){ { "[anonymous]", BUNDLE_NOT_ELF }, true };
	registry->reserved[FILE_UNKNOWN].spool =
		(struct spool_file){ { "[unknown]", BUNDLE_UNREACHABLE }, true };
	registry->reserved[FILE_CODE].spool =
		(struct spool_file){ { "[runtime]", BUNDLE_NOT_ELF }, true };
	registry->reserved[FILE_VDSO] = (struct file_entry){ .spool.metadata.path = "[vdso]",
							     .generate_elf = generate_vdso_elf };
	for (int i = 0; i < FILE_FIRST_SLOT; i++)
		registry->by_slot[i] = &registry->reserved[i];

	registry->shared->files[FILE_ANONYMOUS].state = TABLE_ABSENT;
	_cleanup_close_ int fd = procfs_copy_vdso();
	if (fd >= 0)
		analysis_load_unwind_table(worker_context, FILE_VDSO, (struct analysis_input){ fd },
					   false);
}

// Returns whether the slot is still occupied.
static bool sweep_slot(struct file_registry *registry, uint32_t index, uint32_t idle_timeout_s)
{
	struct file_entry *file = registry->by_slot[index];
	if (!registry->last_used_s[index])
		registry->last_used_s[index] = registry->now_s;
	bool in_use = file && (file->bundling || file->spool.reference_count);
	struct short_lived_files *short_lived = &registry->worker_context->short_lived;
	uint64_t tag = get_slot(registry, index)->tag;
	uint32_t idle_s = registry->now_s - MIN(registry->now_s, registry->last_used_s[index]);
	if (!in_use &&
	    (idle_s >= idle_timeout_s || short_lived_can_evict(short_lived, index, tag, idle_s)) &&
	    unwind_table_pool_free_slot(registry->worker_context->table_pool, index)) {
		short_lived_record_eviction(short_lived, index, tag);
		free(take_ptr(&registry->by_slot[index]));
		return false;
	}

	if (get_slot(registry, index)->state == TABLE_OVER_BUDGET)
		unwind_table_pool_retry(registry->worker_context->table_pool, index);
	if (file && file->retry_at_s && file->retry_at_s <= registry->now_s) {
		file->retry_at_s = 0;
		request_file_record(registry, index);
	}
	return true;
}

static uint32_t sweep_slots(struct file_registry *registry, uint32_t idle_timeout_s)
{
	uint32_t occupied_count = 0;
	for (uint32_t index = FILE_FIRST_SLOT; index < FILE_SLOTS; index++)
		if (get_slot(registry, index)->tag)
			occupied_count += sweep_slot(registry, index, idle_timeout_s);
	return occupied_count;
}

static void trim_task_run(struct task *task)
{
	struct file_registry *registry =
		(struct file_registry *)((char *)task - offsetof(struct file_registry, trim_task));
	unwind_table_pool_trim(registry->worker_context->table_pool);
	malloc_trim(0);
}

static void trim_task_finish(struct task *task)
{
	task->run = NULL;
}

// Returns the slabs and heap memory of evicted files to the system.
static void start_trim_task(struct file_registry *registry)
{
	if (registry->trim_task.run ||
	    !unwind_table_pool_can_trim(registry->worker_context->table_pool))
		return;
	registry->trim_task = (struct task){ trim_task_run, trim_task_finish };
	if (workers_start(registry->workers, &registry->trim_task) < 0)
		trim_task_finish(&registry->trim_task);
}

// File tasks buffer entire cache entries, and malloc() would retain those megabytes.
static void trim_heap(struct file_registry *registry)
{
	if (registry->has_freed_buffers && LIST_EMPTY(&registry->bundle_tasks)) {
		registry->has_freed_buffers = false;
		malloc_trim(0);
	}
}

void file_registry_tick(struct file_registry *registry)
{
	registry->now_s = clock_ns(CLOCK_BOOTTIME) / NS_PER_S;
	registry->last_used_s[FILE_VDSO] =
		UINT32_MAX / 2; // never evict it: nothing would reload its table
	write_partial_results(registry);
	trim_heap(registry);
	bool table_full =
		__atomic_exchange_n(&registry->shared->file_table_full, false, __ATOMIC_RELAXED);
	if (!table_full && registry->now_s < registry->next_sweep_s)
		return;
	registry->next_sweep_s = registry->now_s + SWEEP_INTERVAL_S;

	// Shorten the idle timeout until half of the slots are free. At that load factor, probing
	// almost always finds a free slot.
	for (uint32_t idle_timeout_s = IDLE_TIMEOUT_S;
	     sweep_slots(registry, idle_timeout_s) > FILE_SLOTS / 2 && idle_timeout_s >= 8;)
		idle_timeout_s /= 4;
	start_trim_task(registry);
}

static void warn_without_bundle(const struct segment_file *file, unsigned *count)
{
	if ((*count)++ >= WARNED_FILES_MAX)
		return;
	_cleanup_(buffer_deinit) struct buffer path = {};
	text_append_printable(&path, file->path, strlen(file->path));
	bool is_repairable = file->identity.code_count && *file->path == '/';
	log_warning("the spool has no symbols for %.*s: %s; %s", (int)path.size, (char *)path.data,
		    file->bundle == BUNDLE_FAILED ? "its examiner crashed or timed out"
						  : "recording ended before they were copied",
		    is_repairable ? "keep that file, and pass it to 'bobbin report --binary'"
				  : "record for longer");
}

void file_registry_finish(struct file_registry *registry)
{
	write_partial_results(registry);
	unsigned count = 0;
	struct file_task *t;
	LIST_FOREACH(t, &registry->bundle_tasks, link)
	if (t->file->spool.metadata.bundle == BUNDLE_UNFINISHED)
		warn_without_bundle(&t->file->spool.metadata, &count);
	for (uint32_t index = 0; index < FILE_SLOTS; index++) {
		const struct file_entry *file = registry->by_slot[index];
		if (file && file->spool.metadata.bundle == BUNDLE_FAILED)
			warn_without_bundle(&file->spool.metadata, &count);
	}
	if (count > WARNED_FILES_MAX)
		log_warning("nor for %u more files, which 'bobbin inspect' lists",
			    count - WARNED_FILES_MAX);
}
