#include "uploader/report/writers/function_text.h"

#include "common/text.h"
#include "uploader/report/model/listing.h"
#include "uploader/report/model/peek.h"
#include "uploader/report/writers/elide.h"

#define CONTEXT_LINES 5 // shown before and after a line that has samples
#define TAB_WIDTH 8
#define SOURCE_COLUMNS_MAX 200

void report_append_weight_columns(const struct report *r, const struct weight *w,
				  struct buffer *out)
{
	const struct side_summary *all = &r->sides[SIDE_CURRENT];
	double weight = w->by_side[SIDE_CURRENT];
	buffer_printf(out, "%9s %5.1f%% ", report_format_weight(r, weight).text,
		      100 * weight / (double)((r->uses_values ? all->value : all->count) ?: 1));
}

static void append_name(const struct report *r, const struct call_frame *frame, string_id detail,
			struct buffer *out)
{
	text_append_elided(out, profile_get_string(r->profile, frame->name), SIZE_MAX);
	buffer_printf(out, "%s", detail ? "  " : "");
	text_append_elided(out, profile_get_string(r->profile, detail), SIZE_MAX);
	buffer_append(out, "\n", 1);
}

static void append_sum(const struct report *r, const struct weight_sum *sum, struct buffer *out)
{
	report_append_weight_columns(r, &sum->self, out);
	report_append_weight_columns(r, &sum->total, out);
	buffer_append(out, " ", 1);
}

static void append_remainder(size_t shown, size_t count, struct buffer *out)
{
	if (shown < count)
		buffer_printf(out, "\n(%zu more; --limit N shows N functions)\n", count - shown);
}

// An edge's percentage is of the function's total.
static void append_edges(const struct report *r, const struct peek *peek,
			 const struct peeked_function *function, bool callers, struct buffer *out)
{
	size_t first = function->first_edge + (callers ? 0 : function->caller_count);
	for (size_t i = 0; i < (callers ? function->caller_count : function->callee_count); i++) {
		const struct call_edge *edge = &peek->edges.items[first + i];
		double weight = edge->weight.total.by_side[SIDE_CURRENT];
		buffer_printf(out, "%16s %9s %5.1f%%    ", callers ? "caller" : "callee",
			      report_format_weight(r, weight).text,
			      100 * weight / (function->weight.total.by_side[SIDE_CURRENT] ?: 1));
		const struct call_frame *frame = &peek->weighted.tree.frames.items[edge->neighbor];
		append_name(r, frame, frame->object, out);
	}
}

int report_write_peek(const struct report *r, struct output *out)
{
	_cleanup_(peek_deinit) struct peek peek = {};
	int error = peek_build(r, &peek);
	if (error < 0)
		return error;
	struct buffer *text = &out->pending;
	size_t count = MIN(peek.functions.count, r->limit ?: SIZE_MAX);
	for (size_t i = 0; i < count && output_drain(out); i++) {
		const struct peeked_function *function = &peek.functions.items[i];
		const struct call_frame *frame = &peek.weighted.tree.frames.items[function->frame];
		buffer_append(text, "\n", 1);
		if (i == 0)
			buffer_printf(text, "%9s %6s %9s %6s  FUNCTION\n", "SELF", "%", "TOTAL",
				      "%");
		append_edges(r, &peek, function, true, text);
		append_sum(r, &function->weight, text);
		append_name(r, frame, frame->object, text);
		append_edges(r, &peek, function, false, text);
	}
	append_remainder(count, peek.functions.count, text);
	return 0;
}

static void append_source_line(struct cursor line, struct buffer *out)
{
	_cleanup_(buffer_deinit) struct buffer expanded = {};
	while (line.left) {
		uint8_t byte = cursor_u8(&line);
		if (byte == '\t')
			buffer_printf(&expanded, "%*s",
				      (int)(TAB_WIDTH - expanded.size % TAB_WIDTH), "");
		else
			buffer_append(&expanded, &byte, 1);
	}
	buffer_append(&expanded, "", 1);
	out->failed |= expanded.failed;
	if (expanded.size > 1 && !expanded.failed) {
		buffer_append(out, "  ", 2);
		text_append_elided(out, (char *)expanded.data, SOURCE_COLUMNS_MAX);
	}
}

