// Matches mappings to files on this host, and translates their addresses to ELF virtual addresses.
#pragma once

#include "uploader/profile/profile.h"
#include "uploader/symbolizer/core/symbol_file.h"

// A file passed with --binary.
struct binary {
	struct symbol_file *file;
	struct content_id content_id; // computed on first use
	bool is_used;
};

// Whether `b` is the mapping's file, or the same build with more or fewer symbols. A mapping
// without any ID or hash matches, with a warning, if its basename and addresses are consistent with
// `b`.
bool binary_matches_mapping(struct binary *b, const struct profile *p, uint32_t mapping);

// For a profile without mappings: synthesizes one for `b`, and assigns every location to it. Logs
// an error and fails if the addresses do not belong to `b`.
int binary_synthesize_mapping(const struct binary *b, struct profile *p);

// Logs why `b` matches no mapping, with its IDs and those of the most likely mappings.
void binary_log_mismatch(const struct binary *b, const struct profile *p);

// Opens the mapping's path if the file there still has the mapping's identity. -ENOENT: it does
// not.
int mapping_open_original(const struct profile *p, const struct mapping *m,
			  struct symbol_file **ret);

// Whether `f` has a code segment with the address and size of `m`; true if `m` does not record
// them. Different programs can share a build ID, but are unlikely to also have code of the same
// size.
bool mapping_matches_layout(const struct mapping *m, const struct symbol_file *f);

// Never a code address.
#define ADDRESS_UNKNOWN UINT64_MAX

// Returns the ELF virtual address in `f` of `address` in `m`, or ADDRESS_UNKNOWN.
uint64_t mapping_translate_address(const struct mapping *m, const struct symbol_file *f,
				   uint64_t address);
