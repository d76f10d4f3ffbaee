// Cache of the code records that samples may still reference, stored verbatim.
//
// Records are stored in a circular arena, indexed by serial number, so that BPF can determine from
// the serial number alone when a record is about to be overwritten, and send it again.
#pragma once

#include "bpf/abi/shared_state.h"
#include "recorder/spool/writer.h"

struct code_record_cache {
	struct cached_code_record *arena; // allocated on the first insertion
	uint64_t end_serial;		  // the serial number that follows the newest record
};

void code_record_cache_insert(struct code_record_cache *cache, const struct code_record *record);

// Sets `frame->code` and `frame->type` for the FILE_CODE id `file`. If the record was lost or
// overwritten, the type is FRAME_UNKNOWN.
void code_record_cache_resolve_frame(struct code_record_cache *cache, uint32_t file,
				     struct spool_frame *frame);
