// The examiner's sandbox: a job can use only the descriptors that were passed to it.
#pragma once

#include "common/base.h"

// Called once, in the parent: switches from root to nobody, and permanently drops all capabilities.
int sandbox_prepare(void);

// Called in each child before it reads its input: limits its run time, address space and system
// calls, and its file size to `output_limit` bytes.
int sandbox_enter(uint64_t output_limit);
