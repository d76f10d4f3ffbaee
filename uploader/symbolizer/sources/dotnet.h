// .NET method names, from the bundle section that the examiner generated from a file's assemblies.
#pragma once

#include "common/binary/elf/elf.h"
#include "uploader/symbolizer/core/lookup.h"

// Resolves the addresses that represent methods. -ENOENT: `elf` has no such section.
int dotnet_symbols_lookup(const struct elf *elf, struct lookup *l);
