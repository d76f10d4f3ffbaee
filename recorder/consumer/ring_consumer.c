#include "recorder/consumer/ring_consumer.h"

#include "common/cursor.h"
#include "common/text.h"
#include "format/block.h"
#include "recorder/sampler/unwind_table_pool.h"

_Static_assert(KERNEL_FRAMES_MAX + USER_FRAMES_MAX < SEGMENT_DEPTH_MAX,
	       "readers refuse deeper stacks");

#define KUBELET_RETRY_MIN_NS (20 * NS_PER_MS)

static const char *const FAULT_TYPE_NAMES[FAULT_TYPE_COUNT] = { "anonymous", "file",
								"copy_on_write", "swap" };

struct cached_thread {
	struct spool_thread spool;
	struct kubelet_names *kubelet_names; // in `text`; NULL outside pods
	uint64_t next_lookup_boot_ns;
	uint32_t serial;
	char *runtime_name; // or NULL
	char text[];
};

static const char *append_path(char **end, struct cursor *c, size_t size, bool truncated)
{
	char path[PATH_BYTES + 8];
	const char *parts = (const char *)cursor_take(c, size);
	return text_copy_to(end, parts ? path_from_parts(parts, size, truncated, path) : "",
			    sizeof(path));
}

static const char *append_field(char **end, struct cursor *c, size_t size)
{
	const char *text = (const char *)cursor_take(c, size);
	return text_copy_to(end, text ?: "", text ? size : 0);
}

static void handle_thread_record(struct ring_consumer *consumer, const struct thread_record *record,
				 size_t size)
{
	struct cursor c = cursor_at(cursor_of(record, size), sizeof(*record));
	struct cached_thread **cache_entry = &consumer->threads[record->serial % THREAD_CACHE_SIZE];
	off_cpu_writer_flush_thread(&consumer->off_cpu, record->serial);
	if (*cache_entry)
		free((*cache_entry)->runtime_name);
	free(*cache_entry);
	bool may_be_in_pod =
		memmem(c.pos, c.left, KUBELET_CGROUP_MARKER, strlen(KUBELET_CGROUP_MARKER));
	size_t kubelet_bytes = may_be_in_pod ? sizeof(struct kubelet_names) : 0;
	struct cached_thread *t = *cache_entry =
		calloc(1, sizeof(*t) + kubelet_bytes + c.left + 2 * COMM_BYTES + 32);
	if (!t)
		return;

	char *end = t->text + kubelet_bytes;
	struct segment_process *p = &t->spool.process;
	*p = (struct segment_process){ record->pid, record->exec_count, record->start_boot_ns };
	p->name = text_copy_to(&end, record->process_name, COMM_BYTES);
	p->executable =
		append_path(&end, &c, record->executable_size, record->executable_truncated);
	p->cgroup = append_path(&end, &c, record->cgroup_size, record->cgroup_truncated);
	p->invoked_path = append_field(&end, &c, record->invoked_path_size);
	p->title = append_field(&end, &c, record->title_size);
	p->service_name = append_field(&end, &c, c.left);
	t->kubelet_names = may_be_in_pod ? (struct kubelet_names *)t->text : NULL;
	p->pod_directory = may_be_in_pod ? t->kubelet_names->pod_directory : "";
	p->container_log = may_be_in_pod ? t->kubelet_names->container_log : "";
	t->spool.name = text_copy_to(&end, record->thread_name, COMM_BYTES);
	t->spool.tid = record->tid;
	t->serial = record->serial;
}

// Replaces the kernel's name, and makes the writer declare the thread again.
static void handle_thread_name_record(struct ring_consumer *consumer,
				      const struct code_record *record)
{
	struct cached_thread *t = consumer->threads[record->serial % THREAD_CACHE_SIZE];
	char *name = t && t->serial == record->serial
			     ? strndup((const char *)record->bytes, record->size)
			     : NULL;
	if (!name)
		return;
	free(t->runtime_name);
	t->spool.name = t->runtime_name = name;
	t->spool.sequence = 0;
}

static size_t parse_labels(struct cursor c, struct segment_label ret[static LABELS_MAX])
{
	size_t count = 0;
	for (; c.left && count < LABELS_MAX; count += !c.failed) {
		ret[count].cut = cursor_u8(&c);
		ret[count].key = cursor_string(&c);
		ret[count].value = cursor_string(&c);
	}
	return count;
}

static struct cached_thread *lookup_thread(const struct ring_consumer *consumer, uint32_t serial)
{
	struct cached_thread *thread = consumer->threads[serial % THREAD_CACHE_SIZE];
	return thread && thread->serial == serial ? thread : NULL;
}

