// Derives the labels of an off-CPU sample from its struct wait_details.
#pragma once

#include "bpf/abi/records.h"
#include "bpf/abi/waits.h"
#include "format/segment.h"

#define WAIT_LABELS_MAX 3
#define LOCK_ID_DIGITS 12

// Writes at most WAIT_LABELS_MAX labels to `ret`, and returns their number. One may point into
// `lock_id_buffer`.
size_t wait_labels_build(const struct sample_record *record, const struct wait_details *details,
			 char lock_id_buffer[static LOCK_ID_DIGITS + 1], struct segment_label *ret);
