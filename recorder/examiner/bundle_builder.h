// Builds symbol bundles: the sections of a file that symbolization needs, without its code or data.
#pragma once

#include "common/binary/elf/elf.h"
#include "recorder/ipc/examiner_protocol.h"

// `debug` is the file's separate debug file, or NULL.
int bundle_describe(const struct elf *elf, const struct elf *debug, struct bundle_info *ret);
int bundle_write(const struct elf *elf, const struct elf *debug, bool with_debug_data, int fd);

// Compares the .gnu_debuglink checksum if `elf` has one, and the build IDs otherwise.
bool debug_file_matches(const struct elf *elf, const struct elf *debug);
