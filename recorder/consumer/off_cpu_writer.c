#include "recorder/consumer/off_cpu_writer.h"

// HotSpot retries a monitor at least once per second.
#define RETRY_TIMEOUT_NS (1500 * NS_PER_MS)
// A thread that polls forever still gets samples.
#define DELAYED_DURATION_MAX_NS (5 * NS_PER_S)

// `sample` has at most LABELS_MAX + WAIT_LABELS_MAX labels. `details` is NULL if it has no waker.
static void write_sample(struct off_cpu_writer *w, struct spool_sample sample,
			 const struct wait_details *details)
{
	struct spool_writer *spool = w->registry->worker_context->spool;
	struct segment_label labels[LABELS_MAX + WAIT_LABELS_MAX + WAKER_LABELS_MAX];
	struct waker_description waker;
	if (details) {
		if (!waker_cache_describe(&w->wakers, details, &waker))
			spool_writer_count_incident(spool, INCIDENT_WAKER_LOST, 1);
		memcpy(labels, sample.labels, sample.label_count * sizeof(*labels));
		memcpy(labels + sample.label_count, waker.labels,
		       waker.label_count * sizeof(*labels));
		sample.labels = labels;
		sample.label_count += waker.label_count;
		sample.waker = &waker.stack;
	}
	spool_writer_add_sample(spool, &sample);
	file_registry_resolve_frames(w->registry, &sample);
	if (details) {
		file_registry_resolve_frames(w->registry, sample.waker);
		waker_cache_remove(&w->wakers, details->waker_serial);
	}
}

static void remove_delayed_wait(struct off_cpu_writer *w, struct delayed_wait *wait)
{
	waker_cache_remove(&w->wakers, wait->details.waker_serial);
	saved_stacks_release(&w->wakers.stacks, take_ptr(&wait->stack));
	w->delayed_count--;
}

void off_cpu_writer_flush_thread(struct off_cpu_writer *w, uint32_t thread_serial)
{
	struct delayed_wait *wait = &w->delayed[thread_serial % THREAD_CACHE_SIZE];
	if (!w->delayed_count || !wait->stack)
		return;
	struct spool_sample sample = {
		.kind = SAMPLE_OFF_CPU,
		.truncated = wait->stack->truncated,
		.time_boot_ns = wait->time_boot_ns,
		.value = wait->duration_ns,
		.thread = wait->thread,
		.frames = wait->stack->frames,
		.frame_count = wait->stack->frame_count,
		.labels = wait->stack->labels,
		.label_count = wait->stack->label_count,
	};
	write_sample(w, sample, &wait->details);
	remove_delayed_wait(w, wait);
}

void off_cpu_writer_flush_expired(struct off_cpu_writer *w, uint64_t now_boot_ns)
{
	for (uint32_t i = 0; w->delayed_count && i < THREAD_CACHE_SIZE; i++)
		if (w->delayed[i].stack &&
		    w->delayed[i].time_boot_ns + RETRY_TIMEOUT_NS < now_boot_ns)
			off_cpu_writer_flush_thread(w, i);
}

// Joins `sample` to the delayed wait that it retries, and then delays or writes it.
static void add_blocked_sample(struct off_cpu_writer *w, uint32_t thread_serial,
			       const struct wait_details *details, struct spool_sample sample)
{
	struct delayed_wait *wait = &w->delayed[thread_serial % THREAD_CACHE_SIZE];
	bool has_timed_out = details->flags & WAIT_TIMED_OUT;
	bool may_join = details->flags & WAIT_RETRY && wait->stack;
	struct saved_stack *stack =
		has_timed_out || may_join ? saved_stacks_acquire(&w->wakers.stacks, &sample) : NULL;
	if (may_join && stack == wait->stack) {
		sample.value += wait->duration_ns;
		remove_delayed_wait(w, wait);
	}
	off_cpu_writer_flush_thread(w, thread_serial);

	if (stack && has_timed_out && sample.value < DELAYED_DURATION_MAX_NS) {
		*wait = (struct delayed_wait){ stack, sample.thread, *details, sample.time_boot_ns,
					       sample.value };
		w->delayed_count++;
		// The process may have exited when the sample is written.
		file_registry_resolve_frames(w->registry, &sample);
		return;
	}
	write_sample(w, sample, details->waker_type ? details : NULL);
	if (stack)
		saved_stacks_release(&w->wakers.stacks, stack);
}

void off_cpu_writer_add_sample(struct off_cpu_writer *w, const struct sample_record *record,
			       const struct wait_details *details, struct spool_sample sample)
{
	struct segment_label labels[LABELS_MAX + WAIT_LABELS_MAX];
	char lock_id[LOCK_ID_DIGITS + 1];
	memcpy(labels, sample.labels, sample.label_count * sizeof(*labels));
	sample.labels = labels;
	sample.label_count +=
		wait_labels_build(record, details, lock_id, labels + sample.label_count);
	if (record->detail == OFF_CPU_BLOCKED)
		add_blocked_sample(w, record->thread, details, sample);
	else
		write_sample(w, sample, NULL);
}
