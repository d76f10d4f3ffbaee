// Unwind rules for ReadyToRun code. Each span is a code section, and its cookie is the assembly's
// index.
#include "bpf/abi/runtimes/dotnet_prologue.h"
#include "recorder/examiner/runtimes/dotnet/precompiled.h"

#define UNWIND_INFO_BYTES (4 + 2 * DOTNET_CODES_MAX)

static const struct unwind_rule STUB_RULE = { .kind = DOTNET_RULE_STUB };

struct image_source {
	struct rule_source source;
	image_vec images;
	precompiled_vec functions;
	struct buffer unwind_data;
	uint32_t unwind_rva;
};

static void image_source_free(struct rule_source *source)
{
	struct image_source *s = (struct image_source *)source;
	vec_deinit(&s->images);
	vec_deinit(&s->functions);
	buffer_deinit(&s->unwind_data);
	free(s);
}

static int unwind_data_read(struct image_source *s, const struct image *image)
{
	uint32_t first = UINT32_MAX, last = 0;
	vec_foreach(f, &s->functions) {
		first = MIN(first, f->unwind_rva);
		last = MAX(last, f->unwind_rva);
	}
	s->unwind_rva = first;
	return image_read(image,
			  (struct image_directory){ first, last - first + UNWIND_INFO_BYTES },
			  &s->unwind_data);
}

// Adds the row for `offset` in the function `f`. Returns the offset of the next row.
static uint32_t add_row(struct table *t, const struct precompiled *f, struct cursor info,
			uint32_t offset)
{
	struct dotnet_prologue p = dotnet_prologue_init(cursor_le32(&info), offset);
	struct cursor codes = cursor_split(&info, 2 * dotnet_get_slot_count(p.header));
	uint32_t next = f->size;
	while (codes.left) {
		struct cursor lookahead = codes;
		uint64_t slots = codes.left >= 8 ? cursor_le64(&lookahead)
						 : cursor_le(&lookahead, codes.left);
		if ((uint8_t)slots > offset)
			next = MIN(next, (uint8_t)slots);
		cursor_take(&codes, 2 * dotnet_apply_unwind_code(&p, slots));
	}
	p.is_unsupported |= codes.failed;
	struct unwind_rule rule =
		dotnet_make_rule(&p, f->is_handler ? DOTNET_RULE_HANDLER : DOTNET_RULE_METHOD);
	table_add_row(t, images_get_base_vaddr(t->elf) + f->file_off + offset, &rule);
	return next;
}

static void image_add_rows(struct rule_source *source, const struct span *span, struct table *t)
{
	struct image_source *s = (struct image_source *)source;
	const struct image *image = &s->images.items[span->cookie];
	int r = precompiled_read(image, &s->functions);
	if (r == 0 && s->functions.count)
		r = unwind_data_read(s, image);
	t->failed |= r == -ENOMEM;
	if (r < 0 || !s->functions.count)
		return;

	table_add_row(t, span->elf_vaddr, &STUB_RULE);
	vec_foreach(f, &s->functions) {
		struct cursor info =
			cursor_at(buffer_cursor(&s->unwind_data), f->unwind_rva - s->unwind_rva);
		for (uint32_t offset = 0; offset < f->size;)
			offset = add_row(t, f, info, offset);
		if (precompiled_precedes_stubs(&s->functions, f))
			table_add_row(t, images_get_base_vaddr(t->elf) + f->file_off + f->size,
				      &STUB_RULE);
	}
}

int precompiled_add_rules(struct table *t)
{
	struct image_source *s = calloc(1, sizeof(*s));
	if (!s)
		return -ENOMEM;
	s->source = (struct rule_source){ image_add_rows, image_source_free };
	int r = table_add_source(t, &s->source) ?: images_find(t->elf, &s->images);
	if (r < 0)
		return r;

	size_t initial_span_count = t->spans.count;
	vec_foreach(image, &s->images)
		for (size_t i = 0; image->ready_to_run.size && i < image->section_count; i++) {
			const struct image_section *code = &image->sections[i];
			if (code->is_code)
				table_add_span(t, images_get_base_vaddr(t->elf) + code->file_off,
					       code->size, image - s->images.items);
		}
	if (t->spans.count > initial_span_count && t->elf->machine == EM_X86_64 && !t->runtime &&
	    !t->unsupported.name[0])
		t->runtime = RUNTIME_READY_TO_RUN;
	return 0;
}
