// Encodes one segment, block by block. It declares each process, thread, label set, frame and stack
// once, at first use.
//
// An allocation failure is sticky and is reported by the next encoder_write_block(), after which
// the caller must abandon the segment.
#pragma once

#include "common/interner.h"
#include "format/block.h"
#include "format/records.h"
#include "format/segment.h"

// The counters of a part of a segment.
struct segment_counts {
	uint64_t samples;
	uint64_t lost[LOSS_COUNT];
	uint64_t incidents[INCIDENT_COUNT];
};

struct encoder_stream {
	VEC(uint32_t) nodes;	// the frame of each, from node 1 on
	VEC(uint32_t) branches; // the first node of each, by its key in the node table

	// Since the last block.
	struct buffer columns[COLUMN_COUNT];
	uint64_t sample_count;
	uint64_t time_us;	   // of the last sample, from the start
	uint64_t extra_count_rows; // the samples that COLUMN_EXTRA_COUNT covers
};

struct encoder {
	// The caller sets these, and zeroes the rest.
	uint64_t sequence, period_ns, start_unix_ns;
	const struct segment_host *host;
	struct segment_recording recording;

	// Since the last block. The caller adds the losses and incidents.
	struct segment_counts pending;

	uint32_t counts[TABLE_COUNT];	      // excluding node 0 and label set 0
	uint32_t counts_written[TABLE_COUNT]; // as of the last block
	struct interner tables[TABLE_COUNT];  // not for files: the caller deduplicates those
	struct encoder_stream streams[STREAM_COUNT];
	struct block written; // the last block's header
	uint32_t block_count;
	struct buffer records, scratch;
	bool failed;
};

void encoder_deinit(struct encoder *e);

// Frees the tables that only adding samples needs. Files can still be updated, and blocks written.
void encoder_release_tables(struct encoder *e);

// Each returns the id of the entry in the segment.
uint32_t encoder_add_file(struct encoder *e, const struct segment_file *file);
uint32_t encoder_add_thread(struct encoder *e, const struct segment_process *process, uint32_t tid,
			    const char *name);
uint32_t encoder_add_labels(struct encoder *e, const struct segment_label *labels, size_t count);
uint32_t encoder_add_code(struct encoder *e, const struct segment_code *code); // from 1

// Replaces the metadata of the file with the id `index`.
void encoder_update_file(struct encoder *e, uint32_t index, const struct segment_file *file);

// The sample's stack is the node `sample->stack` extended by `frames`, root first. Returns the
// leaf's node, and stores each frame's node in `ret_nodes`. Nodes belong to the kind's stream.
// A row of ROW_KIND_WAKER must directly follow its off-CPU sample.
uint32_t encoder_add_sample(struct encoder *e, const struct segment_sample *sample,
			    const struct segment_frame *frames, size_t count, uint32_t *ret_nodes);

// The uncompressed bytes pending for the next block, and the bytes of memory in the tables.
size_t encoder_pending_bytes(const struct encoder *e);
size_t encoder_table_bytes(const struct encoder *e);

// Appends a block with all pending data to `out`, and clears the pending data.
int encoder_write_block(struct encoder *e, uint64_t end_unix_ns, bool last, ZSTD_CCtx *zstd,
			struct buffer *out);
