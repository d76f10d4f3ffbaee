// A progress indicator on standard error. It appears only on a terminal, and only after the
// operation has run for half a second.
//
//	_cleanup_(progress_clear) struct progress p = progress_begin("Packing", total);
//	progress_advance(&p, n);
#pragma once

#include "common/base.h"

struct progress {
	const char *title;
	uint64_t done, total; // in any unit
	uint64_t start_ns, next_draw_ns;
	bool on_terminal, drawn;
};

struct progress progress_begin(const char *title, uint64_t total);
void progress_advance(struct progress *p, uint64_t amount);

// Erases the line, before other output or at the end. progress_advance() redraws it.
void progress_clear(struct progress *p);
