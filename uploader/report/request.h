// The options that `bobbin report` and `bobbin top` share, and the loading of the profile that they
// select.
#pragma once

#include "uploader/report/inputs.h"
#include "uploader/report/model/filter.h"
#include "uploader/symbolizer/symbolizer.h"

struct report_request {
	struct report report;
	struct time_selection sources[SIDE_COUNT];
	struct symbolizer_options symbols;
	bool keeps_all_types; // without --sample-type, do not select the default type
	bool needs_events;    // retain the timestamp of each sample
	bool omits_idle_waits;
	bool is_aggregated; // omit the labels, threads and process IDs that --by does not need

	// Option values, as parsed.
	int view_index; // -1 without --kind
	const char *by, *since, *until, *sample_type;
	struct string_list filters[FILTER_COUNT], frame_types, bases, binaries, debug_dirs;
};

void report_request_deinit(struct report_request *q);

// Like options_parse(), with the shared options after those of `command`.
int report_request_parse_options(struct report_request *q, const struct command_spec *command,
				 int argc, char **argv);

// Validates the values of the option `name`, which are patterns of frames. Returns an exit status.
int report_request_check_patterns(const struct command_spec *command, const char *name,
				  const struct string_list *patterns);

// Validates the options, and resolves the inputs and time ranges. Returns an exit status.
int report_request_resolve(struct report_request *q, const struct command_spec *command,
			   char **paths, size_t path_count);

// Loads, filters and symbolizes the samples of every kind into a new `r->profile`, which the caller
// frees even after a failure. `r` is `q->report` or a copy of it. Logs every error except -ENOMEM.
int report_request_load(const struct report_request *q, struct symbolizer *symbolizer,
			struct open_inputs *inputs, struct report *r);
