// With a warm cache, formatting dominates the run time, so this file avoids printf().
#include "uploader/cli/symbolize_output.h"

#include "common/text.h"
#include "uploader/output/json.h"

#define FLUSH_SIZE (64 * KIB)
#define PREFETCH_DISTANCE 6

void symbolize_output_init(struct symbolize_output *p, const struct symbol_file *file, bool json)
{
	const struct file_identity *id = &file->identity;
	char hex[2 * GNU_BUILD_ID_MAX + 1];
	*p = (struct symbolize_output){ .json = json };
	json_append_member(&p->file_members, "object", file->path);
	json_append_member(&p->file_members, "build_id",
			   hex_encode(id->gnu_build_id, id->gnu_build_id_size, hex));
	json_append_member(&p->file_members, "go_build_id", id->go_build_id);
	json_append_member(&p->file_members, "htlhash", hex_encode(id->htlhash, HTLHASH_SIZE, hex));
}

void symbolize_output_deinit(struct symbolize_output *p)
{
	buffer_deinit(&p->out);
	buffer_deinit(&p->file_members);
}

static inline void put_literal(struct symbolize_output *p, const char *literal)
{
	buffer_append(&p->out, literal, strlen(literal));
}

static inline void put_number(struct symbolize_output *p, uint64_t number, unsigned base)
{
	uint8_t *destination = buffer_reserve(&p->out, 20);
	if (!destination)
		return;
	size_t size =
		1 + (number >= base) + (number >= base * base) + (number >= base * base * base);
	for (uint64_t remainder = number / base / base / base / base; remainder; remainder /= base)
		size++;
	p->out.size += size;
	for (; size; number /= base)
		destination[--size] = "0123456789abcdef"[number % base];
}

static void put_string(struct symbolize_output *p, const struct result_block *b, uint32_t id)
{
	if (!id) {
		buffer_append(&p->out, p->json ? "null" : "??", p->json ? 4 : 2);
		return;
	}
	const char *text = result_block_get_display_string(b, id);
	const struct result_string *s = &b->strings[id];
	if (s->is_plain && !p->json) {
		buffer_append(&p->out, text, s->display_size);
	} else if (s->is_plain) {
		put_literal(p, "\"");
		buffer_append(&p->out, text, s->display_size);
		put_literal(p, "\"");
	} else if (p->json) {
		json_append_string(&p->out, text);
	} else {
		text_append_printable(&p->out, text, s->display_size);
	}
}

static inline void put_optional_number(struct symbolize_output *p, const char *member,
				       uint32_t number)
{
	put_literal(p, member);
	if (number)
		put_number(p, number, 10);
	else
		put_literal(p, "null");
}

static void put_json(struct symbolize_output *p, const struct query_result *a)
{
	put_literal(p, "{\"address\":");
	put_number(p, a->address, 10);
	put_literal(p, ",\"frames\":[");
	for (size_t i = 0; i < a->frame_count; i++) {
		const struct source_frame *f = &a->frames[i];
		put_literal(p, "{\"type\":\"");
		put_literal(p, frame_type_name(a->is_go ? FRAME_GO : FRAME_NATIVE));
		put_literal(p, "\",\"function\":");
		put_string(p, a->block, f->function);
		put_literal(p, ",\"file\":");
		put_string(p, a->block, f->file);
		put_optional_number(p, ",\"line\":", f->line);
		put_optional_number(p, ",\"column\":", f->column);
		put_optional_number(p, ",\"start_line\":", f->start_line);
		put_literal(p, i + 1 < a->frame_count ? ",\"inlined\":true" : ",\"inlined\":false");
		buffer_append(&p->out, p->file_members.data, p->file_members.size);
		put_literal(p, ",\"address\":");
		put_number(p, a->address, 10);
		put_literal(p, i + 1 < a->frame_count ? "}," : "}]}\n");
	}
}

static void put_text(struct symbolize_output *p, const struct query_result *a)
{
	put_literal(p, "0x");
	put_number(p, a->address, 16);
	put_literal(p, " ");
	for (size_t i = 0; i < a->frame_count; i++) {
		const struct source_frame *f = &a->frames[i];
		if (i)
			put_literal(p, "  inlined into ");
		put_string(p, a->block, f->function);
		if (f->file) {
			put_literal(p, " at ");
			put_string(p, a->block, f->file);
		}
		if (f->file && f->line) {
			put_literal(p, ":");
			put_number(p, f->line, 10);
		}
		if (f->file && f->line && f->column) {
			put_literal(p, ":");
			put_number(p, f->column, 10);
		}
		put_literal(p, "\n");
	}
}

static void put_result(struct symbolize_output *p, struct query_result a)
{
	static const struct source_frame unknown;
	if (!a.frame_count)
		a = (struct query_result){ a.address, .frames = &unknown, .frame_count = 1 };
	if (a.address == SYMBOLIZE_INVALID_ADDRESS)
		put_literal(p, p->json ? "{\"address\":null,\"frames\":[]}\n" : "??\n");
	else if (p->json)
		put_json(p, &a);
	else
		put_text(p, &a);
}

static int flush_output(struct symbolize_output *p)
{
	if (p->out.failed || p->file_members.failed)
		return -ENOMEM;
	int r = write_all(STDOUT_FILENO, p->out.data, p->out.size);
	p->out.size = 0;
	return r;
}

// The results are scattered in memory, so each is prefetched in two stages.
static inline void prefetch_results(const struct query_result *a, const struct query_result *end)
{
	if (end - a <= 2 * PREFETCH_DISTANCE)
		return;
	__builtin_prefetch(a[2 * PREFETCH_DISTANCE].frames);
	a += PREFETCH_DISTANCE;
	for (size_t i = 0; i < a->frame_count; i++) {
		const char *text = result_block_get_display_string(a->block, a->frames[i].function);
		__builtin_prefetch(text);
		__builtin_prefetch(text + 64);
	}
}

int symbolize_output_print(struct symbolize_output *p, const struct query_result *results,
			   size_t count)
{
	for (size_t i = 0; i < count; i++) {
		prefetch_results(results + i, results + count);
		put_result(p, results[i]);
		int r = p->out.size >= FLUSH_SIZE ? flush_output(p) : 0;
		if (r < 0)
			return r;
	}
	return flush_output(p);
}
