// Decodes Ruby code records (docs/spool-format.md). `position` is the line number.
#pragma once

#include "uploader/import/runtimes/code_frames.h"

int ruby_decode(struct cursor code, uint32_t position, struct code_frames *out);
