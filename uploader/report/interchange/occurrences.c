#include "uploader/report/interchange/occurrences.h"

static int compare_occurrences(const void *left, const void *right)
{
	const struct occurrence *a = left, *b = right;
	return COMPARE(a->time_unix_ns, b->time_unix_ns) ?: COMPARE(a->sample, b->sample);
}

int profile_list_occurrences(const struct profile *p, occurrence_vec *ret)
{
	_cleanup_free_ struct occurrence *remainders =
		calloc(p->samples.count + 1, sizeof(*remainders));
	if (!remainders || vec_reserve(ret, p->events.count) < 0)
		return -ENOMEM;
	for (size_t i = 0; i < p->samples.count; i++)
		remainders[i] = (struct occurrence){ 0, p->samples.items[i].count,
						     p->samples.items[i].value, i };
	vec_foreach(event, &p->events) {
		struct occurrence o = { event->time_unix_ns, 1 + event->extra_count, event->value,
					event->sample };
		struct occurrence *remainder = &remainders[event->sample];
		if (!p->samples.items[event->sample].value)
			o.value = 0; // the report counts samples
		remainder->count -= MIN(o.count, remainder->count);
		remainder->value -= MIN(o.value, remainder->value);
		ret->items[ret->count++] = o;
	}
	for (size_t i = 0; i < p->samples.count; i++)
		if (remainders[i].count && vec_push(ret, remainders[i]) < 0)
			return -ENOMEM;
	vec_sort(ret, compare_occurrences);
	return 0;
}
