// Finds the Go runtime's global variables through the code that uses them, because a stripped
// binary has the names of only its functions.
#pragma once

#include "common/binary/go/table.h"
#include "recorder/examiner/runtimes/common/references.h"

// Appends each reference that `function` makes to writable data to `out`, in instruction order.
// Appends none if there is no such function, or if it reaches its variables through the GOT, as the
// unused copy of the runtime in a plugin does.
int go_collect_variable_references(struct go_table *t, const char *function,
				   struct references *out);
