// Parsers for perf maps and jitdump files, as specified in Linux's
// tools/perf/Documentation/jit-interface.txt and jitdump-specification.txt.
#pragma once

#include "common/io.h"
#include "common/vec.h"

// A range of JIT code. It is valid until a later entry overlaps it.
struct jit_entry {
	uint64_t start;
	uint32_t size;
	uint32_t name_offset, lines_offset; // file offsets, or 0
	uint32_t name_hash;
	uint64_t since_boot_ns; // upper bound on the time at which it was written
};

struct jit_entries {
	struct jit_entry *items; // oldest first
	size_t count, capacity;
};

// The parser's state between jobs.
struct jit_position {
	uint64_t offset;
	uint64_t lines_code_address, lines_offset; // of a JIT_CODE_DEBUG_INFO whose load is pending
};

// The caller sets `range` and zeroes the other members.
struct jit_file {
	struct file_range range;
	bool is_jitdump;
	uint32_t line_bias;
	uint64_t window_offset;
	struct buffer window;
};

void jit_file_init(struct jit_file *f);

// Returns at least `size` bytes from `offset`, or fewer at the end of the file. The next call
// invalidates them.
struct cursor jit_file_read_at(struct jit_file *f, uint64_t offset, size_t size);

// Reads one line or record. Returns 0 if no complete one remains.
int jit_file_read_entry(struct jit_file *f, struct jit_position *position, uint64_t since_boot_ns,
			struct jit_entries *entries);

// Appends the code record (docs/runtimes/perf-maps.md) for an address in the entry.
void jit_file_append_code_record(struct jit_file *f, const struct jit_entry *entry,
				 uint64_t address, struct buffer *out);
