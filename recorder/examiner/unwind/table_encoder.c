#include "recorder/examiner/unwind/table_encoder.h"

#include "bpf/abi/runtimes/go.h"

struct rule_usage {
	uint32_t id, row_count;
};

static int compare_by_usage(const void *left, const void *right)
{
	const struct rule_usage *a = left, *b = right;
	return COMPARE(b->row_count, a->row_count) ?: COMPARE(a->id, b->id);
}

// Pads `out` so that its size plus `trailing_words` is a multiple of `alignment_words`. A word is 4
// bytes.
static void append_padding(struct buffer *out, size_t trailing_words, size_t alignment_words)
{
	while (!out->failed && (out->size + 4 * trailing_words) % (4 * alignment_words))
		buffer_append(out, &(uint16_t){ 0 }, 2);
}

union short_rule rule_encode_short(const struct unwind_rule *rule, enum runtime runtime)
{
	union short_rule s = { .kind = rule->kind,
			       .cfa_reg = rule->cfa_reg,
			       .cfa_off = rule->cfa_off };
	bool fits = rule->kind != RULE_CFA_LOADED && s.cfa_off == rule->cfa_off;
	for (enum saved reg = 0; reg < SAVED_COUNT; reg++) {
		s.flags |= SHORT_LOCATION(reg, rule_get_location(rule, reg));
		s.saved_words[reg] = (int8_t)rule->saved_words[reg];
		fits &= rule_get_location(rule, reg) <= LOCATION_AT_CFA &&
			s.saved_words[reg] == rule->saved_words[reg];
	}
	if (!fits)
		return (union short_rule){ .kind = SHORT_TOO_LONG };

	bool is_wrapper = runtime == RUNTIME_GO && rule->kind == GO_RULE_WRAPPER;
	if ((rule->kind == RULE_CFA || is_wrapper) && rule->cfa_off &&
	    (rule->cfa_reg == REG_SP || rule->cfa_reg == REG_FP) &&
	    rule_get_location(rule, SAVED_RA) == LOCATION_AT_CFA)
		s.flags |= SHORT_IS_SIMPLE | !is_wrapper << SHORT_IS_VISIBLE_BIT;
	return s;
}

// Returns the short form of rule `id`. A rule that has none is appended to the long rules in `out`,
// and the result refers to it.
static union short_rule encode_rule(const struct table *t, uint32_t id, struct buffer *out)
{
	struct unwind_rule rule;
	memcpy(&rule, interner_key(&t->rules, id), sizeof(rule));
	union short_rule s = rule_encode_short(&rule, t->runtime);
	if (s.kind != SHORT_TOO_LONG)
		return s;
	size_t long_rule_index = (out->size - sizeof(t->layout)) / sizeof(rule);
	if (long_rule_index > UINT16_MAX)
		return (union short_rule){ .kind = RULE_UNSUPPORTED };
	buffer_append(out, &rule, sizeof(rule));
	s.cfa_off = long_rule_index;
	return s;
}

// Appends the rules, most frequent last, and sets ret_numbers[id] to each rule's frequency rank.
static int encode_rules(const struct table *t, struct buffer *out, uint32_t *ret_numbers)
{
	size_t count = interner_count(&t->rules);
	_cleanup_free_ struct rule_usage *usages = calloc(count, sizeof(*usages));
	_cleanup_free_ union short_rule *short_rules = calloc(count, sizeof(*short_rules));
	if (!usages || !short_rules)
		return -ENOMEM;
	for (size_t id = 0; id < count; id++)
		usages[id].id = id;
	vec_foreach(row, &t->rows)
		usages[*row >> 8].row_count++;
	qsort(usages, count, sizeof(*usages), compare_by_usage);

	for (size_t number = 0; number < count; number++) {
		ret_numbers[usages[number].id] = number;
		short_rules[count - 1 - number] = encode_rule(t, usages[number].id, out);
	}
	append_padding(out, SHORT_RULE_WORDS * count, INDEX_UNIT_WORDS);
	buffer_append(out, short_rules, count * sizeof(*short_rules));
	return 0;
}

static uint16_t *encode_row(uint16_t *destination, uint32_t number, uint8_t offset)
{
	uint32_t high_digits = number / ROW_BASE;
	if (high_digits)
		destination = encode_row(destination, high_digits, offset);
	*destination = (number % ROW_BASE | (high_digits ? ROW_BASE : 0)) << 8 | offset;
	return destination + 1;
}

static int encode_rows(const struct table *t, const uint32_t *numbers, struct buffer *out)
{
	size_t index_bytes = 4 * (t->index.count + 1);
	uint8_t *reserved = buffer_reserve(out, index_bytes + 2 * ROW_DIGITS_MAX * t->rows.count);
	if (!reserved)
		return -ENOMEM;
	uint32_t *index = (uint32_t *)reserved;
	uint16_t *start = (uint16_t *)out->data,
		 *destination = (uint16_t *)(reserved + index_bytes);
	size_t bucket = 0;
	for (size_t i = 0; i < t->rows.count; i++) {
		for (; bucket < t->index.count && t->index.items[bucket] <= i; bucket++)
			index[bucket] = destination - start;
		destination =
			encode_row(destination, numbers[t->rows.items[i] >> 8], t->rows.items[i]);
	}
	for (; bucket <= t->index.count; bucket++)
		index[bucket] = destination - start;
	out->size = 2 * (destination - start);
	append_padding(out, 0, 1);
	return out->failed ? -ENOMEM : 0;
}

int table_encode(const struct table *t, struct table_header *ret_header, struct buffer *ret)
{
	_cleanup_free_ uint32_t *numbers = calloc(interner_count(&t->rules), sizeof(*numbers));
	buffer_append(ret, t->layout, sizeof(t->layout));
	int r = numbers ? encode_rules(t, ret, numbers) : -ENOMEM;
	size_t index_offset = ret->size / 4 / INDEX_UNIT_WORDS;
	r = r ?: encode_rows(t, numbers, ret);
	if (r < 0)
		return r;

	*ret_header = (struct table_header){
		.descriptor = { t->first_bucket, t->index.count, index_offset, t->runtime },
		.word_count = ret->size / 4,
	};
	ret_header->unsupported = t->unsupported;
	bool fits = ret_header->descriptor.bucket_count == t->index.count &&
		    ret_header->descriptor.index_offset == index_offset &&
		    ret->size / 4 <= TABLE_WORDS_MAX;
	return fits ? 0 : -EFBIG;
}
