// Detects a file that exports OpenTelemetry's thread context.
#pragma once

#include "recorder/examiner/unwind/table.h"

int otel_describe(struct table *t);
