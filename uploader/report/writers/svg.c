// A static SVG flame graph, with the root at the top. It has no script, which issue trackers and
// chat tools would strip; each frame has a <title> tooltip.
#include <math.h>

#include "uploader/report/model/report.h"
#include "uploader/report/writers/elide.h"

#define WIDTH 1200
#define MARGIN 10
#define ROW_HEIGHT 18
#define CHAR_WIDTH_PX 6.7 // character width of 11-pixel monospace text
#define PADDING 3
#define BOX_WIDTH_MIN 0.3
#define TITLE_COLUMNS 400
#define SLOWER_HUE 4
#define FASTER_HUE 212

struct box {
	uint32_t node, depth;
	double x, width;
};

struct flame_graph {
	const struct report *report;
	struct call_tree tree;
	struct weight *totals;
	VEC(struct box) boxes;
	uint32_t depth;
	bool has_type[CALL_FRAME_TYPE_COUNT];
};

static void flame_graph_deinit(struct flame_graph *g)
{
	call_tree_deinit(&g->tree);
	free(g->totals);
	vec_deinit(&g->boxes);
}

// In a comparison, a frame's width is the sum of both sides, so that removed frames are visible.
static double sum_sides(const struct weight *w)
{
	return w->by_side[SIDE_CURRENT] + w->by_side[SIDE_BASE];
}

static int compute_layout(struct flame_graph *g)
{
	const struct call_node *nodes = g->tree.nodes.items;
	for (size_t i = g->tree.nodes.count; i-- > 1;)
		weight_add(&g->totals[nodes[i].parent], &g->totals[i]);
	if (vec_push(&g->boxes, (struct box){ .x = MARGIN, .width = WIDTH - 2 * MARGIN }) < 0)
		return -ENOMEM;

	double scale = (WIDTH - 2 * MARGIN) / (sum_sides(&g->totals[0]) ?: 1);
	for (size_t i = 0; i < g->boxes.count; i++) {
		struct box parent = g->boxes.items[i];
		struct box box = { parent.node + 1, parent.depth + 1, parent.x };
		g->depth = parent.depth;
		g->has_type[g->tree.frames.items[nodes[parent.node].frame].type] = true;
		for (; box.node < nodes[parent.node].end; box.node = nodes[box.node].end) {
			box.width = scale * sum_sides(&g->totals[box.node]);
			if (box.width >= BOX_WIDTH_MIN && vec_push(&g->boxes, box) < 0)
				return -ENOMEM;
			box.x += box.width;
		}
	}
	return 0;
}

static void append_text(struct buffer *out, const char *name, size_t columns)
{
	_cleanup_(buffer_deinit) struct buffer text = {};
	text_append_elided(&text, name, columns);
	out->failed |= text.failed;
	for (size_t i = 0; i < text.size; i++) {
		const uint8_t *c = text.data + i;
		if (strchr("<>&\"'", *c)) {
			buffer_printf(out, "&#%d;", *c);
		} else if (c[0] == 0xef && c[1] == 0xbf &&
			   c[2] >= 0xbe) { // invalid in XML: U+FFFE, U+FFFF
			buffer_printf(out, "&#xfffd;");
			i += 2;
		} else {
			buffer_append(out, c, 1);
		}
	}
}

// Converts HSL to hex RGB, which every SVG renderer supports.
static void append_fill(struct buffer *out, double hue, double saturation, double lightness)
{
	static const int channel_offsets[] = { 0, 8, 4 };
	buffer_printf(out, " fill=\"#");
	for (size_t i = 0; i < ARRAY_SIZE(channel_offsets); i++) {
		double k = fmod(channel_offsets[i] + hue / 30, 12);
		double amplitude = saturation * fmin(lightness, 1 - lightness);
		double value = lightness - amplitude * fmax(-1, fmin(fmin(k - 3, 9 - k), 1));
		buffer_printf(out, "%02lx", lround(255 * value));
	}
	buffer_append(out, "\"", 1);
}

static void append_type_fill(struct buffer *out, const struct call_frame *frame, const char *name)
{
	unsigned shade = 0;
	for (; *name; name++)
		shade = (shade * 31 + (uint8_t)*name) % 101;
	double hue = call_frame_get_hue(frame->type) + shade / 8.0;
	double lightness_offset =
		fmax(0, 0.1 - fabs(hue - 255) / 500); // blue and violet look darker
	append_fill(out, hue, frame->type == FRAME_GROUP ? 0.15 : 0.8,
		    (frame->inlined ? 0.83 : 0.68 + lightness_offset) + shade / 1500.0);
}

static void append_change_fill(struct buffer *out, const struct weight *w)
{
	double change =
		weight_get_change(w) / (fmax(w->by_side[SIDE_CURRENT], w->by_side[SIDE_BASE]) ?: 1);
	append_fill(out, change > 0 ? SLOWER_HUE : FASTER_HUE, 0.85 * sqrt(fabs(change)),
		    0.88 - 0.2 * fabs(change));
}