static const struct user_frame *get_user_frames(const struct sample_record *record)
{
	return (const struct user_frame *)((const uint64_t *)(record + 1) + record->kernel_frames);
}

// The kubelet creates a container's log link only after it has started, and none for a pod's
// sandbox, so the lookup is repeated at intervals that grow with the process's age.
static void update_kubelet_names(struct ring_consumer *consumer, struct cached_thread *thread,
				 uint64_t time_boot_ns)
{
	const struct segment_process *p = &thread->spool.process;
	if (!thread->kubelet_names || time_boot_ns < thread->next_lookup_boot_ns)
		return;
	if (kubelet_logs_find(&consumer->kubelet_logs, p->cgroup, thread->kubelet_names))
		thread->spool.sequence = 0; // makes the writer declare the thread again
	uint64_t age_ns = time_boot_ns - MIN(time_boot_ns, p->start_boot_ns);
	thread->next_lookup_boot_ns = time_boot_ns + MAX(age_ns / 8, KUBELET_RETRY_MIN_NS);
}

static const void *get_trailer_bytes(const struct sample_record *record)
{
	return (const char *)(get_user_frames(record) + record->user_frames) + record->label_bytes;
}

static struct sample_trailer get_trailer(const struct sample_record *record)
{
	struct sample_trailer trailer = { record->kind == SAMPLE_PROBE ? record->value : 1 };
	if (record->kind > SAMPLE_PROBE)
		memcpy(&trailer, get_trailer_bytes(record), sizeof(trailer));
	return trailer;
}

// A deferred sample is converted twice. It enters its live set at once, so that it precedes the
// record that removes it.
enum sample_stage {
	STAGE_IMMEDIATE,
	STAGE_DEFERRED,
	STAGE_RELEASED,
};

static void store_sample(struct ring_consumer *consumer, struct spool_sample *sample, uint64_t key,
			 enum sample_stage stage)
{
	if (!sample_kind_is_snapshot(sample->kind) && stage != STAGE_DEFERRED)
		spool_writer_add_sample(consumer->spool, sample);
	if (sample->kind == SAMPLE_ALLOC && key)
		sample->kind = SAMPLE_HEAP;
	if (sample->kind == SAMPLE_RESIDENT)
		resident_memory_add_sample(&consumer->resident, sample, key,
					   stage == STAGE_RELEASED);
	else if (sample->kind == SAMPLE_HEAP)
		live_sets_add_sample(&consumer->live_sets, sample, key, stage == STAGE_RELEASED);
	file_registry_resolve_frames(consumer->registry, sample);
}

// Appends the user frames to the first `count` elements of `consumer->frames`, and returns the new
// count.
static size_t convert_user_frames(struct ring_consumer *consumer,
				  const struct sample_record *record,
				  const struct cached_thread *thread, size_t count,
				  struct jit_batch *batch)
{
	const struct user_frame *user = get_user_frames(record);
	for (size_t i = 0; i < record->user_frames; i++) {
		struct file_entry *file = file_registry_lookup(consumer->registry, user[i].file,
							       thread->spool.process.pid);
		struct spool_frame *frame = &consumer->frames[count++];
		*frame = (struct spool_frame){ &file->spool, user[i].file_off, FRAME_NATIVE };
		if (record->kind == SAMPLE_HEAP && record->detail == HEAP_LOGICAL_FRAMES)
			frame->type = FRAME_GO_LOGICAL;
		if (user[i].file % FILE_SLOTS == FILE_CODE)
			code_record_cache_resolve_frame(&consumer->code_cache, user[i].file, frame);
		if (get_anonymous_address(user[i])) {
			frame->file_off = 0;
			jit_batch_resolve_frame(batch, user[i], frame);
		}
	}
	return count;
}

// Like write_sample(), for a RECORD_WAKER. That of an interrupt has no thread.
static void cache_waker(struct ring_consumer *consumer, const struct sample_record *record,
			size_t count, struct jit_batch *batch, enum sample_stage stage)
{
	struct cached_thread *thread = lookup_thread(consumer, record->thread);
	if (record->thread && !thread)
		return;
	struct spool_sample sample = {
		.truncated = record->truncated,
		.thread = thread ? &thread->spool : &(struct spool_thread){ .name = "" },
		.frames = consumer->frames,
		.frame_count = thread ? convert_user_frames(consumer, record, thread, count, batch)
				      : count,
	};
	waker_cache_insert(&consumer->off_cpu.wakers, record->value, &sample,
			   stage == STAGE_RELEASED);
}

