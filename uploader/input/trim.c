#include "uploader/input/trim.h"

#include "format/encoder.h"

struct trimmer {
	const struct segment *from;
	struct encoder encoder;
	uint32_t *files; // by old index: new index + 1, or 0
	uint32_t *nodes; // by old index: new index, or 0

	// Scratch arrays, sized for the deepest possible stack.
	struct segment_frame *frames;
	uint32_t *old_nodes, *new_nodes;
};

static void trimmer_deinit(struct trimmer *t)
{
	encoder_deinit(&t->encoder);
	free(t->files);
	free(t->nodes);
	free(t->frames);
	free(t->old_nodes);
	free(t->new_nodes);
}

static struct segment_frame copy_frame(struct trimmer *t, uint32_t index)
{
	struct segment_frame frame = t->from->frames.items[index];
	uint32_t *file = &t->files[frame.file];
	*file = *file ?: 1 + encoder_add_file(&t->encoder, &t->from->files.items[frame.file]);
	frame.file = *file - 1;
	if (frame.code)
		frame.code = encoder_add_code(&t->encoder, &t->from->codes.items[frame.code - 1]);
	return frame;
}

static void copy_row(struct trimmer *t, struct segment_sample sample)
{
	const struct segment *s = t->from;
	const struct segment_thread *thread = &s->threads.items[sample.thread];
	const struct segment_label_set *set = &s->label_sets.items[sample.labels];
	sample.thread = encoder_add_thread(&t->encoder, &s->processes.items[thread->process],
					   thread->tid, thread->name);
	sample.labels = encoder_add_labels(
		&t->encoder, set->count ? &s->labels.items[set->first] : NULL, set->count);

	// Filled from the end, so that the frames are ordered root first.
	size_t end = s->nodes.count, first = end;
	uint32_t node = sample.stack;
	for (; node && !t->nodes[node]; node = s->nodes.items[node].parent) {
		t->old_nodes[--first] = node;
		t->frames[first] = copy_frame(t, s->nodes.items[node].frame);
	}
	sample.stack = t->nodes[node];
	encoder_add_sample(&t->encoder, &sample, t->frames + first, end - first,
			   t->new_nodes + first);
	for (size_t i = first; i < end; i++)
		t->nodes[t->old_nodes[i]] = t->new_nodes[i];
}

static void copy_sample(struct trimmer *t, struct segment_sample sample)
{
	copy_row(t, sample);
	if (sample.waker_type)
		copy_row(t, (struct segment_sample){ .time_unix_ns = sample.time_unix_ns,
						     .thread = sample.thread,
						     .stack = sample.waker_stack,
						     .kind = ROW_KIND_WAKER,
						     .truncated = sample.waker_truncated,
						     .extra_count = sample.waker_type });
}

DEFINE_CLEANUP(ZSTD_CCtx *, ZSTD_freeCCtx)

int trim_segment(const struct segment *s, const struct time_range *range, struct spool_entry *entry,
		 struct buffer *out)
{
	_cleanup_(ZSTD_freeCCtxp) ZSTD_CCtx *zstd = ZSTD_createCCtx();
	_cleanup_(trimmer_deinit) struct trimmer t = {
		.from = s,
		.encoder.sequence = s->sequence,
		.encoder.period_ns = s->period_ns,
		.encoder.start_unix_ns = MAX(s->start_unix_ns, range->since_unix_ns),
		.encoder.host = &s->host,
		.encoder.recording = s->recording,
		.files = calloc(s->files.count + 1, sizeof(*t.files)),
		.nodes = calloc(s->nodes.count, sizeof(*t.nodes)),
		.frames = calloc(s->nodes.count, sizeof(*t.frames)),
		.old_nodes = calloc(s->nodes.count, sizeof(*t.old_nodes)),
		.new_nodes = calloc(s->nodes.count, sizeof(*t.new_nodes)),
	};
	if (!zstd || !t.files || !t.nodes || !t.frames || !t.old_nodes || !t.new_nodes)
		return -ENOMEM;

	uint32_t done = 0;
	for (size_t i = 0; i < s->samples.count; i++) {
		if (time_range_contains(range, s->samples.items[i].time_unix_ns)) {
			copy_sample(&t, s->samples.items[i]);
			done += i < entry->done;
		}
	}
	memcpy(t.encoder.pending.lost, s->lost, sizeof(s->lost));
	memcpy(t.encoder.pending.incidents, s->incidents, sizeof(s->incidents));
	uint64_t end_unix_ns = MIN(s->end_unix_ns, range->until_unix_ns ?: UINT64_MAX);
	int r = encoder_write_block(&t.encoder, end_unix_ns, true, zstd, out);

	entry->area = entry->area == SPOOL_OPEN ? SPOOL_READY : entry->area;
	entry->samples = t.encoder.written.samples;
	entry->lost = MIN(t.encoder.written.lost, SEGMENT_LOST_MAX);
	entry->done = done;
	return r;
}
