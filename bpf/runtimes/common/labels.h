// Appends labels to a sample. struct sample_record describes their encoding.
#pragma once

#include "bpf/unwind/context.h"

// Returns the end of the sample's labels if `size` more bytes fit there, or NULL. The caller adds
// the number of bytes that it writes to w->record.label_bytes.
static __always_inline char *label_reserve(struct walk *w, __u64 size)
{
	__u64 offset = 8 * (__u64)(w->record.kernel_frames + w->record.user_frames) +
		       w->record.label_bytes;
	barrier_var(offset);
	if (w->record.label_bytes + size > LABEL_BYTES_MAX || offset > sizeof(w->words) - size)
		return NULL;
	return (char *)w->words + offset;
}
