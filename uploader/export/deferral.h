// Defers the samples for which a receiver keeps failing, so that they do not block others. They
// stay in their segments and are retried after a delay. A zeroed struct is inactive.
#pragma once

#include "common/interner.h"

#define DEFERRED_FOREVER UINT64_MAX

struct deferral {
	uint64_t until_ns;	   // CLOCK_MONOTONIC
	unsigned extension_count;  // consecutive calls of deferral_extend()
	struct interner sequences; // of the segments that have only deferred samples left
};

// Also deactivates the deferral.
void deferral_deinit(struct deferral *d);

// Activates the deferral from `from_ns`. The delay doubles with each call.
void deferral_extend(struct deferral *d, uint64_t from_ns);
bool deferral_is_active(const struct deferral *d);

void deferral_add_segment(struct deferral *d, uint64_t sequence);

// Whether segment `sequence` has only deferred samples, so that it need not be read now.
bool deferral_has_segment(const struct deferral *d, uint64_t sequence);
