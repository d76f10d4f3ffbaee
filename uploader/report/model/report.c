#include "uploader/report/model/report.h"

#include <inttypes.h>
#include <math.h>

// An earlier timestamp, from an imported file, counts from the host's boot.
#define EARLIEST_DATE_UNIX_NS (1000000000 * NS_PER_S)

static struct view apply_imported_name(const struct report *r, struct view view)
{
	if (r->imported.name[0] && streq(view.display->option, r->imported.display.option))
		view.display = &r->imported.display;
	return view;
}

struct view report_get_view(const struct report *r, unsigned index)
{
	return apply_imported_name(r, view_get(index));
}

void report_summarize(struct report *r)
{
	r->view = apply_imported_name(r, r->view);
	vec_foreach(sample, &r->profile->samples) {
		r->sides[sample->baseline].count += sample->count;
		r->sides[sample->baseline].value += sample->value;
		r->truncated[MIN(sample->truncated, TRUNCATION_COUNT)] += sample->count;
	}
	r->uses_values = view_has_values(&r->view, r->profile);
}

bool report_weighs_bytes(const struct report *r)
{
	return streq(r->imported.unit, "bytes") || (r->uses_values && view_has_bytes(&r->view));
}

static double get_duration_ns(const struct side_summary *s)
{
	return (double)(s->end_unix_ns - s->start_unix_ns);
}

bool report_durations_differ(const struct report *r)
{
	double current = get_duration_ns(&r->sides[SIDE_CURRENT]),
	       base = get_duration_ns(&r->sides[SIDE_BASE]);
	return current && base && MAX(current, base) > 1.1 * MIN(current, base);
}

static double get_side_size(const struct report *r, enum side side)
{
	const struct side_summary *s = &r->sides[side];
	if (r->scaling == SCALE_DURATION)
		return get_duration_ns(s);
	return (double)(r->uses_values ? s->value : s->count);
}

static double get_base_scale(const struct report *r)
{
	double current = get_side_size(r, SIDE_CURRENT), base = get_side_size(r, SIDE_BASE);
	return r->scaling != SCALE_NONE && current && base ? current / base : 1;
}

double report_get_sample_weight(const struct report *r, const struct sample *sample)
{
	double weight = (double)(r->uses_values ? sample->value : sample->count);
	return sample->baseline ? weight * get_base_scale(r) : weight;
}

struct call_tree_options report_get_tree_options(const struct report *r, unsigned detail)
{
	if (grouping_is_by_sample(&r->grouping))
		return (struct call_tree_options){ BY_FUNCTION, &r->grouping, detail, r->transform,
						   WAKERS_APPENDED };
	return (struct call_tree_options){ r->grouping.by, NULL, detail, r->transform,
					   WAKERS_APPENDED };
}

struct weight *report_compute_self_weights(const struct report *r, const struct call_tree *tree)
{
	struct weight *weights = calloc(tree->nodes.count, sizeof(*weights));
	for (size_t i = 0; weights && i < r->profile->samples.count; i++) {
		const struct sample *sample = &r->profile->samples.items[i];
		weights[tree->leaves[i]].by_side[sample->baseline] +=
			report_get_sample_weight(r, sample);
	}
	return weights;
}

struct quantity report_format_weight(const struct report *r, double weight)
{
	struct quantity q;
	if (report_weighs_bytes(r))
		return format_size((uint64_t)weight);
	if (!r->uses_values || !weight)
		snprintf(q.text, sizeof(q.text), "%.0f", weight);
	else if (weight < 1e9)
		snprintf(q.text, sizeof(q.text), "%.*f ms", weight < 1e7, weight / 1e6);
	else
		snprintf(q.text, sizeof(q.text), "%.*f s", weight < 1e12 ? 2 : 0, weight / 1e9);
	return q;
}

