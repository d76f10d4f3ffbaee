// Guesses from executable names which runtimes a recording will need.
//
// Those runtimes are included in the initial load of the BPF programs, which saves one reload each.
// A wrong guess costs only time and memory, because the examiner determines each file's actual
// runtime.
#pragma once

#include "common/cursor.h"
#include "recorder/config/config.h"

// Returns a bit mask of runtimes. `command_files` is a sequence of NUL-terminated paths.
uint32_t guess_runtimes(const struct config *config, struct cursor command_files);
