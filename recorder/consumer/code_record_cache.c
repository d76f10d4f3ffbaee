#include "recorder/consumer/code_record_cache.h"

// The first arena unit of a cached record. `bytes` continues into the following units.
struct cached_code_record {
	uint64_t serial;
	struct spool_code spool;
	uint32_t frame_type;
	uint8_t bytes[CODE_UNIT_BYTES - CODE_HEADER_BYTES];
};

_Static_assert(sizeof(struct cached_code_record) == CODE_UNIT_BYTES,
	       "BPF computes serial numbers in units of this size");

void code_record_cache_insert(struct code_record_cache *cache, const struct code_record *record)
{
	if (!cache->arena)
		cache->arena = calloc(CODE_UNITS + code_record_unit_count(CODE_BYTES_MAX),
				      CODE_UNIT_BYTES);
	cache->end_serial =
		MAX(cache->end_serial, record->serial + code_record_unit_count(record->size));
	if (!cache->arena || cache->end_serial - record->serial > CODE_UNITS)
		return;

	struct cached_code_record *entry = &cache->arena[record->serial % CODE_UNITS];
	uint8_t *bytes = (uint8_t *)entry + CODE_HEADER_BYTES;
	*entry = (struct cached_code_record){ record->serial,
					      { bytes, record->size },
					      record->frame_type };
	memcpy(bytes, record->bytes, record->size);
}

void code_record_cache_resolve_frame(struct code_record_cache *cache, uint32_t file,
				     struct spool_frame *frame)
{
	// `file` holds the low bits of the serial number, which wrap at twice the arena's capacity.
	uint64_t age = (cache->end_serial - (file >> FILE_SLOT_BITS)) % (2 * CODE_UNITS);
	uint64_t serial = cache->end_serial - age;
	frame->type = FRAME_UNKNOWN;
	if (!cache->arena || age > CODE_UNITS || cache->arena[serial % CODE_UNITS].serial != serial)
		return;

	struct cached_code_record *entry = &cache->arena[serial % CODE_UNITS];
	frame->type = entry->frame_type;
	frame->code = &entry->spool;
	frame->code_generation = serial / CODE_UNITS;
}
