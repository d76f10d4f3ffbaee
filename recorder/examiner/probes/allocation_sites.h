// Finds the places at which a file's code reports sampled allocations: the slow paths of Go and
// HotSpot, and OpenTelemetry's otel_memory USDT probes.
#pragma once

#include "common/binary/elf/elf.h"
#include "recorder/ipc/examiner_protocol.h"

// `ret` must be zero-initialized. A file without sites is not an error.
int allocation_sites_find(const struct elf *elf, struct allocation_sites *ret);
