// Decodes V8 code records (docs/spool-format.md). `position` is the line number | V8_INLINED.
#pragma once

#include "uploader/import/runtimes/code_frames.h"

int v8_decode(struct cursor code, uint32_t position, struct code_frames *out);
