// Loads the inputs of a report into its profile.
#pragma once

#include "uploader/import/time_selection.h"
#include "uploader/input/deduplicator.h"
#include "uploader/input/recordings.h"
#include "uploader/report/sample_loader.h"

// The loaded spools, segments and packs, which stay open for their symbol bundles.
struct open_inputs {
	struct input **items;
	size_t count, capacity;

	// Set before loading. If `select_segment` is not NULL, it is passed to
	// input_select_segments().
	bool (*select_segment)(void *context, const struct spool_entry *entry);
	void *select_context;
	bool may_be_empty; // a side without samples is not an error

	// Of the side that is being loaded.
	struct deduplicator deduplicator;
	struct recordings recordings;
	struct last_snapshots last_snapshots;
	const char *exceeded_limit; // by one of its segments
};

void open_inputs_deinit(struct open_inputs *inputs);

// Logs every error except -ENOMEM. Fails if corruption, the time range or a filter leaves no
// sample.
int report_load_side(struct sample_loader *loader, enum side side,
		     const struct time_selection *source, struct open_inputs *inputs);
