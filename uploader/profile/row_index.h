// Open-addressing hash index over the rows of an array, keyed by each row's leading bytes. A zeroed
// index is empty.
//
// Loading a large profile is bound by memory latency. Unlike an interner, this stores no copy of
// the keys, so a lookup touches one slot and the row that the caller needs anyway.
#pragma once

#include "uploader/profile/profile.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

struct row_index {
	uint32_t *slots; // row index + 1, or 0 if free
	size_t slot_count, used;
	uint64_t seed;
};

static inline void row_index_deinit(struct row_index *x)
{
	free(x->slots);
}

struct rows {
	const char *bytes;
	size_t count, row_size, key_size;
};

#define ROWS(v, key_size) \
	((struct rows){ (const char *)(v)->items, (v)->count, sizeof(*(v)->items), key_size })

int row_index_grow(struct row_index *x, struct rows rows);

// Returns the slot of the row with `key`, or the free slot for inserting it. Always inlined so that
// the sizes in `rows` are compile-time constants.
__attribute__((always_inline)) static inline uint32_t *
row_index_find_slot(const struct row_index *x, struct rows rows, const void *key)
{
	for (size_t i = XXH3_64bits_withSeed(key, rows.key_size, x->seed);; i++) {
		uint32_t *slot = &x->slots[i & (x->slot_count - 1)];
		if (!*slot ||
		    memcmp(rows.bytes + (*slot - 1) * rows.row_size, key, rows.key_size) == 0)
			return slot;
	}
}

// Returns the index of the row with `key`, or -ENOMEM. For a new key it returns `rows.count`, and
// the caller must append the row.
__attribute__((always_inline)) static inline int64_t
row_index_add(struct row_index *x, struct rows rows, const void *key)
{
	if (rows.count >= UINT32_MAX ||
	    (x->used >= x->slot_count / 3 && row_index_grow(x, rows) < 0))
		return -ENOMEM;
	uint32_t *slot = row_index_find_slot(x, rows, key);
	if (!*slot) {
		*slot = rows.count + 1;
		x->used++;
	}
	return *slot - 1;
}

// Prefetches and returns the first slot that a lookup of `key` probes. Calling this for a batch of
// keys, then row_index_prefetch_row() for each, overlaps the cache misses.
__attribute__((always_inline)) static inline const uint32_t *
row_index_prefetch_slot(const struct row_index *x, struct rows rows, const void *key)
{
	static const uint32_t free_slot;
	if (!x->used)
		return &free_slot;
	const uint32_t *slot =
		&x->slots[XXH3_64bits_withSeed(key, rows.key_size, x->seed) & (x->slot_count - 1)];
	__builtin_prefetch(slot);
	return slot;
}

static inline void row_index_prefetch_row(struct rows rows, const uint32_t *slot)
{
	if (*slot)
		__builtin_prefetch(rows.bytes + (*slot - 1) * rows.row_size);
}

// Appends `*row` to the VEC `v` unless its key is present. Returns its index, or -ENOMEM.
#define vec_add_unique(v, index, row, key_size)                                            \
	({                                                                                 \
		int64_t index_ =                                                           \
			vec_reserve(v, 1) ?: row_index_add(index, ROWS(v, key_size), row); \
		if (index_ == (int64_t)(v)->count)                                         \
			(v)->items[(v)->count++] = *(row);                                 \
		index_;                                                                    \
	})

// Returns the index of `stack`, adding it if needed, or -ENOMEM. Stacks are added root first, so
// most are stored directly after their caller and are found there; only the others go in
// `branches`.
static inline int64_t stacks_add(stack_vec *stacks, struct row_index *branches, struct stack stack)
{
	size_t next = (size_t)stack.caller + 1;
	if (next == stacks->count)
		return next == UINT32_MAX || vec_push(stacks, stack) < 0 ? -ENOMEM : (int64_t)next;
	if (memcmp(&stacks->items[next], &stack, sizeof(stack)) == 0)
		return (int64_t)next;
	return vec_add_unique(stacks, branches, &stack, sizeof(stack));
}
