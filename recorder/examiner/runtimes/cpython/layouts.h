// Struct offsets for each CPython release.
#pragma once

#include "bpf/abi/runtimes/cpython.h"
#include "common/binary/elf/elf.h"

// Sets all members of *ret except `loop`. `interpreters` is relative to _PyRuntime, which is at
// `runtime_vaddr`. Returns false for an unknown release.
bool cpython_get_layout(const struct elf *elf, unsigned minor, uint64_t runtime_vaddr,
			struct cpython_layout *ret);
