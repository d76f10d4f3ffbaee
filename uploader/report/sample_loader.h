// Adds samples to a report's profile, filtering and aggregating them as they are read, so that
// memory grows with the result and not with the input.
#pragma once

#include "uploader/import/segment.h"
#include "uploader/report/model/filter.h"
#include "uploader/symbolizer/symbolizer.h"

struct sample_loader {
	// The caller sets these, and zeroes the rest.
	struct report *report;
	const struct string_list *filters; // by enum filter
	struct symbolizer *symbolizer;	   // NULL disables sample_loader_prune()
	bool is_aggregated;		   // the output shows only stacks and the report's grouping

	// Of the current side. Until a sample passes, `rejected` collects those that passed the
	// most filters, for the error message.
	bool has_samples;
	struct profile *rejected;
	enum filter rejecting_filter;
	bool is_rejected_incomplete;

	size_t pruned_size; // of the profile, after the last pruning
};

void sample_loader_deinit(struct sample_loader *l);

// Each applies the filters before FILTER_FOCUS, and logs every error except -ENOMEM.
int sample_loader_add_segment(struct sample_loader *l, const struct segment *segment,
			      const struct time_range *range);
int sample_loader_add_file(struct sample_loader *l, const char *path,
			   const struct time_range *range);

// If labels and timestamps have made the profile large, symbolizes it and drops samples that
// --focus or --ignore will reject. This replaces the report's profile.
int sample_loader_prune(struct sample_loader *l, struct input *const *inputs, size_t input_count);

// Returns 1 if the current side has samples, and 0 if its inputs had none in the time range.
// -ENOENT: none passed the filters, which has been logged.
int sample_loader_finish_side(struct sample_loader *l);

// Removes the profile's entries that only rejected samples reference.
int sample_loader_finish(struct sample_loader *l);
