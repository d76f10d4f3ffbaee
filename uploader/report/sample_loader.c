#include "uploader/report/sample_loader.h"

#include "common/log.h"
#include "uploader/import/load.h"
#include "uploader/report/source/script_mapping.h"

#define REJECTED_SAMPLES_MAX 100000
#define PRUNE_THRESHOLD_BYTES (48 * MIB)

void sample_loader_deinit(struct sample_loader *l)
{
	profile_free(take_ptr(&l->rejected));
}

static bool has_metadata_filters(const struct sample_loader *l)
{
	for (int filter = 0; filter < FILTER_FOCUS; filter++)
		if (l->filters[filter].count)
			return true;
	return false;
}

// `failures` has the first filter that each sample of `p` fails.
static int collect_rejected(struct sample_loader *l, const struct profile *p,
			    const uint8_t *failures, bool *scratch)
{
	enum filter last = l->rejecting_filter;
	for (size_t i = 0; i < p->samples.count; i++)
		last = MAX(last, failures[i]);
	if (last > l->rejecting_filter) {
		profile_free(take_ptr(&l->rejected));
		l->is_rejected_incomplete = false;
	}
	l->rejecting_filter = last;
	if (l->has_samples || last == FILTER_FOCUS || !p->samples.count)
		return 0;
	if (!l->rejected && profile_new(&l->rejected) < 0)
		return -ENOMEM;
	l->is_rejected_incomplete = l->rejected->samples.count >= REJECTED_SAMPLES_MAX;
	if (l->is_rejected_incomplete)
		return 0;

	for (size_t i = 0; i < p->samples.count; i++)
		scratch[i] = failures[i] == last;
	l->rejected->adding_baseline = l->report->profile->adding_baseline;
	return profile_merge(l->rejected, p, scratch);
}

// Returns in `*ret`, which the caller frees, whether each sample of `p` passes the filters.
static int select_samples(struct sample_loader *l, struct profile *p, bool **ret)
{
	size_t count = p->samples.count;
	_cleanup_free_ uint8_t *failures = malloc(count + 1);
	_cleanup_free_ bool *selected = malloc(count + 1);
	if (!failures || !selected)
		return -ENOMEM;
	memset(failures, FILTER_FOCUS, count);
	for (int filter = FILTER_FOCUS; filter-- > 0;) {
		if (!l->filters[filter].count)
			continue;
		memset(selected, false, count);
		if (filter_mark_samples(&(struct report){ p }, filter, &l->filters[filter],
					selected) < 0)
			return -ENOMEM;
		for (size_t i = 0; i < count; i++)
			failures[i] = selected[i] ? failures[i] : filter;
	}
	if (collect_rejected(l, p, failures, selected) < 0)
		return -ENOMEM;
	for (size_t i = 0; i < count; i++)
		selected[i] = failures[i] == FILTER_FOCUS;
	*ret = take_ptr(&selected);
	return 0;
}

// Like select_samples(), for the samples of a segment. Their stacks are not translated. `*ret` is
// NULL if all pass.
static int select_segment_samples(struct sample_loader *l, const struct segment *s,
				  const struct time_range *range, bool **ret)
{
	struct segment_import options = {
		.range = range,
		.omits_labels = !l->filters[FILTER_LABEL].count && !l->filters[FILTER_TRACE].count,
	};
	_cleanup_(profile_freep) struct profile *metadata = NULL;
	_cleanup_free_ uint32_t *indexes = calloc(s->samples.count, sizeof(*indexes));
	_cleanup_free_ bool *selected = calloc(s->samples.count, sizeof(bool)), *passes = NULL;
	if (!indexes || !selected || profile_new(&metadata) < 0 ||
	    profile_add_segment_metadata(metadata, s, &options, indexes) < 0 ||
	    select_samples(l, metadata, &passes) < 0)
		return -ENOMEM;
	for (size_t i = 0; i < s->samples.count; i++)
		selected[i] = indexes[i] && passes[indexes[i] - 1];
	*ret = memchr(selected, false, s->samples.count) ? take_ptr(&selected) : NULL;
	return 0;
}

static struct segment_import get_import_options(const struct sample_loader *l)
{
	const struct grouping *g = &l->report->grouping;
	if (!l->is_aggregated)
		return (struct segment_import){};
	return (struct segment_import){
		.omits_labels = g->by != BY_LABEL,
		.omits_threads = g->by != BY_THREAD,
		.omits_process_ids = !grouping_needs_process_attributes(g),
		.label_key = g->label_key,
	};
}

