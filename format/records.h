// Constants that the encoder and the decoder share. docs/spool-format.md specifies them.
#pragma once

#include "common/base.h"
#include "format/sample_kind.h"

enum record_type {
	RECORD_POSITION = 1,
	RECORD_HOST = 2,
	RECORD_FILE = 3,
	RECORD_PROCESS = 4,
	RECORD_THREAD = 5,
	RECORD_LABELS = 6,
	RECORD_SAMPLES = 7,
	RECORD_LOSS = 8,
	RECORD_INCIDENT = 9,
	RECORD_CODE = 10,
	RECORD_EXTENDED_SAMPLES = 11,
};

// A flag of a position record.
#define POSITION_INTERRUPTED 1

// The tables of a segment, in the order of a position record.
enum table {
	TABLE_FILES,
	TABLE_PROCESSES,
	TABLE_THREADS,
	TABLE_LABEL_SETS,
	TABLE_FRAMES,
	TABLE_NODES,
	TABLE_CODES,
	TABLE_EXTENDED_FRAMES, // these two follow the record's flags
	TABLE_EXTENDED_NODES,
	TABLE_COUNT,
};

// Release 0.1.0 rejects a samples record with a kind after SAMPLE_PROBE, so those kinds have
// another record type, which it skips. A samples record declares frames and nodes, so each stream
// of records numbers its own.
enum stream {
	STREAM_BASIC,
	STREAM_EXTENDED,
	STREAM_COUNT,
};

// A row of an extended samples record with this kind is not a sample, but the waker of an off-CPU
// sample in the same block. Its value is that sample's row, and its extra count is the waker's
// type.
#define ROW_KIND_WAKER 127

static inline enum stream get_stream(uint64_t kind)
{
	return kind > SAMPLE_PROBE ? STREAM_EXTENDED : STREAM_BASIC;
}

static inline enum table get_frame_table(enum stream stream)
{
	return stream == STREAM_BASIC ? TABLE_FRAMES : TABLE_EXTENDED_FRAMES;
}

static inline enum table get_node_table(enum stream stream)
{
	return stream == STREAM_BASIC ? TABLE_NODES : TABLE_EXTENDED_NODES;
}

// The columns of a samples record, in order.
enum column {
	COLUMN_TIME,
	COLUMN_VALUE,
	COLUMN_KIND,
	COLUMN_TRUNCATION,
	COLUMN_THREAD,
	COLUMN_LABELS,
	COLUMN_PREFIX_NODE,
	COLUMN_NEW_NODE_COUNT,
	COLUMN_FRAME,
	COLUMN_FRAME_FILE,
	COLUMN_FRAME_TYPE,
	COLUMN_FRAME_OFFSET,
	COLUMN_FRAME_CODE,
	COLUMN_EXTRA_COUNT, // optional; omits trailing zeros
	COLUMN_COUNT,
};

// Zigzag encoding: the signed differences 0, -1, 1, -2... become 0, 1, 2, 3...
static inline uint64_t zigzag_encode(uint64_t difference)
{
	return difference << 1 ^ -(difference >> 63);
}

static inline uint64_t zigzag_decode(uint64_t stored)
{
	return stored >> 1 ^ -(stored & 1);
}
