// The architecture-specific analysis of a stripped Erlang VM, implemented in x86_64.c and
// aarch64.c.
#pragma once

#include "common/base.h"
#include "common/cursor.h"

#define ENTRY_INSTRUCTIONS_MAX 32

// The relocated global offset table, through which arm64 code reaches exported variables.
struct offset_table {
	struct cursor entries;
	uint64_t elf_vaddr;
};

// The accesses of a function before its first call, unconditional jump or return.
struct entry_analysis {
	uint64_t variables[2];
	size_t variable_count;
	bool first_is_loaded;  // otherwise only its address is taken
	uint64_t index;	       // the variable that is read as 32 bits
	uint64_t shift_mask;   // bit N: it shifts left by N
	uint64_t offset_mask;  // bit N: it loads from offset N of a pointer
	uint64_t pointers[32]; // the variable that each register points to
};

static inline void entry_analysis_add_variable(struct entry_analysis *analysis, uint64_t elf_vaddr,
					       bool is_loaded)
{
	analysis->first_is_loaded |= is_loaded && !analysis->variable_count;
	if (analysis->variable_count < ARRAY_SIZE(analysis->variables))
		analysis->variables[analysis->variable_count] = elf_vaddr;
	analysis->variable_count++;
}

struct entry_analysis beam_analyze_entry(struct cursor code, uint64_t elf_vaddr,
					 const struct offset_table *got);

// Only a dirty scheduler's loop has `c_p->fcalls = CONTEXT_REDS`.
bool beam_is_dirty_loop(struct cursor code);
