// Names PHP's frames. docs/runtimes/php.md gives a record's bytes.
#pragma once

#include "uploader/import/runtimes/runtimes.h"

int php_decode(struct cursor code, uint32_t position, struct code_frames *out);