int sample_loader_add_segment(struct sample_loader *l, const struct segment *segment,
			      const struct time_range *range)
{
	_cleanup_free_ bool *selected = NULL;
	if (segment->samples.count && has_metadata_filters(l) &&
	    select_segment_samples(l, segment, range, &selected) < 0)
		return -ENOMEM;

	struct segment_import options = get_import_options(l);
	options.range = range;
	options.selected = selected;
	struct profile *p = l->report->profile;
	size_t old_count = p->samples.count;
	int r = profile_import_segment(p, segment, &options);
	l->has_samples |= p->samples.count > old_count;
	return r;
}

static int add_filtered_file(struct sample_loader *l, const char *path,
			     const struct time_range *range)
{
	_cleanup_(profile_freep) struct profile *file = NULL;
	_cleanup_free_ bool *selected = NULL;
	if (profile_new(&file) < 0)
		return -ENOMEM;
	file->keep_events = l->report->profile->keep_events;
	file->keep_last_snapshots = true;
	return profile_load_file(file, path, range)
		       ?: select_samples(l, file, &selected)
		       ?: profile_merge(l->report->profile, file, selected);
}

int sample_loader_add_file(struct sample_loader *l, const char *path,
			   const struct time_range *range)
{
	struct profile *p = l->report->profile;
	size_t old_count = p->samples.count;
	int r = has_metadata_filters(l) ? add_filtered_file(l, path, range)
					: profile_load_file(p, path, range);
	l->has_samples |= p->samples.count > old_count;
	return r;
}

// Estimates the bytes that grow with the number of samples, even if their stacks repeat.
static size_t estimate_detail_bytes(const struct profile *p)
{
	return p->events.count * sizeof(struct event) + 160 * interner_count(&p->label_sets);
}

static int remove_rejected_stacks(struct sample_loader *l, enum filter filter)
{
	if (!l->filters[filter].count)
		return 0;
	struct report *r = l->report;
	size_t count = r->profile->samples.count;
	_cleanup_free_ bool *selected = calloc(count + 1, sizeof(bool));
	if (!selected || filter_mark_samples(r, filter, &l->filters[filter], selected) < 0)
		return -ENOMEM;

	// One sample remains, so that filter_apply() fails if nothing ever matches.
	if (count)
		selected[count - 1] = true;
	bool adding_baseline = r->profile->adding_baseline;
	int error = filter_retain_samples(r, selected);
	r->profile->adding_baseline = adding_baseline;
	return error;
}

int sample_loader_prune(struct sample_loader *l, struct input *const *inputs, size_t input_count)
{
	struct report *r = l->report;
	if (!l->symbolizer || !(l->filters[FILTER_FOCUS].count + l->filters[FILTER_IGNORE].count) ||
	    estimate_detail_bytes(r->profile) < PRUNE_THRESHOLD_BYTES + 4 * l->pruned_size)
		return 0;
	int error = symbolizer_symbolize_profile(l->symbolizer, r->profile, inputs, input_count)
			    ?: profile_apply_source_maps(r->profile, &r->sources, false);
	for (int filter = FILTER_FOCUS; filter < FILTER_COUNT && error >= 0; filter++)
		error = remove_rejected_stacks(l, filter);
	l->pruned_size = estimate_detail_bytes(r->profile);
	return error;
}

int sample_loader_finish_side(struct sample_loader *l)
{
	_cleanup_(profile_freep) struct profile *rejected = take_ptr(&l->rejected);
	int result = l->has_samples;
	if (!l->has_samples && rejected) {
		struct report report = { rejected };
		result = filter_apply(&report, l->rejecting_filter,
				      &l->filters[l->rejecting_filter]);
		rejected = report.profile;
		if (l->is_rejected_incomplete)
			log_info("  (counted in the first part of the input)");
	}
	l->has_samples = l->is_rejected_incomplete = false;
	l->rejecting_filter = 0;
	return result;
}

int sample_loader_finish(struct sample_loader *l)
{
	return !l->is_aggregated && has_metadata_filters(l) ? filter_retain_samples(l->report, NULL)
							    : 0;
}
