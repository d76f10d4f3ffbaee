#include "uploader/export/fanout.h"

struct flight {
	size_t count;
	struct otlp_part *parts[HTTP_CONCURRENCY_MAX];
	struct export_body bodies[HTTP_CONCURRENCY_MAX];
	struct export_result results[HTTP_CONCURRENCY_MAX];
};

static void flight_deinit(struct flight *flight)
{
	for (size_t i = 0; i < flight->count; i++)
		buffer_deinit(&flight->bodies[i].bytes);
}

static struct fanout_entry *get_entry(const struct fanout *f, const struct otlp_part *part)
{
	size_t index = 0;
	while (&f->batch->entries.items[index].window != part->source)
		index++;
	return &f->entries[index];
}

int fanout_init(struct fanout *f, const struct batch *batch, struct otlp_writer *writer)
{
	*f = (struct fanout){ batch, writer };
	f->entries = calloc(batch->entries.count, sizeof(*f->entries));
	if (!f->entries || otlp_writer_split(writer, &f->parts) < 0)
		return -ENOMEM;
	vec_foreach(part, &f->parts)
		get_entry(f, part)->pending_part_count++;
	return 0;
}

void fanout_deinit(struct fanout *f)
{
	vec_foreach(part, &f->parts)
		free((void *)part->window.points);
	vec_deinit(&f->parts);
	free(f->entries);
}

static int encode_parts(struct fanout *f, const struct exporter *exporter, size_t size_limit,
			struct flight *ret)
{
	_cleanup_(buffer_deinit) struct buffer request = {};
	int r = 0;
	vec_foreach(part, &f->parts) {
		if (r < 0 || ret->count == HTTP_CONCURRENCY_MAX)
			break;
		if (part->done == part->window.point_count)
			continue;
		size_t i = ret->count++;
		ret->parts[i] = part;
		otlp_writer_start(f->writer, f->batch->profile, size_limit);
		ret->bodies[i].point_count = otlp_writer_add(f->writer, &part->window, part->done,
							     part->window.point_count);
		request.size = 0;
		r = otlp_writer_finish(f->writer, &request)
			    ?: exporter_prepare(exporter, &request, &ret->bodies[i]);
		ret->bodies[i].profile_count = 1;
	}
	return r;
}

static void apply_result(struct fanout *f, struct otlp_part *part, const struct export_body *body,
			 const struct export_result *result, struct fanout_round *round)
{
	struct fanout_entry *entry = get_entry(f, part);
	if (result->outcome == OUTCOME_ACCEPTED) {
		part->done += body->point_count;
		entry->has_accepted_part = round->has_accepted_part = true;
		if (*result->reason)
			round->success = *result;
	} else if (result->outcome == OUTCOME_REFUSED || result->outcome == OUTCOME_PARTIAL ||
		   (result->is_unexplained && f->refuses_unexplained_errors &&
		    entry->has_accepted_part)) {
		part->done = part->window.point_count;
		entry->has_refused_part = true;
		entry->refusal = *result;
	} else if (!round->has_failed_part ||
		   result->retry_after_ns > round->failure.retry_after_ns) {
		round->has_failed_part = true;
		round->failure = *result;
		round->failed_size = body->uncompressed_size;
	}
	entry->pending_part_count -= part->done == part->window.point_count;
}

int fanout_send_round(struct fanout *f, struct exporter *exporter, size_t size_limit,
		      struct upload_counters *counters, struct fanout_round *ret)
{
	_cleanup_(flight_deinit) struct flight flight = {};
	int r = encode_parts(f, exporter, size_limit, &flight);
	if (r < 0)
		return r;
	exporter_send(exporter, flight.bodies, flight.count, flight.results);

	*ret = (struct fanout_round){};
	for (size_t i = 0; i < flight.count; i++) {
		upload_counters_add_request(counters, &flight.bodies[i], flight.results[i].outcome);
		apply_result(f, flight.parts[i], &flight.bodies[i], &flight.results[i], ret);
	}
	return 0;
}

bool fanout_has_pending_parts(const struct fanout *f)
{
	for (size_t i = 0; i < f->batch->entries.count; i++)
		if (f->entries[i].pending_part_count)
			return true;
	return false;
}

bool fanout_is_partly_accepted(const struct fanout *f)
{
	for (size_t i = 0; i < f->batch->entries.count; i++)
		if (f->entries[i].pending_part_count && f->entries[i].has_accepted_part)
			return true;
	return false;
}
