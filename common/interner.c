#include "common/interner.h"

#include <sys/auxv.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

void interner_deinit(struct interner *t)
{
	buffer_deinit(&t->bytes);
	vec_deinit(&t->keys);
	free(t->slots);
	*t = (struct interner){};
}

void interner_clear(struct interner *t)
{
	t->bytes.size = 0;
	t->keys.count = 0;
	if (t->slots)
		memset(t->slots, 0, t->slot_count * sizeof(*t->slots));
}

// Returns the slot that holds `key`, or the free slot at which to insert it (linear probing).
static struct interner_slot *find_slot(const struct interner *t, uint32_t hash, const void *key,
				       size_t size)
{
	for (size_t i = hash;; i++) {
		struct interner_slot *slot = &t->slots[i & (t->slot_count - 1)];
		if (!slot->id_plus_one)
			return slot;
		uint32_t id = slot->id_plus_one - 1;
		if (slot->hash == hash && interner_key_size(t, id) == size &&
		    (!size || memcmp(interner_key(t, id), key, size) == 0))
			return slot;
	}
}

static int grow_slots(struct interner *t)
{
	size_t count = t->slot_count ? 2 * t->slot_count : 32;
	struct interner_slot *slots = calloc(count, sizeof(*slots));
	if (!slots)
		return -ENOMEM;

	// Profiled programs control some keys, so the hash is seeded against collision attacks.
	if (!t->slots)
		t->seed = XXH3_64bits((const void *)getauxval(AT_RANDOM), 16);

	for (size_t old = 0; old < t->slot_count; old++) {
		if (!t->slots[old].id_plus_one)
			continue;
		size_t i = t->slots[old].hash;
		while (slots[i & (count - 1)].id_plus_one)
			i++;
		slots[i & (count - 1)] = t->slots[old];
	}
	free(t->slots);
	t->slots = slots;
	t->slot_count = count;
	return 0;
}

int interner_add(struct interner *t, const void *key, size_t size, uint32_t *ret_id)
{
	if (t->keys.count >= t->slot_count / 8 * 5 && grow_slots(t) < 0)
		return -ENOMEM;

	uint32_t hash = XXH3_64bits_withSeed(key, size, t->seed);
	struct interner_slot *slot = find_slot(t, hash, key, size);
	if (slot->id_plus_one) {
		*ret_id = slot->id_plus_one - 1;
		return 0;
	}

	size_t padded = roundup(size + 1, 8);
	if (padded > UINT32_MAX - t->bytes.size)
		return -ENOMEM;
	uint8_t *destination = buffer_reserve(&t->bytes, padded);
	if (!destination || vec_push(&t->keys, (struct interner_key){ t->bytes.size, size }) < 0)
		return -ENOMEM;
	memset(destination + padded - 8, 0, 8);
	if (size)
		memcpy(destination, key, size);
	t->bytes.size += padded;

	*slot = (struct interner_slot){ hash, t->keys.count };
	*ret_id = t->keys.count - 1;
	return 1;
}

bool interner_find(const struct interner *t, const void *key, size_t size, uint32_t *ret_id)
{
	if (!t->slots)
		return false;
	uint32_t found =
		find_slot(t, XXH3_64bits_withSeed(key, size, t->seed), key, size)->id_plus_one;
	if (found)
		*ret_id = found - 1;
	return found;
}

size_t interner_memory(const struct interner *t)
{
	return t->bytes.size + t->keys.count * sizeof(*t->keys.items) +
	       t->slot_count * sizeof(*t->slots);
}
