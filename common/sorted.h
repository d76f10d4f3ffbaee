// Sorting and searching arrays whose items start with a uint64_t key, such as an address.
//
// The functions are inlined so that `item_size` is a constant: these are the hottest loops of a
// large batch, and several times as fast as qsort() and bsearch().
#pragma once

#include "common/vec.h"

static _always_inline_ uint64_t get_sort_key(const void *items, size_t item_size, size_t index)
{
	uint64_t key;
	memcpy(&key, (const char *)items + index * item_size, sizeof(key));
	return key;
}

// A stable radix sort. Returns 0 or -ENOMEM.
static _always_inline_ int sort_by_key(void *items, size_t count, size_t item_size)
{
	uint64_t varying_bits = 0;
	bool is_sorted = true;
	for (size_t i = 1; i < count; i++) {
		uint64_t a = get_sort_key(items, item_size, i - 1),
			 b = get_sort_key(items, item_size, i);
		varying_bits |= a ^ b;
		is_sorted &= a <= b;
	}
	if (is_sorted)
		return 0;
	_cleanup_free_ char *scratch = reallocarray(NULL, count, item_size);
	if (!scratch)
		return -ENOMEM;

	char *from = items, *to = scratch;
	for (unsigned shift = 0; shift < 64; shift += 8) {
		if (!(uint8_t)(varying_bits >> shift))
			continue;
		size_t next[257] = {};
		for (size_t i = 0; i < count; i++)
			next[1 + (uint8_t)(get_sort_key(from, item_size, i) >> shift)]++;
		for (size_t digit = 1; digit < 256; digit++)
			next[digit] += next[digit - 1];
		for (size_t i = 0; i < count; i++) {
			uint8_t digit = get_sort_key(from, item_size, i) >> shift;
			memcpy(to + next[digit]++ * item_size, from + i * item_size, item_size);
		}
		to = from;
		from = from == scratch ? items : scratch;
	}
	if (from != items)
		memcpy(items, from, count * item_size);
	return 0;
}

// Returns the index of the first item whose key is at least `key`, or `count`.
static _always_inline_ size_t sorted_lower_bound(const void *items, size_t count, size_t item_size,
						 uint64_t key)
{
	size_t low = 0;
	for (; count > 1; count -= count / 2)
		low += get_sort_key(items, item_size, low + count / 2 - 1) < key ? count / 2 : 0;
	return low + (count && get_sort_key(items, item_size, low) < key);
}

#define vec_sort_by_key(v) sort_by_key((v)->items, (v)->count, sizeof(*(v)->items))
#define vec_lower_bound(v, key) sorted_lower_bound((v)->items, (v)->count, sizeof(*(v)->items), key)

// Returns the index of the first item whose key is greater than `key`, or the count.
#define vec_upper_bound(v, key) ((key) == UINT64_MAX ? (v)->count : vec_lower_bound(v, (key) + 1))
