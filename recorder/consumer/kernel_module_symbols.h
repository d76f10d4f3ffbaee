// Symbols of frames in kernel modules and BPF programs, which BPF resolves at sample time
// (bpf/unwind/kernel_symbols.h).
//
// Each function is represented by a separate file with BUNDLE_FUNCTION. A zeroed struct is ready
// for use.
#pragma once

#include "bpf/abi/shared_state.h"
#include "common/interner.h"
#include "recorder/spool/writer.h"

// Between a symbol record and its sample, each other CPU can add the records of at most one sample.
#define RECENT_SYMBOL_RECORDS 1024

struct kernel_module_symbols {
	struct kernel_symbol_record recent[RECENT_SYMBOL_RECORDS];
	size_t received_count;

	struct interner paths;
	VEC(struct kernel_function *) functions; // indexed by the path's id
	size_t miss_count;			 // since the last sweep
};

void kernel_module_symbols_add_record(struct kernel_module_symbols *symbols,
				      const struct kernel_symbol_record *record);

// Returns the function at `address` in the sample being processed, or NULL. The result is valid
// until the next sweep, or for as long as a segment references it.
struct spool_file *kernel_module_symbols_lookup(struct kernel_module_symbols *symbols,
						uint64_t address);

// Evicts unreferenced functions, after every FUNCTIONS_PER_SWEEP misses. Call it between samples.
void kernel_module_symbols_sweep(struct kernel_module_symbols *symbols);