struct quantity report_format_change(const struct report *r, const struct weight *w)
{
	struct quantity q;
	double change = weight_get_change(w);
	snprintf(q.text, sizeof(q.text), "%c%.30s", change < 0 ? '-' : '+',
		 report_format_weight(r, fabs(change)).text);
	return q;
}

struct quantity format_relative_change(const struct weight *w)
{
	if (!w->by_side[SIDE_BASE])
		return (struct quantity){ "new" };
	if (!w->by_side[SIDE_CURRENT])
		return (struct quantity){ "gone" };
	struct quantity q;
	double percent = 100 * weight_get_change(w) / w->by_side[SIDE_BASE];
	snprintf(q.text, sizeof(q.text), "%+.*f%%", percent < 1000, percent);
	return q;
}

static void describe_total(const struct report *r, const struct side_summary *s, struct buffer *out)
{
	const struct imported_type *type = &r->imported;
	struct quantity total =
		report_format_weight(r, (double)(r->uses_values ? s->value : s->count));
	if (!type->name[0]) {
		if (r->uses_values && (s->count || s->empty_snapshot_kinds & r->view.kinds))
			buffer_printf(out, "%s of %s, ", total.text, r->view.display->value_label);
		buffer_printf(out, "%" PRIu64 " %s%s", s->count, r->view.display->sample_noun,
			      s->count == 1 ? "" : "s");
	} else if (r->uses_values || streq(type->unit, "bytes")) {
		buffer_printf(out, "%s of %s", total.text, type->name);
	} else if (streq(type->unit, "count")) {
		buffer_printf(out, "%s %s", total.text, type->name);
	} else {
		buffer_printf(out, "%s %s of %s", total.text, type->unit, type->name);
	}
}

void report_describe_side(const struct report *r, enum side side, struct buffer *out)
{
	const struct side_summary *s = &r->sides[side];
	if (r->comparing)
		buffer_printf(out, "%s", side == SIDE_BASE ? "Before: " : "After:  ");
	describe_total(r, s, out);
	if (s->start_unix_ns && s->end_unix_ns > s->start_unix_ns)
		buffer_printf(out, " in %s",
			      format_duration(s->end_unix_ns - s->start_unix_ns).text);
	if (s->start_unix_ns >= EARLIEST_DATE_UNIX_NS)
		buffer_printf(out, " from %s", format_time(s->start_unix_ns).text);
	if (side == SIDE_BASE && get_base_scale(r) != 1)
		buffer_printf(out, ", scaled by %.3g", get_base_scale(r));
}

// Appends "samples lost: 12 (ring_full 9, evicted 3)", or nothing if all counts in [first, end) are
// 0.
static void describe_counts(struct buffer *out, const char *title, const uint64_t *counts,
			    unsigned first, unsigned end, const char *(*name)(unsigned))
{
	uint64_t total = 0;
	for (unsigned i = first; i < end; i++)
		total += counts[i];
	if (!total)
		return;
	buffer_printf(out, "%s: %" PRIu64, title, total);
	const char *separator = " (";
	for (unsigned i = first; i < end; i++) {
		if (!counts[i])
			continue;
		buffer_printf(out, "%s%s %" PRIu64, separator, name(i), counts[i]);
		separator = ", ";
	}
	buffer_printf(out, ")");
}

void report_describe_losses(const struct report *r, struct buffer *out)
{
	size_t start = out->size;
	describe_counts(out, "samples lost", r->profile->lost, 0, LOSS_COUNT, loss_name);
	if (r->interruptions.count) {
		buffer_printf(out, "%s", out->size == start ? "" : "; ");
		interruptions_describe(&r->interruptions, out);
	}
	if (out->size == start)
		buffer_printf(out, "no samples lost");
	describe_counts(out, "; stacks truncated", r->truncated, TRUNCATED_NOT + 1,
			ARRAY_SIZE(r->truncated), truncation_name);
	describe_counts(out, "; other incidents", r->profile->incidents, 0, INCIDENT_COUNT,
			incident_name);
}
