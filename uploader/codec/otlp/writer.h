// Builds consecutive OTLP requests of bounded size from the points of a profile.
//
// A request has one Resource for each distinct set of process attributes, which has one Profile for
// each combination of window, sample kind, period and snapshot, and a second one for object counts.
// The Profiles of one resource and kind all get different start times, across requests too, because
// Pyroscope keeps only one for each time.
#pragma once

#include "uploader/codec/otlp/attributes.h"

// One event or, if `time_unix_ns` is 0, the total of a sample that has no events.
struct otlp_point {
	uint64_t time_unix_ns, value, count;
	uint32_t sample;
	uint32_t kind; // enum sample_kind
};

typedef VEC(struct otlp_point) otlp_point_vec;

// Appends the profile's events, sorted by kind and otherwise in the profile's order. With `totals`,
// each kind's events are followed by the parts of sample counts that have no events.
int otlp_collect_points(const struct profile *p, bool totals, otlp_point_vec *out);

// A time interval during which sampling was active, including idle time.
struct otlp_window {
	uint64_t start_unix_ns, end_unix_ns;
	uint64_t lost[LOSS_COUNT];
	const struct otlp_point *points;
	size_t point_count;
	uint64_t start_offset_ns; // set by otlp_writer_split()
};

// Returns a window with the time range and loss counters of `p`.
struct otlp_window otlp_make_window(const struct profile *p, const otlp_point_vec *points);

struct otlp_writer;

// `options` must outlive the writer.
int otlp_writer_new(const struct otlp_options *options, struct otlp_writer **ret);
void otlp_writer_free(struct otlp_writer *w);
DEFINE_CLEANUP(struct otlp_writer *, otlp_writer_free)

// Frees the buffers that are otherwise reused between requests.
void otlp_writer_release_memory(struct otlp_writer *w);

// Starts a request of at most `limit` bytes; only its first point may exceed that. `p` must not
// change until otlp_writer_finish().
void otlp_writer_start(struct otlp_writer *w, const struct profile *p, size_t limit);

// Adds the points [first, end) until the request is full, and returns the number added. If a window
// is split across requests, its time range is split too.
size_t otlp_writer_add(struct otlp_writer *w, const struct otlp_window *window, size_t first,
		       size_t end);

// Returns the number of Profiles in the request.
size_t otlp_writer_count_profiles(const struct otlp_writer *w);

// The points of one Profile of a request.
struct otlp_part {
	const struct otlp_window *source; // as passed to otlp_writer_add()
	struct otlp_window window;	  // owns the points
	size_t done;			  // for the caller
};

typedef VEC(struct otlp_part) otlp_part_vec;

// Instead of otlp_writer_finish(): appends a part for each Profile to the empty vector `out`, in
// the order of the windows. The dialect must have `totals_only`, and a `max_request_samples` that
// fits in one Profile. On failure too, the caller frees the points of the parts.
int otlp_writer_split(const struct otlp_writer *w, otlp_part_vec *out);

// Appends the request to `out`.
int otlp_writer_finish(struct otlp_writer *w, struct buffer *out);
