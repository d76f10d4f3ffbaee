// A symbolized and filtered profile with its display options, and the writers of each format.
#pragma once

#include "uploader/input/last_snapshots.h"
#include "uploader/input/recordings.h"
#include "uploader/output/output.h"
#include "uploader/report/frames/call_tree.h"
#include "uploader/report/model/view.h"
#include "uploader/report/source/source_files.h"

// The two sides of a comparison, indexed by a sample's `baseline`.
enum side {
	SIDE_CURRENT,
	SIDE_BASE,
	SIDE_COUNT
};

// How the base is normalized to the current side.
#define SCALING_CHOICES "none|duration|total"
enum scaling {
	SCALE_NONE,
	SCALE_DURATION,
	SCALE_TOTAL,
};

struct side_summary {
	uint64_t start_unix_ns, end_unix_ns;
	uint64_t count, value;
	unsigned empty_snapshot_kinds; // bit mask of the kinds that were recorded, but have no
				       // samples
};

// The selected sample type, if it is an imported one. The strings are printable ASCII.
struct imported_type {
	char name[64], unit[32];
	struct sample_kind_display display; // points into `name`
};

struct report {
	struct profile *profile;
	bool comparing;
	struct side_summary sides[SIDE_COUNT];
	// Samples by reason; the last counts unknown reasons.
	uint64_t truncated[TRUNCATION_COUNT + 1];
	struct interruptions interruptions;
	struct oom_kills oom_kills;
	bool uses_values; // weights are durations or bytes, not counts

	struct view view;	       // the samples to show; for HTML, the initial view
	struct imported_type imported; // `name` is empty for Bobbin's own kinds
	const char *object; // selects the binary of a profile for a compiler; may be NULL
	struct grouping grouping;
	struct frame_transform transform;
	struct string_list peek, list; // patterns of functions
	struct source_options sources;
	int scaling; // enum scaling
	int sort_by_total;
	uint64_t limit; // of rows; 0 for the default
};

// Returns view_get(index), under the name of the imported type if that view shows it.
struct view report_get_view(const struct report *r, unsigned index);

// Computes the totals of `r` from its profile's samples.
void report_summarize(struct report *r);

// Returns whether the durations of the two sides differ by more than 10%.
bool report_durations_differ(const struct report *r);

// Returns whether the weights of `r` are bytes.
bool report_weighs_bytes(const struct report *r);

// Returns whether the weights of `r` are nanoseconds.
static inline bool report_weighs_time(const struct report *r)
{
	return r->uses_values && !report_weighs_bytes(r);
}

// A sum of values if the report `uses_values`, else of counts. The base is scaled.
struct weight {
	double by_side[SIDE_COUNT];
};

static inline void weight_add(struct weight *sum, const struct weight *more)
{
	sum->by_side[SIDE_CURRENT] += more->by_side[SIDE_CURRENT];
	sum->by_side[SIDE_BASE] += more->by_side[SIDE_BASE];
}

static inline double weight_get_change(const struct weight *w)
{
	return w->by_side[SIDE_CURRENT] - w->by_side[SIDE_BASE];
}

double report_get_sample_weight(const struct report *r, const struct sample *sample);

// Returns the options for a tree with the grouping and transform of `r`. `detail` is a mask of enum
// frame_detail.
struct call_tree_options report_get_tree_options(const struct report *r, unsigned detail);

// Returns the self weight of each node, or NULL. The caller frees the array.
struct weight *report_compute_self_weights(const struct report *r, const struct call_tree *tree);

struct quantity report_format_weight(const struct report *r, double weight); // "1.25 s" or "12"
struct quantity report_format_change(const struct report *r, const struct weight *w); // "+3 ms"
struct quantity format_relative_change(const struct weight *w); // "+12.5%", "new" or "gone"

// Each appends a sentence, without a newline.
void report_describe_side(const struct report *r, enum side side, struct buffer *out);
void report_describe_losses(const struct report *r, struct buffer *out);

// Each returns 0 or -ENOMEM. Write errors are stored in `out`.
int report_write_top(const struct report *r, struct output *out);
int report_write_folded(const struct report *r, struct output *out);
int report_write_json(const struct report *r, struct output *out);
int report_write_html(const struct report *r, struct output *out);
int report_write_svg(const struct report *r, struct output *out);
