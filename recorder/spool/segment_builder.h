// Builds an unsealed segment in memory, by deduplicating the recorder's samples into an encoder.
// Performs no I/O.
#pragma once

#include "format/encoder.h"
#include "recorder/spool/quota.h"

struct segment_builder {
	// The caller sets these members, including the encoder's public ones.
	struct encoder encoder;
	struct spool_quota *quota;
	uint64_t boot_to_unix_ns;
	uint64_t seed;

	VEC(struct spool_file *) files; // indexed by file index in the segment

	// Most samples repeat an entire stack, which one hash lookup finds.
	struct interner stack_hashes;
	VEC(uint32_t) stack_nodes;
	uint64_t stack_frame_count; // summed over the distinct stacks

	// Most other stacks share a prefix with the last new stack. Both vectors are root first.
	VEC(struct segment_frame) path;
	VEC(uint32_t) path_nodes;
	enum stream path_stream;
};

void segment_builder_deinit(struct segment_builder *builder);

// Frees the lookup tables. No sample can be added afterwards.
void segment_builder_release_indexes(struct segment_builder *builder);

// -ENOMEM: the sample was not added.
int segment_builder_add_sample(struct segment_builder *builder, const struct spool_sample *sample);

// Updates the segment's metadata for `file`. Returns true if an already written block references
// it.
bool segment_builder_resolve_file(struct segment_builder *builder, const struct spool_file *file);

bool segment_builder_is_resolved(const struct segment_builder *builder);

// Returns whether the segment has reached its limit on samples, files, frames or memory.
bool segment_builder_is_full(const struct segment_builder *builder);
