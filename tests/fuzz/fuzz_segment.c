// Fuzzes the segment decoder. Checksums would reject nearly every mutation, so the input is also
// used as block payloads: each a 2-byte size, then that many bytes.
#include "format/block.h"
#include "uploader/input/trim.h"

static void check_indexes(const struct segment *s)
{
	assert(s->nodes.count && s->label_sets.count && s->start_unix_ns <= s->end_unix_ns);
	vec_foreach(thread, &s->threads)
		assert(thread->process < s->processes.count);
	vec_foreach(frame, &s->frames)
		assert(frame->file < s->files.count && frame->type < FRAME_TYPE_COUNT);
	for (size_t i = 1; i < s->nodes.count; i++)
		assert(s->nodes.items[i].parent < i && s->nodes.items[i].frame < s->frames.count);
	vec_foreach(set, &s->label_sets)
		assert((size_t)set->first + set->count <= s->labels.count);
	vec_foreach(sample, &s->samples)
		assert(sample->thread < s->threads.count && sample->stack < s->nodes.count &&
		       sample->labels < s->label_sets.count && sample->kind < SAMPLE_KIND_COUNT &&
		       sample->truncated < TRUNCATION_COUNT);
}

// A decoded segment must survive an encode and decode round trip.
static void check_round_trip(const void *bytes, size_t size)
{
	_cleanup_(segment_freep) struct segment *s = NULL;
	_cleanup_(segment_freep) struct segment *decoded_copy = NULL;
	_cleanup_(buffer_deinit) struct buffer copy = {};
	if (segment_decode(bytes, size, 0, &s) < 0)
		return;
	check_indexes(s);
	if (trim_segment(s, &(struct time_range){}, &(struct spool_entry){}, &copy) < 0 ||
	    segment_decode(copy.data, copy.size, 0, &decoded_copy) < 0)
		abort();
	assert(decoded_copy->samples.count == s->samples.count);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
	static ZSTD_CCtx *zstd;
	zstd = zstd ?: ZSTD_createCCtx();
	check_round_trip(bytes, size);

	_cleanup_(buffer_deinit) struct buffer blocks = {};
	for (struct cursor c = cursor_of(bytes, size); c.left > 2;) {
		size_t requested_size = cursor_le16(&c), n = MIN(requested_size, c.left);
		struct buffer raw = { (uint8_t *)cursor_take(&c, n), n };
		block_append(&blocks, &(struct block){}, &raw, zstd);
	}
	check_round_trip(blocks.data, blocks.size);
	return 0;
}
