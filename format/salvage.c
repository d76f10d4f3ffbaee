#include "format/salvage.h"

#include "format/records.h"

#define FRAME_MAGIC "\x28\xb5\x2f\xfd"
#define PAYLOADS_MAX 16
#define RAW_BYTES_MAX (8 * MIB)

struct salvage_totals {
	uint64_t start_unix_ns, samples, lost;
};

// After a power failure, a file can contain stale blocks of another file.
static bool continues_segment(struct cursor position, const struct salvage_totals *total)
{
	uint64_t start_unix_ns = cursor_uleb(&position);
	cursor_uleb(&position); // duration
	cursor_uleb(&position); // period
	return cursor_uleb(&position) == total->samples && !position.failed &&
	       (!total->start_unix_ns || start_unix_ns == total->start_unix_ns);
}

static void count_records(struct cursor c, struct salvage_totals *total)
{
	struct salvage_totals updated = *total;
	for (bool first = true; c.left; first = false) {
		uint64_t type = cursor_uleb(&c);
		struct cursor body = cursor_split(&c, cursor_uleb(&c));
		if (c.failed ||
		    (first && (type != RECORD_POSITION || !continues_segment(body, total))))
			return;
		uint64_t first_field = cursor_uleb(&body), second_field = cursor_uleb(&body);
		if (type == RECORD_SAMPLES || type == RECORD_EXTENDED_SAMPLES)
			updated.samples += MIN(first_field, SEGMENT_SAMPLES_MAX);
		if (type == RECORD_LOSS)
			updated.lost = MIN(updated.lost + MIN(second_field, SEGMENT_LOST_MAX),
					   SEGMENT_LOST_MAX);
	}
	*total = updated;
}

static void count_payload(struct cursor payload, struct salvage_totals *total)
{
	size_t stored_size = ZSTD_findFrameCompressedSize(payload.pos, payload.left);
	uint64_t raw_size = ZSTD_getFrameContentSize(payload.pos, payload.left);
	if (ZSTD_isError(stored_size) || raw_size > RAW_BYTES_MAX)
		return;
	_cleanup_free_ void *raw = malloc(raw_size + 1);
	if (raw && ZSTD_decompress(raw, raw_size, payload.pos, stored_size) == raw_size)
		count_records(cursor_of(raw, raw_size), total);
}

uint64_t salvage_count(struct cursor garbage, uint64_t start_unix_ns, uint64_t samples_before)
{
	struct salvage_totals total = { start_unix_ns, samples_before };
	for (int i = 0; i < PAYLOADS_MAX && garbage.left; i++) {
		const uint8_t *frame = memmem(garbage.pos, garbage.left, FRAME_MAGIC, 4);
		if (!frame)
			break;
		cursor_take(&garbage, frame - garbage.pos);
		count_payload(garbage, &total);
		cursor_take(&garbage, 4);
	}
	return MIN(total.samples - samples_before + total.lost, SEGMENT_LOST_MAX);
}
