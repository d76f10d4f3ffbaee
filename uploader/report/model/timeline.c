#include "uploader/report/model/timeline.h"

#define BUCKETS_MAX 3000

static uint64_t round_step_ns(uint64_t at_least_ns)
{
	static const uint32_t steps_ms[] = {
		1,    2,    5,	   10,	  20,	 50,	 100,	 200,	 500,	  1000,
		2000, 5000, 10000, 30000, 60000, 120000, 300000, 600000, 1800000,
	};
	for (size_t i = 0; i < ARRAY_SIZE(steps_ms); i++)
		if (steps_ms[i] * NS_PER_MS >= at_least_ns)
			return steps_ms[i] * NS_PER_MS;
	return roundup(at_least_ns, 3600 * NS_PER_S);
}

static bool is_shown(const struct profile *p, const struct event *event)
{
	const struct sample *sample = &p->samples.items[event->sample];
	return !sample->baseline && !sample_kind_is_snapshot(sample->kind);
}

static void choose_buckets(const struct report *r, struct timeline *t)
{
	uint64_t first = UINT64_MAX, last = 0;
	vec_foreach(event, &r->profile->events) {
		if (!is_shown(r->profile, event))
			continue;
		first = MIN(first, event->time_unix_ns);
		last = MAX(last, event->time_unix_ns);
	}
	if (first > last)
		return;

	const struct side_summary *side = &r->sides[SIDE_CURRENT];
	first = MIN(first, side->start_unix_ns ?: first);
	last = MAX(last, (side->end_unix_ns ?: 1) - 1);
	t->step_ns = round_step_ns((last - first) / BUCKETS_MAX);
	t->origin_unix_ns = first - first % t->step_ns;
	t->bucket_count = (last - t->origin_unix_ns) / t->step_ns + 1;
}

static uint32_t get_bucket(const struct timeline *t, const struct event *event)
{
	return (event->time_unix_ns - t->origin_unix_ns) / t->step_ns;
}

// Counting sort: stores the indices of the shown events in `order`, by bucket, and each bucket's
// end in `ends`. `ends` must be zeroed and have bucket_count + 1 entries.
static void sort_events(const struct profile *p, const struct timeline *t, uint32_t *order,
			size_t *ends)
{
	vec_foreach(event, &p->events)
		if (is_shown(p, event))
			ends[get_bucket(t, event) + 1]++;
	for (size_t i = 0; i < t->bucket_count; i++)
		ends[i + 1] += ends[i];
	vec_foreach(event, &p->events)
		if (is_shown(p, event))
			order[ends[get_bucket(t, event)]++] = event - p->events.items;
}

struct total {
	uint64_t count, value;
};

// Sums the events of one bucket by sample. `totals` is zeroed on entry and on return.
static void add_bucket(struct timeline *t, uint32_t bucket, const struct event *events,
		       const uint32_t *order, size_t count, struct total *totals)
{
	for (size_t i = 0; i < count; i++) {
		const struct event *event = &events[order[i]];
		totals[event->sample].count += 1 + event->extra_count;
		totals[event->sample].value += event->value;
	}
	for (size_t i = 0; i < count; i++) {
		uint32_t sample = events[order[i]].sample;
		if (!totals[sample].count)
			continue;
		buffer_uleb(&t->rows, bucket);
		buffer_uleb(&t->rows, sample);
		buffer_uleb(&t->rows, totals[sample].count);
		buffer_uleb(&t->rows, totals[sample].value);
		t->row_count++;
		totals[sample] = (struct total){};
	}
}

int timeline_build(const struct report *r, struct timeline *ret)
{
	const struct profile *p = r->profile;
	choose_buckets(r, ret);
	if (!ret->bucket_count)
		return 0;

	_cleanup_free_ size_t *ends = calloc(ret->bucket_count + 1, sizeof(*ends));
	_cleanup_free_ uint32_t *order = calloc(p->events.count, sizeof(*order));
	_cleanup_free_ struct total *totals = calloc(p->samples.count, sizeof(*totals));
	if (!ends || !order || !totals || p->events.count > UINT32_MAX)
		return -ENOMEM;
	sort_events(p, ret, order, ends);
	for (size_t bucket = 0, start = 0; bucket < ret->bucket_count; start = ends[bucket++])
		add_bucket(ret, bucket, p->events.items, order + start, ends[bucket] - start,
			   totals);
	return ret->rows.failed ? -ENOMEM : 0;
}
