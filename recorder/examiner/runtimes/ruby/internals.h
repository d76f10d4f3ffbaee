// Locates functions and variables that CRuby does not export, by analyzing the code that uses them.
#pragma once

#include "bpf/abi/runtimes/ruby.h"
#include "recorder/examiner/unwind/table.h"

// The exported symbols from which the analysis starts. Releases from 3.3 lack the last two.
struct ruby_exports {
	struct elf_symbol profile_frames, id_to_string, exec, context;
};

// Sets `context`, `context_offset`, `ids`, `exec` and `loop` in `layout`. Returns -ENOENT if any of
// them is not found.
int ruby_find_internals(const struct table *t, const struct ruby_exports *exports,
			struct ruby_layout *layout);
