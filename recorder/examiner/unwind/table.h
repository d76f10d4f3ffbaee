// The in-memory form of a file's unwind table (bpf/abi/unwind_table.h).
//
// Rule sources are added in order of priority, and each claims spans of code that no earlier source
// covers. The spans are then visited in file order, and each span's source generates its rows.
#pragma once

#include "common/binary/elf/elf.h"
#include "common/interner.h"
#include "recorder/examiner/symbols/runtime_symbols.h"
#include "recorder/ipc/examiner_protocol.h"

struct table;
struct span;

// Embed this as the first member of a source's heap-allocated state.
struct rule_source {
	// Calls table_add_row() in ascending address order. Code for which it adds no row has no
	// rule.
	void (*add_rows)(struct rule_source *source, const struct span *span, struct table *t);
	void (*free)(struct rule_source *source);
};

struct span {
	uint64_t elf_vaddr;
	uint32_t file_off, size;
	uint32_t source;
	uint32_t cookie; // opaque value for the source
};

struct table {
	const struct elf *elf;
	struct file_identity identity;
	struct runtime_symbols exports; // valid only during runtimes_add_rules()

	// Set by the detected runtime, for its BPF unwinder.
	enum runtime runtime;
	uint32_t layout[RUNTIME_LAYOUT_WORDS];
	struct unsupported_runtime unsupported;
	uint8_t base_register; // tracked as SAVED_BASE_REGISTER; 0: REG_BASE

	VEC(struct rule_source *) sources;
	VEC(struct span) spans;
	size_t sorted_span_count; // leading spans, of earlier sources: sorted and disjoint

	const struct span *current;
	uint32_t first_bucket;
	uint64_t last_row_off, last_input_off; // file offsets of the last row stored and received
	VEC(uint32_t) index;		       // each bucket's first row
	VEC(uint32_t) rows;		       // a rule's id << 8 | the offset within the bucket
	struct interner rules;
	struct rule_cache_entry { // a zeroed entry is valid: rule 0 is all zeros
		struct unwind_rule rule;
		uint32_t id;
	} rule_cache[256];
	bool failed; // out of memory
};

// Takes ownership of `source`, even on failure. Spans added afterwards belong to it.
int table_add_source(struct table *t, struct rule_source *source);

// Ignores a span that is outside the file's executable segments, or that overlaps a span of an
// earlier source.
void table_add_span(struct table *t, uint64_t elf_vaddr, uint64_t size, uint32_t cookie);

// `rule` applies from `elf_vaddr` to the next row, or to the end of the current span.
void table_add_row(struct table *t, uint64_t elf_vaddr, const struct unwind_rule *rule);

// Converts `elf_vaddr` to the form that layouts store: an offset from BPF's mapping_get_base().
int64_t table_get_mapping_offset(const struct table *t, uint64_t elf_vaddr);

// Records the name of a runtime, such as "CPython 3.7", that was detected but cannot be unwound.
_printf_(2, 3) void table_set_unsupported(struct table *t, const char *format, ...);

// Call once, after the last rule source has added its spans. -EFBIG: too many distinct rules.
int table_generate_rows(struct table *t);

void table_deinit(struct table *t);
