// Locates the runtime's moduledata, which holds the base addresses of the pclntab's offsets.
#pragma once

#include "common/binary/go/table.h"

// Resolves the base addresses of `t`, whose header must have been read: sets `text_vaddr` and
// `gofunc_vaddr`, or relocates a table of Go 1.16 or 1.17. -EBADMSG: no moduledata matches `t`.
int go_table_find_bases(struct go_table *t, uint64_t table_vaddr);
