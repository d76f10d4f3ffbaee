// The address ranges of a runtime's functions, by which BPF recognizes their frames.
#pragma once

#include "bpf/abi/runtimes/range.h"
#include "recorder/examiner/unwind/table.h"

// Returns an empty range for an undefined symbol.
struct function_range get_symbol_range(const struct table *t, const struct elf_symbol *symbol);

// Sets ret[0] to the interpreter loop `loop`, and ret[1] to its .cold part, which may be empty.
int find_interpreter_loop_ranges(const struct table *t, const struct elf_symbol *loop,
				 struct function_range ret[2]);
