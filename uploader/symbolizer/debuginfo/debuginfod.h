// Downloads debug files from the servers in DEBUGINFOD_URLS. No request is made if it is unset.
//
// Downloads are stored in the cache directory. A 404 response is cached for ten minutes, and an
// unreachable server is skipped for the same time.
#pragma once

#include "uploader/symbolizer/core/symbol_file.h"
#include "uploader/symbolizer/debuginfo/context.h"

// Fetches the debug file with the GNU build ID `id`, in lower-case hex. -ENOENT: no server returned
// it.
int debuginfod_fetch(struct symbol_context *c, const char *id, struct symbol_file **ret);