// The first `count` elements of `consumer->frames` must hold the sample's kernel frames.
static void write_sample(struct ring_consumer *consumer, const struct sample_record *record,
			 size_t count, struct jit_batch *batch, enum sample_stage stage)
{
	if (record->type == RECORD_WAKER) {
		cache_waker(consumer, record, count, batch, stage);
		return;
	}
	struct cached_thread *thread = lookup_thread(consumer, record->thread);
	if (!thread) {
		spool_writer_count_lost(consumer->spool, LOST_NO_MEMORY, 1);
		return;
	}
	update_kubelet_names(consumer, thread, record->time_boot_ns);

	count = convert_user_frames(consumer, record, thread, count, batch);

	struct segment_label labels[LABELS_MAX + 1];
	size_t label_count = parse_labels(
		cursor_of(get_user_frames(record) + record->user_frames, record->label_bytes),
		labels);
	if (record->kind == SAMPLE_PROBE)
		labels[label_count++] =
			(struct segment_label){ "probe", consumer->probe_names[record->detail] };
	if (record->kind == SAMPLE_PAGE_FAULT)
		labels[label_count++] =
			(struct segment_label){ "fault.type", FAULT_TYPE_NAMES[record->detail] };
	if (record->kind == SAMPLE_EVENT)
		labels[label_count++] =
			(struct segment_label){ "event",
						consumer->counters->names[record->detail] };
	struct sample_trailer trailer = get_trailer(record);
	struct spool_sample sample = {
		.kind = record->kind,
		.truncated = record->truncated,
		.time_boot_ns = record->time_boot_ns,
		.value = record->kind == SAMPLE_PROBE ? 0 : record->value,
		.extra_count = MIN(MAX(trailer.count, 1) - 1, SEGMENT_EXTRA_COUNT_MAX),
		.thread = &thread->spool,
		.frames = consumer->frames,
		.frame_count = count,
		.labels = labels,
		.label_count = label_count,
	};
	if (record->kind == SAMPLE_OFF_CPU) {
		struct wait_details details;
		memcpy(&details, get_trailer_bytes(record), sizeof(details));
		off_cpu_writer_add_sample(&consumer->off_cpu, record, &details, sample);
	} else {
		store_sample(consumer, &sample, trailer.key, stage);
	}
}

// The converted kernel frames are stored with the sample, because their symbol records are soon
// overwritten.
static bool defer_sample(struct ring_consumer *consumer, const struct sample_record *record,
			 size_t size, size_t count)
{
	struct cached_thread *thread = lookup_thread(consumer, record->thread);
	consumer->deferred.size = 0;
	buffer_le(&consumer->deferred, count, 8);
	buffer_append(&consumer->deferred, consumer->frames, count * sizeof(*consumer->frames));
	buffer_append(&consumer->deferred, record, size);
	if (!thread || consumer->deferred.failed ||
	    !jit_symbolizer_defer_sample(&consumer->jit_symbolizer, &thread->spool,
					 record->time_boot_ns, get_user_frames(record),
					 record->user_frames, buffer_cursor(&consumer->deferred)))
		return false;
	for (size_t i = 0; i < count; i++)
		consumer->frames[i].file->reference_count++;
	return true;
}

static void release_sample(void *context, struct cursor deferred, struct jit_batch *batch)
{
	struct ring_consumer *consumer = context;
	size_t count = cursor_le64(&deferred);
	cursor_copy(&deferred, consumer->frames, count * sizeof(*consumer->frames));
	for (size_t i = 0; i < count; i++)
		consumer->frames[i].file->reference_count--;
	write_sample(consumer, (const struct sample_record *)deferred.pos, count, batch,
		     STAGE_RELEASED);
}

static void handle_sample_record(struct ring_consumer *consumer, const struct sample_record *record,
				 size_t size)
{
	size_t count = kernel_frames_convert(consumer->kernel, (const uint64_t *)(record + 1),
					     record->kernel_frames, consumer->frames);
	const struct user_frame *user = get_user_frames(record);
	size_t first_anonymous = 0;
	while (first_anonymous < record->user_frames &&
	       !get_anonymous_address(user[first_anonymous]))
		first_anonymous++;
	if (first_anonymous == record->user_frames || !defer_sample(consumer, record, size, count))
		write_sample(consumer, record, count, NULL, STAGE_IMMEDIATE);
	else if (get_trailer(record).key || record->type == RECORD_WAKER)
		write_sample(consumer, record, count, NULL, STAGE_DEFERRED);
}

static void handle_heap_record(struct ring_consumer *consumer, const struct heap_record *record)
{
	struct live_sets *sets = &consumer->live_sets;
	struct cached_thread *thread = lookup_thread(consumer, record->thread);
	struct live_set *set =
		thread ? live_sets_find(sets, &thread->spool.process, SAMPLE_HEAP) : NULL;
	if (set && record->type == RECORD_HEAP_FREE)
		live_set_remove_entry(sets, set, record->key);
	if (set && record->type == RECORD_HEAP_SNAPSHOT) {
		set->has_own_schedule = true;
		live_set_write_snapshot(sets, set, record->time_boot_ns, NULL);
	}
}

