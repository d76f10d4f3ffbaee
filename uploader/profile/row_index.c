#include "uploader/profile/row_index.h"

#include <sys/auxv.h>

#define PREFETCH_DISTANCE 48 // slots

int row_index_grow(struct row_index *x, struct rows rows)
{
	// The keys are untrusted input, so the seed must be unpredictable.
	struct row_index grown = { .slot_count = MAX(2 * x->slot_count, 32),
				   .used = x->used,
				   .seed = XXH3_64bits((const void *)getauxval(AT_RANDOM), 16) };
	grown.slots = calloc(grown.slot_count, sizeof(*grown.slots));
	if (!grown.slots)
		return -ENOMEM;
	for (size_t i = 0; i < x->slot_count; i++) {
		row_index_prefetch_row(rows,
				       &x->slots[MIN(i + PREFETCH_DISTANCE, x->slot_count - 1)]);
		if (!x->slots[i])
			continue;
		// The keys are distinct, so rehashing needs no comparison.
		const char *key = rows.bytes + (x->slots[i] - 1) * rows.row_size;
		size_t slot = XXH3_64bits_withSeed(key, rows.key_size, grown.seed);
		while (grown.slots[slot & (grown.slot_count - 1)])
			slot++;
		grown.slots[slot & (grown.slot_count - 1)] = x->slots[i];
	}
	free(x->slots);
	*x = grown;
	return 0;
}
