#include "recorder/examiner/unwind/table.h"

#include <stdarg.h>

#define RULES_MAX (1u << 24) // a row has 24 bits for the rule id

static const struct unwind_rule NO_RULE = { .kind = RULE_NONE };

void table_deinit(struct table *t)
{
	vec_foreach(source, &t->sources)
		(*source)->free(*source);
	vec_deinit(&t->sources);
	vec_deinit(&t->spans);
	vec_deinit(&t->index);
	vec_deinit(&t->rows);
	interner_deinit(&t->rules);
}

static int span_compare(const void *left, const void *right)
{
	const struct span *a = left, *b = right;
	return COMPARE(a->file_off, b->file_off) ?: COMPARE(a->size, b->size);
}

// The first `sorted_span_count` spans are already sorted, and usually far outnumber the new ones.
static void merge_new_spans(struct table *t)
{
	size_t old_count = t->sorted_span_count, new_count = t->spans.count - old_count;
	qsort(t->spans.items + old_count, new_count, sizeof(struct span), span_compare);
	if (!old_count)
		return;
	if (vec_reserve(&t->spans, new_count) < 0) {
		t->spans.count = old_count;
		t->failed = true;
		return;
	}

	struct span *spans = t->spans.items;
	const struct span *new_spans =
		memcpy(spans + t->spans.count, spans + old_count, new_count * sizeof(*spans));
	while (new_count) {
		struct span *destination = &spans[old_count + new_count - 1];
		*destination = old_count && spans[old_count - 1].file_off >
						       new_spans[new_count - 1].file_off
				       ? spans[--old_count]
				       : new_spans[--new_count];
	}
}

// Sorts the spans by file offset. If two spans of one source overlap, the first is truncated at the
// start of the second.
static void sort_spans(struct table *t)
{
	if (t->sorted_span_count == t->spans.count)
		return;
	merge_new_spans(t);
	size_t retained_count = 0;
	for (size_t i = 0; i < t->spans.count; i++) {
		struct span span = t->spans.items[i];
		if (i + 1 < t->spans.count)
			span.size = MIN(span.size, t->spans.items[i + 1].file_off - span.file_off);
		if (span.size)
			t->spans.items[retained_count++] = span;
	}
	t->sorted_span_count = t->spans.count = retained_count;
}

int table_add_source(struct table *t, struct rule_source *source)
{
	sort_spans(t);
	int r = vec_push(&t->sources, source);
	if (r < 0)
		source->free(source);
	return r;
}

static int span_compare_overlap(const void *left, const void *right)
{
	const struct span *a = left, *b = right;
	return (a->file_off >= b->file_off + b->size) - (b->file_off >= a->file_off + a->size);
}

void table_add_span(struct table *t, uint64_t elf_vaddr, uint64_t size, uint32_t cookie)
{
	const struct code_range *code = code_range_at_vaddr(&t->identity, elf_vaddr);
	if (!code)
		return;
	uint64_t offset = elf_vaddr - code->elf_vaddr, file_off = code->file_off + offset;
	uint64_t file_size = MIN(t->elf->file.size, UINT32_MAX);
	if (!size || file_off >= file_size)
		return;

	size = MIN(size, MIN(code->size - offset, file_size - file_off));
	struct span span = { elf_vaddr, file_off, size, t->sources.count - 1, cookie };
	if (t->sorted_span_count && bsearch(&span, t->spans.items, t->sorted_span_count,
					    sizeof(span), span_compare_overlap))
		return;
	t->failed |= vec_push(&t->spans, span) < 0;
}

// A few rules account for nearly all rows, so a small cache avoids most interner lookups.
static int intern_rule(struct table *t, const struct unwind_rule *rule, uint32_t *ret)
{
	uint32_t hash = rule->cfa_off * 0x9e3779b1u + rule->locations * 0x85ebca6bu +
			rule->saved_words[SAVED_FP] * 0xc2b2ae35u +
			rule->saved_words[SAVED_BASE_REGISTER] * 0x27d4eb2fu;
	struct rule_cache_entry *cached = &t->rule_cache[(hash >> 24) ^ rule->kind];
	if (memcmp(&cached->rule, rule, sizeof(*rule)) != 0 || !t->rows.count) {
		cached->rule = *rule;
		if (interner_add(&t->rules, rule, sizeof(*rule), &cached->id) < 0)
			return -ENOMEM;
	}
	*ret = cached->id;
	return 0;
}

static void append_row(struct table *t, uint64_t file_off, const struct unwind_rule *rule)
{
	uint32_t id;
	if (intern_rule(t, rule, &id) < 0 || vec_reserve(&t->rows, 1) < 0) {
		t->failed = true;
		return;
	}
	if (t->rows.count > 1 && file_off == t->last_row_off) {
		t->rows.count--;
		t->last_row_off = UINT64_MAX;
	}
	if (t->rows.count && t->rows.items[t->rows.count - 1] >> 8 == id)
		return;

	while (t->rows.count && !t->failed &&
	       t->first_bucket + t->index.count <= file_off >> BUCKET_SHIFT)
		t->failed = vec_push(&t->index, t->rows.count) < 0;
	t->rows.items[t->rows.count++] = id << 8 | (uint8_t)file_off;
	t->last_row_off = file_off;
}

void table_add_row(struct table *t, uint64_t elf_vaddr, const struct unwind_rule *rule)
{
	uint64_t offset = elf_vaddr - t->current->elf_vaddr;
	if (offset >= t->current->size || t->current->file_off + offset < t->last_input_off)
		return;
	t->last_input_off = t->current->file_off + offset;
	append_row(t, t->last_input_off, rule);
}

int64_t table_get_mapping_offset(const struct table *t, uint64_t elf_vaddr)
{
	const struct code_range *code = &t->identity.code[0];
	return elf_vaddr - (code->elf_vaddr - code->file_off);
}

void table_set_unsupported(struct table *t, const char *format, ...)
{
	va_list args;
	va_start(args, format);
	vsnprintf(t->unsupported.name, sizeof(t->unsupported.name), format, args);
	va_end(args);
}

int table_generate_rows(struct table *t)
{
	sort_spans(t);
	t->first_bucket = t->spans.count ? t->spans.items[0].file_off >> BUCKET_SHIFT : 0;
	append_row(t, 0, &NO_RULE);
	vec_foreach(span, &t->spans) {
		struct rule_source *source = t->sources.items[span->source];
		t->current = span;
		source->add_rows(source, span, t);
		append_row(t, span->file_off + span->size, &NO_RULE);
	}
	return t->failed ? -ENOMEM : interner_count(&t->rules) > RULES_MAX ? -EFBIG : 0;
}
