// Incremental decoder for one of a function's pc-value tables.
#pragma once

#include "common/binary/go/table.h"
#include "common/vec.h"

// `value` applies from the previous run's `end`. Offsets are relative to the function's entry.
struct go_run {
	uint32_t end;
	int32_t value;
};

// Zero-initialize it before the first go_values_start().
struct go_values {
	struct go_table *table;
	VEC(struct go_run) runs;
	struct go_run last;
	uint32_t limit;	 // 0: the table has ended
	uint64_t offset; // of the next varint pair
};

static inline void go_values_deinit(struct go_values *v)
{
	vec_deinit(&v->runs);
}

// `values` is one of the `*_values` offsets of `f`.
void go_values_start(struct go_values *v, struct go_table *t, const struct go_function *f,
		     uint32_t values);

// Decodes until `runs` covers the offset, or the table ends.
void go_values_extend(struct go_values *v, uint32_t offset);

// Returns the value at `offset`, or -1 if the table does not cover it.
static inline int32_t go_values_get(struct go_values *v, uint32_t offset)
{
	if (offset >= v->last.end) {
		go_values_extend(v, offset);
		return offset < v->last.end ? v->last.value : -1;
	}
	const struct go_run *run = v->runs.items;
	for (size_t count = v->runs.count; count > 1; count -= count / 2)
		run += run[count / 2 - 1].end <= offset ? count / 2 : 0;
	return run->value;
}
