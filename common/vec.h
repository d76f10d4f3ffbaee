// Growable arrays of any type. A zeroed VEC is empty.
//
//	_cleanup_vec_ VEC(struct row) rows = {};
//	int r = vec_push(&rows, (struct row){ .pc = pc });
//
// The macros evaluate the vector more than once. Growing one moves its items.
#pragma once

#include "common/base.h"

#define VEC(type)                \
	struct {                 \
		type *items;     \
		size_t count;    \
		size_t capacity; \
	}

// `items` is the first member, so freeing "the vector" frees them.
#define _cleanup_vec_ _cleanup_(freep)

int vec_grow(void *items_pointer, size_t *capacity, size_t count, size_t more, size_t item_size);

// Reserves capacity for `more` additional items. Returns 0 or -ENOMEM.
#define vec_reserve(v, more)                  \
	((v)->capacity - (v)->count >= (more) \
		 ? 0                          \
		 : vec_grow(&(v)->items, &(v)->capacity, (v)->count, (more), sizeof(*(v)->items)))

// Returns 0 or -ENOMEM.
#define vec_push(v, ...)                 \
	(vec_reserve(v, 1) < 0 ? -ENOMEM \
			       : ((v)->items[(v)->count] = (__VA_ARGS__), (v)->count++, 0))

#define vec_foreach(item, v) \
	for (typeof(&*(v)->items) item = (v)->items; item && item < (v)->items + (v)->count; item++)

#define vec_sort(v, compare) \
	((v)->count ? qsort((v)->items, (v)->count, sizeof(*(v)->items), compare) : (void)0)

// Leaves an empty vector. Other members of the same struct are unchanged.
#define vec_deinit(v) (free((v)->items), (v)->items = NULL, (void)((v)->count = (v)->capacity = 0))
