// The text table of `--format top`.
#include <ctype.h>
#include <sys/ioctl.h>

#include "uploader/report/model/top.h"
#include "uploader/report/writers/elide.h"
#include "uploader/report/writers/function_text.h"
#include "uploader/report/writers/waker_text.h"

#define RESERVED_LINES 10 // the heading, the footer, whose lines may wrap, and the prompt
#define ROW_COUNT_MIN 10
#define NAME_WIDTH_MIN 12
#define OBJECT_WIDTH_MAX 24
#define NAME_WIDTH_PREFERRED 40 // narrower names displace the object column
#define ALIGNED_NAME_MAX 60	// without a terminal, longer names shift the following columns

enum column {
	COLUMN_NAME,
	COLUMN_OBJECT,
	COLUMN_CONTEXT,
	COLUMN_COUNT
};

struct layout {
	size_t rows;
	size_t widths[COLUMN_COUNT]; // 0 omits a column
	bool elides;		     // otherwise wider text shifts the following columns
	bool colour;
};

static void append_heading(const struct report *r, struct buffer *out)
{
	if (r->comparing)
		buffer_printf(out, "%10s %7s %9s %9s  ", r->sort_by_total ? "TOTAL" : "SELF",
			      "CHANGE", "BEFORE", "AFTER");
	else if (grouping_is_by_sample(&r->grouping))
		buffer_printf(out, "%9s %6s  ", "TOTAL", "%");
	else
		buffer_printf(out, "%9s %6s %9s %6s  ", "SELF", "%", "TOTAL", "%");
}

static void append_weights(const struct report *r, const struct top_row *row, bool colour,
			   struct buffer *out)
{
	const struct weight *w = top_get_sort_weight(r, row);
	if (!r->comparing) {
		if (!grouping_is_by_sample(&r->grouping))
			report_append_weight_columns(r, &row->self, out);
		report_append_weight_columns(r, &row->total, out);
		buffer_append(out, " ", 1);
		return;
	}
	if (colour)
		buffer_printf(out, "\033[%dm", weight_get_change(w) > 0 ? 31 : 32);
	buffer_printf(out, "%10s %7s%s %9s %9s  ", report_format_change(r, w).text,
		      format_relative_change(w).text, colour ? "\033[m" : "",
		      report_format_weight(r, w->by_side[SIDE_BASE]).text,
		      report_format_weight(r, w->by_side[SIDE_CURRENT]).text);
}

static void get_cells(const struct report *r, const struct top_row *row, const char **ret)
{
	ret[COLUMN_NAME] = profile_get_string(r->profile, row->name);
	ret[COLUMN_OBJECT] = profile_get_string(r->profile, row->object);
	ret[COLUMN_CONTEXT] = profile_get_string(r->profile, row->context);
}

// Narrows `widths` to a total of `available` columns. The object is the first to be omitted.
static void fit_widths(size_t *widths, size_t available)
{
	size_t *name = &widths[COLUMN_NAME], *object = &widths[COLUMN_OBJECT],
	       *context = &widths[COLUMN_CONTEXT];
	if (available < 3 * NAME_WIDTH_MIN)
		*object = *context = 0;
	*object = MIN(*object, MIN(available / 3, OBJECT_WIDTH_MAX));
	if (*context) {
		*context = MIN(*context, available - 2 - MIN(*name, available / 2));
		available -= *context + 2;
		if (available < MIN(*name, NAME_WIDTH_PREFERRED) + 2 + *object)
			*object = 0;
	}
	*name = MIN(*name, available - (*object ? *object + 2 : 0));
}

