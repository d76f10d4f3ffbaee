#include "uploader/report/inputs.h"

#include "common/log.h"

void open_inputs_deinit(struct open_inputs *inputs)
{
	vec_foreach(input, inputs)
		input_free(*input);
	vec_deinit(inputs);
	deduplicator_deinit(&inputs->deduplicator);
	recordings_deinit(&inputs->recordings);
	last_snapshots_deinit(&inputs->last_snapshots);
}

// The recordings from `first_index` on are those of `path`.
static void log_multiple_recordings(const struct recordings *list, size_t first_index,
				    const char *path)
{
	struct recordings own = { list->items + first_index, list->count - first_index };
	vec_foreach(recording, &own) {
		if (!recordings_find_next_start(&own, recording))
			continue;
		log_info(
			"%s holds %zu recordings, which are added up; --since last selects only the last",
			path, own.count);
		return;
	}
}

static int load_segments(struct sample_loader *loader, struct input *in,
			 const struct time_range *range, struct open_inputs *inputs)
{
	if (inputs->select_segment)
		input_select_segments(in, inputs->select_segment, inputs->select_context);
	input_skip_decoding_before(in, range->since_unix_ns);
	for (;;) {
		_cleanup_(segment_freep) struct segment *segment = NULL;
		int r = input_next(in, &segment);
		if (r <= 0)
			return r;
		input_warn_if_damaged(in, segment);
		inputs->exceeded_limit = segment->exceeded_limit ?: inputs->exceeded_limit;
		r = recordings_add_segment(&inputs->recordings, segment)
			    ?: deduplicator_filter_segment(&inputs->deduplicator, in, segment);
		if (r > 0)
			r = last_snapshots_extract(&inputs->last_snapshots, segment) ?: sample_loader_add_segment(loader, segment, range)
				    ?: sample_loader_prune(loader, inputs->items, inputs->count);
		if (r < 0)
			return r;
		last_snapshots_adopt(&inputs->last_snapshots, &segment);
	}
}

static int load_last_snapshots(struct sample_loader *loader, struct last_snapshots *snapshots)
{
	int r = 0;
	const struct segment *segment;
	for (size_t i = 0; r == 0 && (segment = last_snapshots_get_segment(snapshots, i)); i++)
		r = sample_loader_add_segment(loader, segment, &snapshots->range);
	if (!loader->report->oom_kills.count)
		loader->report->oom_kills = snapshots->oom_kills;
	last_snapshots_deinit(snapshots);
	return r;
}

static int load_path(struct sample_loader *loader, const char *path, const struct time_range *range,
		     struct open_inputs *inputs)
{
	struct input *in;
	int r = vec_reserve(inputs, 1) ?: input_open(path, &in);
	loader->report->profile->keep_last_snapshots = true;
	if (r == -EMEDIUMTYPE)
		return sample_loader_add_file(loader, path, range);
	if (r < 0)
		return r;
	inputs->items[inputs->count++] = in;

	size_t first_index = inputs->recordings.count;
	r = load_segments(loader, in, range, inputs);
	if (r == 0 && inputs->recordings.count && !range->since_unix_ns && !range->until_unix_ns)
		log_multiple_recordings(&inputs->recordings, first_index, path);
	return r;
}

int report_load_side(struct sample_loader *loader, enum side side,
		     const struct time_selection *source, struct open_inputs *inputs)
{
	struct report *r = loader->report;
	struct profile *p = r->profile;
	uint64_t damaged = p->lost[LOST_DAMAGED];
	p->start_unix_ns = p->end_unix_ns = 0;
	deduplicator_deinit(&inputs->deduplicator);
	recordings_deinit(&inputs->recordings);
	inputs->exceeded_limit = NULL;
	inputs->deduplicator.range = inputs->last_snapshots.range = source->range;
	p->adding_baseline = side == SIDE_BASE;
	for (size_t i = 0; i < source->path_count; i++) {
		int error = load_path(loader, source->paths[i], &source->range, inputs);
		if (error < 0)
			return error;
	}

	r->sides[side].empty_snapshot_kinds =
		last_snapshots_get_empty_kinds(&inputs->last_snapshots);
	int has_samples = load_last_snapshots(loader, &inputs->last_snapshots)
				  ?: sample_loader_finish_side(loader);
	if (has_samples < 0)
		return has_samples;
	p = r->profile; // Pruning may have replaced it.
	deduplicator_correct_losses(&inputs->deduplicator, p->lost);
	recordings_find_interruptions(&inputs->recordings, &source->range, &r->interruptions);
	r->sides[side].start_unix_ns = p->start_unix_ns;
	r->sides[side].end_unix_ns = p->end_unix_ns;
	if (has_samples || r->sides[side].empty_snapshot_kinds || inputs->may_be_empty)
		return 0;
	if (time_selection_has_range(source)) {
		interruptions_log(&r->interruptions);
		return time_selection_log_empty(source);
	}
	if (p->lost[LOST_DAMAGED] == damaged)
		return 0;
	if (inputs->exceeded_limit)
		log_error("no sample can be read: the input exceeds a segment's limit of %s",
			  inputs->exceeded_limit);
	else
		log_error(
			"the input is so damaged that no sample can be read; if it is a copy, copy it again");
	return -EBADMSG;
}
