#include "common/vec.h"

int vec_grow(void *items_pointer, size_t *capacity, size_t count, size_t more, size_t item_size)
{
	size_t needed;
	if (__builtin_add_overflow(count, more, &needed))
		return -ENOMEM;
	size_t grown = MAX(needed, *capacity + *capacity / 2 + 8);

	void *items;
	memcpy(&items, items_pointer, sizeof(items));
	items = reallocarray(items, grown, item_size);
	if (!items)
		return -ENOMEM;
	memcpy(items_pointer, &items, sizeof(items));
	*capacity = grown;
	return 0;
}
