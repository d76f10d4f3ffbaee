// Detects the Go release that built a file, and selects the struct offsets of its runtime.
#pragma once

#include "common/binary/go/table.h"
#include "recorder/examiner/unwind/table.h"

#define GO_RELEASE_OLDEST 16
#define GO_RELEASE_NEWEST 27

// Returns the N of Go 1.N, or 0 if the file has no version string.
unsigned go_detect_release(const struct elf *elf);

// Stores the runtime's layout in `t`, or marks `release` as unsupported.
void go_set_layout(struct go_table *table, unsigned release, bool has_labels,
		   uint64_t cgo_call_vaddr, struct table *t);
