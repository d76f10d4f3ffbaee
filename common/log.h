// Log messages, one line each, on standard error.
//
// The entire line is escaped for terminals, so callers can pass names from profiled programs as is.
#pragma once

#include "common/base.h"

_printf_(2, 3) void log_line(const char *level, const char *format, ...);

#define log_info(...) log_line("", __VA_ARGS__)
#define log_warning(...) log_line("warning: ", __VA_ARGS__)
#define log_error(...) log_line("error: ", __VA_ARGS__)

// Logs an error message followed by strerror(-error), and returns `error`, a negative errno.
_printf_(2, 3) int log_errno(int error, const char *format, ...);
