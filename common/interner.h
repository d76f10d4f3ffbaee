// Assigns the ids 0, 1, 2... to distinct byte strings, in insertion order. A zeroed interner is
// empty.
//
// This is the project's hash table: to map keys to values, store the values in a VEC indexed by id.
// A struct used as a key must have no padding. Keys cannot be removed individually; to bound an
// interner, clear or rebuild it.
#pragma once

#include "common/buffer.h"
#include "common/vec.h"

struct interner_key {
	uint32_t offset, size;
};

struct interner_slot {
	uint32_t hash;
	uint32_t id_plus_one; // 0: free
};

struct interner {
	struct buffer bytes;
	VEC(struct interner_key) keys;
	struct interner_slot *slots;
	size_t slot_count; // a power of two
	uint64_t seed;
};

void interner_deinit(struct interner *t);

// Removes every key, without releasing memory.
void interner_clear(struct interner *t);

// Returns 1 if `key` was inserted, 0 if it was already present, or -ENOMEM (also beyond 4 GiB of
// keys). `key` must not point into the interner.
int interner_add(struct interner *t, const void *key, size_t size, uint32_t *ret_id);

bool interner_find(const struct interner *t, const void *key, size_t size, uint32_t *ret_id);

static inline size_t interner_count(const struct interner *t)
{
	return t->keys.count;
}

// Returns the key, 8-byte aligned and NUL-terminated. The next interner_add() invalidates it.
static inline const void *interner_key(const struct interner *t, uint32_t id)
{
	return t->bytes.data + t->keys.items[id].offset;
}

static inline size_t interner_key_size(const struct interner *t, uint32_t id)
{
	return t->keys.items[id].size;
}

// Returns the bytes of memory in use, for callers that enforce a budget.
size_t interner_memory(const struct interner *t);