// `weight` is NULL for a line without samples. `number` is 0 if it is unknown.
static void append_line(const struct report *r, const struct weight_sum *weight, uint32_t number,
			struct cursor source, struct buffer *out)
{
	if (weight)
		append_sum(r, weight, out);
	else
		buffer_printf(out, "%9s %6s %9s %6s  ", ".", "", ".", "");
	if (number)
		buffer_printf(out, "%5u", number);
	else
		buffer_printf(out, "%5s", "?");
	append_source_line(source, out);
	buffer_append(out, "\n", 1);
}

// Shows the lines with samples, and those of `source` that start the function or are near them.
static void append_lines(const struct report *r, const struct listed_function *function,
			 const struct listed_line *lines, struct cursor source, struct buffer *out)
{
	const struct listed_line *next = lines, *end = lines + function->line_count;
	if (!next->line)
		append_line(r, &next++->weight, 0, (struct cursor){}, out);
	uint64_t context_end = 0, last_shown = 0;
	for (uint64_t number = 1; source.left && (next < end || number <= context_end); number++) {
		struct cursor text = source_take_line(&source);
		bool has_samples = next < end && next->line == number;
		bool precedes_samples =
			next < end && number + CONTEXT_LINES >= next->line &&
			(number >= function->start_line || next->line < function->start_line);
		if (!precedes_samples && number > context_end && number != function->start_line)
			continue;
		if (last_shown && last_shown + 1 < number)
			buffer_printf(out, "%40s\n", "...");
		append_line(r, has_samples ? &next->weight : NULL, number, text, out);
		last_shown = number;
		if (has_samples)
			context_end = number + (++next < end ? CONTEXT_LINES : 2);
	}
	for (; next < end; next++)
		append_line(r, &next->weight, next->line, (struct cursor){}, out);
}

static void append_source_note(const struct report *r, const struct call_frame *frame,
			       const struct source_text *source, struct buffer *out)
{
	const char *path = (char *)source->path.data;
	if (source->problem) {
		buffer_printf(out, "(%s)\n", source->problem);
	} else if (source->may_be_stale) {
		buffer_printf(out,
			      "(the source file was modified after the recording, so its lines "
			      "may have moved)\n");
	} else if (!streq(path, profile_get_string(r->profile, frame->file))) {
		buffer_printf(out, "(source from ");
		text_append_printable(out, path, strlen(path));
		buffer_printf(out, ")\n");
	}
}

int report_write_listing(const struct report *r, struct output *out)
{
	_cleanup_(listing_deinit) struct listing listing = {};
	int error = listing_build(r, &listing);
	if (error < 0)
		return error;
	struct buffer *text = &out->pending;
	size_t count = MIN(listing.functions.count, r->limit ?: SIZE_MAX);
	for (size_t i = 0; i < count && output_drain(out); i++) {
		const struct listed_function *function = &listing.functions.items[i];
		const struct call_frame *frame = &function->frame;
		_cleanup_(source_text_deinit) struct source_text source = {};
		if (source_read(&r->sources, r->profile, frame, &source) < 0)
			return -ENOMEM;
		buffer_append(text, "\n", 1);
		if (i == 0)
			buffer_printf(text, "%9s %6s %9s %6s  FUNCTION AND LINES\n", "SELF", "%",
				      "TOTAL", "%");
		append_sum(r, &function->weight, text);
		append_name(r, frame, frame->file ?: frame->object, text);
		append_source_note(r, frame, &source, text);
		append_lines(r, function, &listing.lines.items[function->first_line],
			     buffer_cursor(&source.bytes), text);
	}
	append_remainder(count, listing.functions.count, text);
	return 0;
}
