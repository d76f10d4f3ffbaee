// Converts a profile to the writer's points, and an entire profile to one request.
#include "uploader/codec/otlp/otlp.h"
#include "uploader/codec/otlp/writer.h"

// `remainders` may be NULL. Otherwise each event is subtracted from its sample's entry in it.
static void add_events(const struct profile *p, uint32_t kind, struct otlp_point *remainders,
		       otlp_point_vec *out)
{
	vec_foreach(event, &p->events) {
		if (p->samples.items[event->sample].kind != kind)
			continue;
		if (remainders) {
			struct otlp_point *total = &remainders[event->sample];
			if (!total->count)
				continue;
			total->count -= MIN(total->count, 1 + event->extra_count);
			total->value -= MIN(total->value, event->value);
		}
		out->items[out->count++] =
			(struct otlp_point){ event->time_unix_ns, event->value,
					     1 + event->extra_count, event->sample, kind };
	}
}

int otlp_collect_points(const struct profile *p, bool totals, otlp_point_vec *out)
{
	size_t total_count = totals ? p->samples.count : 0;
	_cleanup_free_ struct otlp_point *remainders = calloc(total_count + 1, sizeof(*remainders));
	if (!remainders || vec_reserve(out, p->events.count + total_count) < 0)
		return -ENOMEM;
	for (uint32_t i = 0; i < total_count; i++) {
		const struct sample *sample = &p->samples.items[i];
		remainders[i] =
			(struct otlp_point){ 0, sample->value, sample->count, i, sample->kind };
	}

	for (uint32_t kind = 0; kind < SAMPLE_KIND_COUNT; kind++) {
		add_events(p, kind, totals ? remainders : NULL, out);
		for (size_t i = 0; i < total_count; i++)
			if (remainders[i].kind == kind && remainders[i].count)
				out->items[out->count++] = remainders[i];
	}
	return 0;
}

struct otlp_window otlp_make_window(const struct profile *p, const otlp_point_vec *points)
{
	struct otlp_window window = { p->start_unix_ns, p->end_unix_ns, .points = points->items,
				      .point_count = points->count };
	memcpy(window.lost, p->lost, sizeof(window.lost));
	return window;
}

int otlp_write(const struct profile *p, struct buffer *out)
{
	const struct otlp_options options = { .ids = true };
	_cleanup_(otlp_writer_freep) struct otlp_writer *w = NULL;
	_cleanup_vec_ otlp_point_vec points = {};
	if (otlp_collect_points(p, true, &points) < 0 || otlp_writer_new(&options, &w) < 0)
		return -ENOMEM;
	if (!points.count)
		return -ENODATA;

	struct otlp_window window = otlp_make_window(p, &points);
	otlp_writer_start(w, p, INT32_MAX);
	size_t added = otlp_writer_add(w, &window, 0, points.count);
	return otlp_writer_finish(w, out) ?: added < points.count ? -EFBIG : 0;
}
