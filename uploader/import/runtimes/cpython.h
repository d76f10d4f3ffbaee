// Decodes CPython code records (docs/spool-format.md). `position` is a byte offset in the bytecode.
#pragma once

#include "uploader/import/runtimes/code_frames.h"

int cpython_decode(struct cursor code, uint32_t position, struct code_frames *out);