static void append_title(const struct flame_graph *g, const struct box *box,
			 const struct call_frame *frame, const char *name, struct buffer *out)
{
	const struct report *r = g->report;
	const struct weight *w = &g->totals[box->node];
	buffer_printf(out, "<title>");
	append_text(out, name, TITLE_COLUMNS);
	buffer_printf(out, "%s (", frame->inlined ? " [inlined]" : "");
	if (r->comparing)
		buffer_printf(out, "%s to ", report_format_weight(r, w->by_side[SIDE_BASE]).text);
	buffer_printf(out, "%s, ", report_format_weight(r, w->by_side[SIDE_CURRENT]).text);
	if (r->comparing)
		buffer_printf(out, "%s)</title>", format_relative_change(w).text);
	else
		buffer_printf(out, "%.1f%%)</title>", 100 * box->width / (WIDTH - 2 * MARGIN));
}

static void append_box(const struct flame_graph *g, const struct box *box, unsigned top,
		       struct buffer *out)
{
	const struct call_frame *frame =
		&g->tree.frames.items[g->tree.nodes.items[box->node].frame];
	const char *name = box->node ? profile_get_string(g->report->profile, frame->name) : "all";
	unsigned y = top + box->depth * ROW_HEIGHT;

	buffer_printf(out, "<g>");
	append_title(g, box, frame, name, out);
	buffer_printf(out, "<rect x=\"%.1f\" y=\"%u\" width=\"%.1f\" height=\"%d\" rx=\"2\"",
		      box->x, y, box->width > 2 ? box->width - 0.7 : box->width, ROW_HEIGHT - 1);
	if (g->report->comparing)
		append_change_fill(out, &g->totals[box->node]);
	else
		append_type_fill(out, frame, name);
	buffer_printf(out, "/>");

	double columns = (box->width - 2 * PADDING) / CHAR_WIDTH_PX;
	if (columns >= 3) {
		buffer_printf(out, "<text x=\"%.1f\" y=\"%u\"%s>", box->x + PADDING,
			      y + ROW_HEIGHT - 5, frame->inlined ? " font-style=\"italic\"" : "");
		bool shorten = g->report->grouping.by != BY_FILE &&
			       g->report->grouping.by != BY_OBJECT &&
			       (double)strlen(name) > columns;
		append_text(out, shorten ? frame_skip_package(frame, name) : name, (size_t)columns);
		buffer_printf(out, "</text>");
	}
	buffer_printf(out, "</g>\n");
}

static void append_legend(const struct flame_graph *g, unsigned y, struct buffer *out)
{
	if (g->report->comparing) {
		buffer_printf(
			out,
			"<text x=\"%d\" y=\"%u\">Red is %s. Width is both sides together.</text>\n",
			MARGIN, y,
			report_weighs_bytes(g->report) ? "more and blue is less"
						       : "slower and blue is faster");
		return;
	}
	double x = MARGIN;
	for (unsigned type = 0; type < FRAME_GROUP; type++) {
		if (!g->has_type[type])
			continue;
		buffer_printf(out, "<rect x=\"%.0f\" y=\"%u\" width=\"10\" height=\"10\" rx=\"2\"",
			      x, y - 9);
		append_type_fill(out, &(struct call_frame){ .type = type }, "");
		buffer_printf(out, "/><text x=\"%.0f\" y=\"%u\">%s</text>\n", x + 14, y,
			      call_frame_type_name(type));
		x += 30 + CHAR_WIDTH_PX * (double)strlen(call_frame_type_name(type));
	}
	buffer_printf(out, "<text x=\"%.0f\" y=\"%u\" font-style=\"italic\">inlined</text>\n", x,
		      y);
}

int report_write_svg(const struct report *r, struct output *out)
{
	// Inlining differs between builds, so a comparison must not distinguish frames by it.
	struct call_tree_options options =
		report_get_tree_options(r, r->comparing ? 0 : DETAIL_TYPE);
	_cleanup_(flame_graph_deinit) struct flame_graph g = { .report = r };
	if (call_tree_build(r->profile, &options, &g.tree) < 0)
		return -ENOMEM;
	g.totals = report_compute_self_weights(r, &g.tree);
	if (!g.totals || compute_layout(&g) < 0)
		return -ENOMEM;

	struct buffer *text = &out->pending;
	unsigned top = (2 + r->comparing) * ROW_HEIGHT + MARGIN,
		 bottom = top + (g.depth + 2) * ROW_HEIGHT;
	buffer_printf(
		text,
		"<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n"
		"<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%u\" "
		"viewBox=\"0 0 %d %u\" font-family=\"monospace\" font-size=\"11\" fill=\"#1c2026\">\n"
		"<rect width=\"100%%\" height=\"100%%\" fill=\"#ffffff\"/>\n",
		WIDTH, bottom + MARGIN, WIDTH, bottom + MARGIN);
	for (int line = 0; line <= r->comparing; line++) {
		buffer_printf(text, "<text x=\"%d\" y=\"%d\" font-size=\"13\">", MARGIN,
			      (line + 1) * ROW_HEIGHT);
		report_describe_side(r, r->comparing - line, text);
		buffer_printf(text, "</text>\n");
	}
	buffer_printf(text, "<text x=\"%d\" y=\"%u\" fill=\"#5c6570\">", MARGIN, top - MARGIN);
	report_describe_losses(r, text);
	buffer_printf(text, "</text>\n");

	for (size_t i = 0; i < g.boxes.count && output_drain(out); i++)
		append_box(&g, &g.boxes.items[i], top, text);
	append_legend(&g, bottom, text);
	buffer_printf(text, "</svg>\n");
	return 0;
}
