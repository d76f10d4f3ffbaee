// A pc-value table is a sequence of varint pairs: the zigzag-encoded value delta, and the length of
// its run in quanta. A delta of zero terminates the table, except in the first pair.
#include "common/binary/go/values.h"

#define PAIR_SIZE_MAX 10

void go_values_start(struct go_values *v, struct go_table *t, const struct go_function *f,
		     uint32_t values)
{
	v->table = t;
	v->runs.count = 0;
	v->last = (struct go_run){ 0, -1 };
	v->limit = values ? f->size : 0;
	v->offset = t->parts[GO_VALUES] + values;
}

// Fast path for one-byte varints: they are the majority, and decoding dominates symbolization time.
static inline uint32_t read_varint(struct cursor *c)
{
	if (__builtin_expect(!c->left || *c->pos >= 0x80, 0))
		return cursor_uleb(c);
	c->left--;
	return *c->pos++;
}

// Decodes the pairs that start more than `margin` bytes before the end of `c`.
static void decode_runs(struct go_values *v, struct cursor c, size_t margin, uint32_t offset)
{
	struct go_run run = v->last, *next = v->runs.items + v->runs.count;
	uint64_t quantum = v->table->quantum, limit = v->limit, available = c.left;
	while (run.end <= offset && c.left > margin) {
		uint32_t delta = read_varint(&c);
		uint64_t size = delta || !run.end ? read_varint(&c) * quantum : 0;
		if (size - 1 >= limit - run.end) {
			v->table->damaged |= size || c.failed;
			v->limit = 0;
			break;
		}
		run.value = (int32_t)((uint32_t)run.value + (-(delta & 1) ^ (delta >> 1)));
		run.end += size;
		*next++ = run;
	}
	v->last = run;
	v->runs.count = next - v->runs.items;
	v->offset += available - c.left;
}

void go_values_extend(struct go_values *v, uint32_t offset)
{
	struct go_table *t = v->table;
	while (v->last.end <= offset && v->last.end < v->limit) {
		struct cursor c = go_table_read_cached(t, v->offset, t->parts[GO_VALUES + 1]);
		t->damaged |= c.failed;
		t->out_of_memory |= vec_reserve(&v->runs, c.left / 2 + 1) < 0;
		if (c.failed || t->out_of_memory)
			v->limit = 0;
		else
			decode_runs(v, c, c.left > PAIR_SIZE_MAX ? PAIR_SIZE_MAX : 0, offset);
	}
}