static struct layout compute_layout(const struct report *r, const struct top *top, int fd,
				    size_t weight_columns)
{
	struct winsize size = {};
	bool terminal = ioctl(fd, TIOCGWINSZ, &size) == 0 && size.ws_col;
	size_t rows =
		terminal ? (size_t)MAX(size.ws_row - RESERVED_LINES, ROW_COUNT_MIN) : SIZE_MAX;
	struct layout l = { .rows = MIN(top->count, r->limit ?: rows),
			    .widths[COLUMN_NAME] = strlen("CONTAINER"),
			    .elides = terminal,
			    .colour = terminal && !*(getenv("NO_COLOR") ?: "") };
	for (size_t i = 0; i < l.rows; i++) {
		const char *cells[COLUMN_COUNT];
		get_cells(r, &top->items[i], cells);
		for (int column = 0; column < COLUMN_COUNT; column++) {
			size_t width = text_count_columns(cells[column]);
			if (width)
				l.widths[column] =
					MAX(MAX(l.widths[column], width), strlen("CONTEXT"));
		}
	}
	if (terminal) {
		fit_widths(l.widths,
			   MAX(size.ws_col, weight_columns + NAME_WIDTH_MIN) - weight_columns);
	} else {
		l.widths[COLUMN_NAME] = MIN(l.widths[COLUMN_NAME], ALIGNED_NAME_MAX);
		l.widths[COLUMN_OBJECT] = MIN(l.widths[COLUMN_OBJECT], OBJECT_WIDTH_MAX);
	}
	return l;
}

static void append_cells(const struct layout *l, const char *const *cells, struct buffer *out)
{
	size_t padding = 0;
	for (int column = 0; column < COLUMN_COUNT; column++) {
		size_t width = l->widths[column];
		if (!width)
			continue;
		if (*cells[column]) {
			buffer_printf(out, "%*s", (int)padding, "");
			padding = 0;
		}
		size_t used = text_append_elided(out, cells[column], l->elides ? width : SIZE_MAX);
		padding += width - MIN(used, width) + 2;
	}
	buffer_append(out, "\n", 1);
}

static int write_table(const struct report *r, struct output *out)
{
	_cleanup_vec_ struct top top = {};
	if (top_build(r, &top) < 0)
		return -ENOMEM;
	struct buffer *text = &out->pending;
	if (!top.count) {
		buffer_printf(text, "%s", r->comparing ? "\nNothing changed.\n" : "");
		return 0;
	}

	buffer_append(text, "\n", 1);
	size_t line_start = text->size;
	append_heading(r, text);
	struct layout l = compute_layout(r, &top, out->fd, text->size - line_start);
	char title[16] = {};
	for (size_t i = 0; GROUP_NAMES[r->grouping.by][i]; i++)
		title[i] = toupper(GROUP_NAMES[r->grouping.by][i]);
	const char *cells[COLUMN_COUNT] = { title, "OBJECT", "CONTEXT" };
	append_cells(&l, cells, text);

	for (size_t i = 0; i < l.rows && output_drain(out); i++) {
		append_weights(r, &top.items[i], l.colour, text);
		get_cells(r, &top.items[i], cells);
		if (l.elides && text_count_columns(cells[COLUMN_NAME]) > l.widths[COLUMN_NAME])
			cells[COLUMN_NAME] += top.items[i].package_length;
		append_cells(&l, cells, text);
	}
	if (l.rows < top.count)
		buffer_printf(text, "(%zu more; --limit N shows N rows)\n", top.count - l.rows);
	return 0;
}

int report_write_top(const struct report *r, struct output *out)
{
	for (int side = r->comparing ? SIDE_BASE : SIDE_CURRENT; side >= SIDE_CURRENT; side--) {
		report_describe_side(r, side, &out->pending);
		buffer_append(&out->pending, "\n", 1);
	}
	bool shows_wakers = !r->comparing && r->grouping.by == BY_FUNCTION;
	if (!r->peek.count && !r->list.count)
		return write_table(r, out) ?: shows_wakers ? report_write_wakers(r, out) : 0;
	int error = r->peek.count ? report_write_peek(r, out) : 0;
	return error < 0 || !r->list.count ? error : report_write_listing(r, out);
}
