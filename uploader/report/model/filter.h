// Selects the samples of a report. A sample must pass every filter that has values, and passes one
// by matching any value; for labels, any value of each key, and no KEY!=VALUE.
#pragma once

#include "common/options.h"
#include "uploader/report/model/report.h"

enum filter {
	FILTER_PID,
	FILTER_PROCESS,
	FILTER_THREAD,
	FILTER_CONTAINER,
	FILTER_POD,
	FILTER_NAMESPACE,
	FILTER_LABEL,
	FILTER_TRACE,
	// These require symbolized frames, and test a stack before any frame is folded or hidden.
	FILTER_FOCUS,
	FILTER_IGNORE, // a sample passes if it matches no value
	FILTER_COUNT
};

// Returns whether `text` is valid for --pid: numbers separated by commas or whitespace.
bool is_pid_list(const char *text);

// Sets `selected[i]`, which must be false for a filter before FILTER_FOCUS, if sample `i` passes.
int filter_mark_samples(const struct report *r, enum filter filter,
			const struct string_list *values, bool *selected);

// Replaces the report's profile. -ENOENT: no sample of one side matches; the available values have
// been logged.
int filter_apply(struct report *r, enum filter filter, const struct string_list *values);

// -ENOENT: no frame has a type of --frame-type; the available types have been logged.
int filter_check_frame_types(const struct report *r);

// Applies --hide and --frame-type to the profile itself, for formats that do not use a call tree.
int filter_remove_hidden_frames(struct report *r);

// Like filter_apply(), for the sample kinds of the report's view. Unless `is_requested`, a side may
// have no such sample.
int filter_view(struct report *r, bool is_requested);

// Replaces the profile with a copy of the `selected` samples, or of all if that is NULL.
int filter_retain_samples(struct report *r, const bool *selected);