static void handle_resident_record(struct ring_consumer *consumer,
				   const struct resident_record *record)
{
	struct cached_thread *thread =
		record->stage == RESIDENT_BEGIN ? lookup_thread(consumer, record->thread) : NULL;
	if (thread)
		update_kubelet_names(consumer, thread, record->time_boot_ns);
	resident_memory_handle_record(&consumer->resident, record,
				      thread ? &thread->spool.process : NULL);
}

void ring_consumer_init(struct ring_consumer *consumer, struct file_registry *registry,
			struct kernel_frames *kernel)
{
	consumer->registry = registry;
	consumer->kernel = kernel;
	consumer->live_sets.registry = consumer->off_cpu.registry = registry;
	consumer->resident.sets = &consumer->live_sets;
	consumer->spool = registry->worker_context->spool;
	consumer->jit_symbolizer =
		(struct jit_symbolizer){ registry->worker_context, registry->workers,
					 release_sample, consumer };
}

// Records are not validated: only the recorder's own verified BPF programs write to the ring.
int ring_consumer_handle_record(void *context, void *record, size_t size)
{
	struct ring_consumer *consumer = context;
	switch (*(const uint32_t *)record) {
	case RECORD_SAMPLE:
	case RECORD_WAKER:
		handle_sample_record(consumer, record, size);
		break;
	case RECORD_THREAD:
		handle_thread_record(consumer, record, size);
		break;
	case RECORD_THREAD_NAME:
		handle_thread_name_record(consumer, record);
		break;
	case RECORD_RESIDENT:
		handle_resident_record(consumer, record);
		break;
	case RECORD_HEAP_FREE:
	case RECORD_HEAP_SNAPSHOT:
		handle_heap_record(consumer, record);
		break;
	case RECORD_PROCESS:
		allocation_tracker_handle_record(consumer->allocations, record);
		break;
	case RECORD_KERNEL_SYMBOL:
		kernel_module_symbols_add_record(&consumer->kernel->module_symbols, record);
		break;
	case RECORD_CODE:
		code_record_cache_insert(&consumer->code_cache, record);
		break;
	case RECORD_FILE:
		file_registry_handle_record(consumer->registry, record);
		break;
	}
	return --consumer->records_left ? 0 : -EAGAIN;
}

static uint64_t take_counter(void *counter)
{
	return __atomic_exchange_n((uint64_t *)counter, 0, __ATOMIC_RELAXED);
}

void ring_consumer_flush_counters(struct ring_consumer *consumer)
{
	struct worker_context *w = consumer->registry->worker_context;
	__u64 *counters = consumer->registry->shared->counters;
	spool_writer_count_lost(consumer->spool, LOST_RING_FULL,
				take_counter(&counters[COUNT_RING_FULL]));
	spool_writer_count_lost(consumer->spool, LOST_NO_MEMORY,
				take_counter(&counters[COUNT_NO_MEMORY]));
	spool_writer_count_lost(consumer->spool, LOST_THROTTLED,
				take_counter(&counters[COUNT_THROTTLED]));
	spool_writer_count_lost(consumer->spool, LOST_KERNEL_SKIPPED,
				take_counter(&counters[COUNT_KERNEL_SKIPPED]));
	spool_writer_count_incident(consumer->spool, INCIDENT_PROBE_DETACHED,
				    take_counter(&counters[COUNT_PROBE_DETACHED]));
	spool_writer_count_incident(consumer->spool, INCIDENT_HEAP_INCOMPLETE,
				    take_counter(&counters[COUNT_HEAP_INCOMPLETE]));
	spool_writer_count_incident(consumer->spool, INCIDENT_GOROUTINES_NOT_FOUND,
				    take_counter(&counters[COUNT_GOROUTINES_NOT_FOUND]));
	spool_writer_count_incident(consumer->spool, INCIDENT_CHILD_UNMARKED,
				    take_counter(&counters[COUNT_CHILD_UNMARKED]));
	spool_writer_count_incident(consumer->spool, INCIDENT_LABEL_TRUNCATED,
				    take_counter(&counters[COUNT_LABEL_TRUNCATED]));
	spool_writer_count_incident(consumer->spool, INCIDENT_TABLE_EVICTED,
				    unwind_table_pool_take_evictions(w->table_pool));
	for (int incident = 0; incident < INCIDENT_COUNT; incident++)
		spool_writer_count_incident(consumer->spool, incident,
					    take_counter(&w->incidents[incident]));
}
