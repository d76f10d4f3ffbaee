// Detects HotSpot by its VMStructs tables, and computes its struct hotspot_layout for BPF.
#pragma once

#include "recorder/examiner/unwind/table.h"

int hotspot_describe(struct table *t);
