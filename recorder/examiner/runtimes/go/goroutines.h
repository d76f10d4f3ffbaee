// Locates what BPF needs to sample parked goroutines: the list of all goroutines, and the names of
// the wait reasons.
#pragma once

#include "bpf/abi/runtimes/go.h"
#include "common/binary/go/table.h"
#include "recorder/examiner/unwind/table.h"

// Leaves `layout->allgs` 0 if either variable is not found.
void go_locate_goroutines(struct go_table *table, const struct table *t, struct go_layout *layout);
