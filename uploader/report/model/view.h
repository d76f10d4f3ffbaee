// A view is the set of sample kinds that a report shows together. There is one for each kind, and
// "wall", which sums the kinds that are part of wall time.
#pragma once

#include "uploader/profile/profile.h"

#define VIEW_COUNT (SAMPLE_KIND_COUNT + 1)

struct view {
	const struct sample_kind_display *display;
	unsigned kinds; // bit mask of enum sample_kind
	enum sample_value_type value_type;
};

// `index` must be below VIEW_COUNT. Views are ordered like their kinds, and "wall" follows the
// last of its kinds.
struct view view_get(unsigned index);

// Appends the values of --kind in index order, separated by '|'.
void view_append_choices(struct buffer *out);

static inline bool view_includes(const struct view *view, const struct sample *sample)
{
	return view->kinds >> sample->kind & 1;
}

static inline bool view_has_bytes(const struct view *view)
{
	return view->kinds && sample_kind_has_bytes(__builtin_ctz(view->kinds));
}

// Returns the bit mask of the sample kinds in `p`.
unsigned profile_get_kind_mask(const struct profile *p);

// Returns the first view that is available for the mask `kinds`, or else view 0.
struct view view_get_default(unsigned kinds);

// Returns whether the mask `kinds` includes every kind of `view`.
static inline bool view_is_available(const struct view *view, unsigned kinds)
{
	return !(view->kinds & ~kinds);
}

// Returns whether the samples of `view` have durations or sizes, on each side that has any such
// sample.
bool view_has_values(const struct view *view, const struct profile *p);

// Appends a sentence with the views other than `current` that are available for the mask `kinds`,
// if any. `out` must be empty.
void view_describe_alternatives(const struct view *current, unsigned kinds, struct buffer *out);

// Logs that sentence.
void view_log_alternatives(const struct view *current, unsigned kinds);
