// The HTML report: the viewer, plus the profile as one base64-encoded gzip stream, so that no name
// can inject markup.
//
// The stream contains the size of a JSON summary, the summary, then tables. Each table is a row
// count and the rows, all in LEB128. viewer/data.js reads them in the same order.
#include <inttypes.h>
#include <nettle/base64.h>

#include "common/text.h"
#include "uploader/codec/protobuf/gzip.h"
#include "uploader/output/json.h"
#include "uploader/profile/row_index.h"
#include "uploader/report/model/listing.h"
#include "uploader/report/model/timeline.h"

#define DATA_MARKER "@DATA@"
#define SOURCE_CONTEXT_LINES 5	   // before and after the lines with samples
#define SOURCE_GAP_LINES_MAX 50	   // a longer run of lines without samples is omitted
#define SOURCE_LINE_BYTES_MAX 1000 // minified code has longer lines

static const char VIEWER[] = {
#include "uploader/report/viewer.h"
	0
};

struct page {
	struct timeline timeline;
	VEC(struct call_frame) frames; // of every tree
	struct row_index frame_index;
	struct interner strings; // the profile's IDs of the strings that the page uses
	struct buffer summary, tables;
	uint32_t hidden_frame; // the index of "[hidden]" in `frames`
};

static void page_deinit(struct page *page)
{
	vec_deinit(&page->frames);
	row_index_deinit(&page->frame_index);
	buffer_deinit(&page->timeline.rows);
	interner_deinit(&page->strings);
	buffer_deinit(&page->summary);
	buffer_deinit(&page->tables);
}

static uint32_t intern_string(struct page *page, string_id id)
{
	uint32_t index = 0;
	page->tables.failed |= interner_add(&page->strings, &id, sizeof(id), &index) < 0;
	return index;
}

static void append_numbers(struct page *page, const uint64_t *numbers, size_t count)
{
	for (size_t i = 0; i < count; i++)
		buffer_uleb(&page->tables, numbers[i]);
}

#define ROW(page, ...)                                        \
	do {                                                  \
		const uint64_t row_[] = { __VA_ARGS__ };      \
		append_numbers(page, row_, ARRAY_SIZE(row_)); \
	} while (0)

static uint32_t intern_frame(struct page *page, const struct call_frame *frame)
{
	int64_t index =
		vec_add_unique(&page->frames, &page->frame_index, frame, CALL_FRAME_KEY_SIZE);
	page->tables.failed |= index < 0;
	return MAX(index, 0);
}

static void append_mappings(struct page *page, const struct profile *p)
{
	ROW(page, p->mappings.count);
	vec_foreach(m, &p->mappings)
		ROW(page, intern_string(page, m->path), intern_string(page, m->gnu_build_id),
		    intern_string(page, m->go_build_id), intern_string(page, m->htlhash));
}

static int append_tree(struct page *page, const struct call_tree *tree, size_t sample_count)
{
	_cleanup_free_ uint32_t *frames = calloc(tree->frames.count, sizeof(*frames));
	if (!frames)
		return -ENOMEM;
	for (size_t i = 0; i < tree->frames.count; i++)
		frames[i] = intern_frame(page, &tree->frames.items[i]);

	ROW(page, tree->nodes.count);
	for (size_t i = 0; i < tree->nodes.count; i++)
		ROW(page, i - tree->nodes.items[i].parent, frames[tree->nodes.items[i].frame]);
	ROW(page, sample_count);
	for (size_t i = 0; i < sample_count; i++)
		ROW(page, tree->leaves[i]);
	return 0;
}

static bool trees_are_equal(const struct call_tree *a, const struct call_tree *b,
			    size_t sample_count)
{
	if (a->frames.count != b->frames.count || a->nodes.count != b->nodes.count)
		return false;
	for (size_t i = 0; i < a->frames.count; i++)
		if (memcmp(&a->frames.items[i], &b->frames.items[i], CALL_FRAME_KEY_SIZE) != 0)
			return false;
	return memcmp(a->nodes.items, b->nodes.items, a->nodes.count * sizeof(*a->nodes.items)) ==
		       0 &&
	       memcmp(a->leaves, b->leaves, sample_count * sizeof(*a->leaves)) == 0;
}

// Appends the tree with all frames, then the default tree if it differs.
static int append_trees(struct page *page, const struct report *r)
{
	// The top level of a tree is always a sample grouping, which the viewer can hide.
	struct call_tree_options options = report_get_tree_options(r, DETAIL_TYPE | DETAIL_SOURCE);
	options.detail |= r->comparing ? 0 : DETAIL_OBJECT;
	options.wakers = WAKERS_TAGGED; // its table is computed from the tree
	options.roots = options.roots ?: &(struct grouping){ BY_PROCESS };
	_cleanup_(call_tree_deinit) struct call_tree unfolded = {}, folded = {};
	options.transform.all_frames = true;
	if (call_tree_build(r->profile, &options, &unfolded) < 0)
		return -ENOMEM;
	options.transform.all_frames = false;
	bool may_differ = profile_may_have_folded_frames(r->profile);
	if (may_differ && call_tree_build(r->profile, &options, &folded) < 0)
		return -ENOMEM;

	size_t sample_count = r->profile->samples.count;
	bool equal = !may_differ || trees_are_equal(&unfolded, &folded, sample_count);
	ROW(page, equal ? 1 : 2);
	return append_tree(page, &unfolded, sample_count)
		       ?: equal ? 0
				: append_tree(page, &folded, sample_count);
}

static void append_frames(struct page *page, struct profile *p)
{
	struct call_frame hidden = { .name = profile_add_string(p, "[hidden]"),
				     .symbolized = true };
	page->hidden_frame = intern_frame(page, &hidden);
	ROW(page, page->frames.count);
	vec_foreach(f, &page->frames) {
		bool is_synthetic = f->symbolized && !f->function;
		ROW(page, intern_string(page, f->name), intern_string(page, f->short_name),
		    intern_string(page, f->full_name), intern_string(page, f->object),
		    intern_string(page, f->file), f->line, f->mapping, f->type, f->inlined,
		    f->symbolized, is_synthetic, f->origin == ORIGIN_USER);
	}
}

static void append_labels(struct page *page, const struct profile *p)
{
	size_t set_count = interner_count(&p->label_sets), total = 0, count;
	for (size_t set = 0; set < set_count; set++) {
		profile_get_labels(p, set, &count);
		total += count;
	}
	ROW(page, total);
	for (size_t set = 0; set < set_count; set++) {
		const struct label *labels = profile_get_labels(p, set, &count);
		for (size_t i = 0; i < count; i++)
			ROW(page, set, intern_string(page, labels[i].key),
			    intern_string(page, labels[i].value));
	}
}

static void append_samples(struct page *page, const struct profile *p)
{
	ROW(page, p->processes.count);
	vec_foreach(process, &p->processes)
		ROW(page, process->pid, intern_string(page, process->name),
		    intern_string(page, process->container_id));

	ROW(page, p->samples.count);
	vec_foreach(s, &p->samples)
		ROW(page, s->process, s->tid, intern_string(page, s->thread_name), s->labels,
		    s->baseline, s->kind, MIN(s->truncated, TRUNCATION_COUNT), s->count, s->value);
}

// Strings are escaped as for the terminal: unprintable bytes become \xNN.
static void append_strings(struct page *page, const struct profile *p)
{
	_cleanup_(buffer_deinit) struct buffer printable = {};
	buffer_printf(&page->summary, ",\"strings\":[");
	for (size_t i = 0; i < interner_count(&page->strings); i++) {
		const char *text =
			profile_get_string(p, *(const string_id *)interner_key(&page->strings, i));
		printable.size = 0;
		text_append_printable(&printable, text, strlen(text));
		buffer_append(&page->summary, ",", i > 0);
		json_append_string(&page->summary, printable.failed ? "" : (char *)printable.data);
	}
	buffer_append(&page->summary, "]", 1);
	page->summary.failed |= printable.failed;
}

static void append_counts(struct buffer *out, const char *member, const uint64_t *counts,
			  unsigned count, const char *(*name)(unsigned))
{
	buffer_printf(out, ",\"%s\":[", member);
	for (unsigned i = 0; i < count; i++)
		buffer_printf(out, "%s[\"%s\",%" PRIu64 "]", i ? "," : "", name(i), counts[i]);
	buffer_append(out, "]", 1);
}

// Returns the mask of the sample kinds that every side with samples has. A kind that only one side
// recorded would look like a change in the program.
static unsigned get_comparable_kinds(const struct profile *p)
{
	unsigned kinds[SIDE_COUNT] = {};
	vec_foreach(sample, &p->samples)
		kinds[sample->baseline] |= 1U << sample->kind;
	return (kinds[SIDE_CURRENT] ?: kinds[SIDE_BASE]) &
	       (kinds[SIDE_BASE] ?: kinds[SIDE_CURRENT]);
}

static void append_view(struct buffer *out, const struct view *view, const struct report *r)
{
	buffer_printf(out, "{\"kinds\":%u,\"periodic\":%d", view->kinds,
		      view->value_type == SAMPLE_VALUE_PERIOD);
	bool has_values = view_has_values(view, r->profile);
	buffer_printf(out, ",\"hasValues\":%d,\"snapshot\":%d,\"concurrent\":%d", has_values,
		      view->value_type == SAMPLE_VALUE_SNAPSHOT,
		      view->value_type == SAMPLE_VALUE_DURATION);
	json_append_member(out, "name", view->display->option);
	json_append_member(out, "title", view->display->title);
	buffer_printf(out, ",\"unit\":");
	json_append_string(out, has_values ? sample_kind_get_value_unit(__builtin_ctz(view->kinds))
					   : r->imported.unit);
	json_append_member(out, "valueLabel", view->display->value_label);
	json_append_member(out, "sampleNoun", view->display->sample_noun);
	buffer_append(out, "}", 1);
}

static void append_views(struct buffer *out, const struct report *r)
{
	unsigned kinds = get_comparable_kinds(r->profile), interval_kinds = 0;
	for (unsigned kind = 0; kind < SAMPLE_KIND_COUNT; kind++)
		interval_kinds |= (unsigned)sample_kind_is_interval(kind) << kind;
	buffer_printf(out, ",\"view\":\"%s\",\"intervalKinds\":%u,\"views\":[",
		      r->view.display->option, interval_kinds);
	const char *separator = "";
	for (unsigned i = 0; i < VIEW_COUNT; i++) {
		struct view view = report_get_view(r, i);
		if (view.kinds != r->view.kinds && !view_is_available(&view, kinds))
			continue;
		buffer_printf(out, "%s", separator);
		append_view(out, &view, r);
		separator = ",";
	}

	buffer_printf(out, "],\"oneSidedViews\":[");
	unsigned all_kinds = profile_get_kind_mask(r->profile);
	separator = "";
	for (unsigned i = 0; i < VIEW_COUNT; i++) {
		struct view view = view_get(i);
		if (view_is_available(&view, kinds) || !view_is_available(&view, all_kinds))
			continue;
		buffer_printf(out, "%s\"%s\"", separator, view.display->title);
		separator = ",";
	}
	buffer_append(out, "]", 1);
}

// Appends [number, text] for the lines from the start of `function` to its last sample.
static void append_source_lines(struct buffer *out, const struct listing *listing,
				const struct listed_function *function, struct cursor text)
{
	const struct listed_line *next = &listing->lines.items[function->first_line],
				 *end = next + function->line_count;
	const char *separator = "";
	uint64_t previous = 0; // the last line so far that has a sample or starts the function
	for (uint64_t number = 1; text.left; number++) {
		struct cursor line = source_take_line(&text);
		for (; next < end && next->line <= number; next++)
			previous = next->line ?: previous;
		if (number == function->start_line && next < end &&
		    next->line - number <= SOURCE_GAP_LINES_MAX)
			previous = number;
		bool is_before =
			next < end && (next->line <= number + SOURCE_CONTEXT_LINES ||
				       (previous && next->line - previous <= SOURCE_GAP_LINES_MAX));
		if (!is_before && !(previous && number <= previous + SOURCE_CONTEXT_LINES))
			continue;
		buffer_printf(out, "%s[%" PRIu64 ",\"", separator, number);
		text_append_json(out, line.pos, MIN(line.left, SOURCE_LINE_BYTES_MAX));
		buffer_printf(out, "%s\"]", line.left > SOURCE_LINE_BYTES_MAX ? "..." : "");
		separator = ",";
	}
}

// Embeds the source of the functions that --list selects.
static int append_sources(struct page *page, const struct report *r)
{
	struct buffer *out = &page->summary;
	_cleanup_(listing_deinit) struct listing listing = {};
	int error = r->list.count ? listing_build(r, &listing) : 0;
	if (error < 0)
		return error;
	buffer_printf(out, ",\"sources\":[");
	vec_foreach(function, &listing.functions) {
		const struct call_frame *frame = &function->frame;
		_cleanup_(source_text_deinit) struct source_text source = {};
		if (source_read(&r->sources, r->profile, frame, &source) < 0)
			return -ENOMEM;
		buffer_printf(out,
			      "%s{\"name\":%" PRIu32 ",\"file\":%" PRIu32 ",\"mapping\":%" PRIu32
			      ",\"mayBeStale\":%d",
			      function > listing.functions.items ? "," : "",
			      intern_string(page, frame->name), intern_string(page, frame->file),
			      frame->mapping, source.may_be_stale);
		json_append_member(out, "problem", source.problem ?: "");
		buffer_printf(out, ",\"lines\":[");
		append_source_lines(out, &listing, function, buffer_cursor(&source.bytes));
		buffer_printf(out, "]}");
	}
	buffer_append(out, "]", 1);
	return 0;
}

static int append_summary(struct page *page, const struct report *r)
{
	struct buffer *out = &page->summary;
	buffer_printf(out, "{\"comparing\":%d,\"scaling\":%d", r->comparing, r->scaling);
	buffer_printf(out, ",\"imported\":%d", r->imported.name[0] != '\0');
	append_views(out, r);
	buffer_printf(
		out, ",\"groupedBy\":\"%s\",\"grouped\":%d",
		GROUP_NAMES[grouping_is_by_sample(&r->grouping) ? r->grouping.by : BY_PROCESS],
		grouping_is_by_sample(&r->grouping));
	buffer_printf(out, ",\"periodMs\":%.6f,\"originMs\":%" PRIu64 ",\"stepMs\":%" PRIu64,
		      (double)r->profile->period_ns / NS_PER_MS,
		      page->timeline.origin_unix_ns / NS_PER_MS,
		      page->timeline.step_ns / NS_PER_MS);
	buffer_printf(out, ",\"bucketCount\":%" PRIu32 ",\"sides\":[", page->timeline.bucket_count);
	for (int side = 0; side < SIDE_COUNT; side++)
		buffer_printf(out, "%s{\"startMs\":%.3f,\"endMs\":%.3f}", side ? "," : "",
			      (double)r->sides[side].start_unix_ns / NS_PER_MS,
			      (double)r->sides[side].end_unix_ns / NS_PER_MS);
	buffer_printf(out, "],\"types\":[");
	for (unsigned type = 0; type < CALL_FRAME_TYPE_COUNT; type++)
		buffer_printf(out, "%s{\"name\":\"%s\",\"hue\":%u}", type ? "," : "",
			      call_frame_type_name(type), call_frame_get_hue(type));
	buffer_printf(out, "],\"truncations\":[");
	for (unsigned reason = 0; reason <= TRUNCATION_COUNT; reason++)
		buffer_printf(out, "%s\"%s\"", reason ? "," : "", truncation_name(reason));
	buffer_printf(out, "],\"allFrames\":%d,\"hiddenFrame\":%" PRIu32, r->transform.all_frames,
		      page->hidden_frame);

	append_counts(out, "lost", r->profile->lost, LOSS_COUNT, loss_name);
	append_counts(out, "incidents", r->profile->incidents, INCIDENT_COUNT, incident_name);
	int error = append_sources(page, r);
	append_strings(page, r->profile);
	buffer_append(out, "}", 1);
	return error;
}

static int append_data(const struct page *page, struct buffer *out)
{
	_cleanup_(buffer_deinit) struct buffer stream = {}, compressed = {};
	buffer_uleb(&stream, page->summary.size);
	buffer_append(&stream, page->summary.data, page->summary.size);
	buffer_append(&stream, page->tables.data, page->tables.size);
	buffer_uleb(&stream, page->timeline.row_count);
	buffer_append(&stream, page->timeline.rows.data, page->timeline.rows.size);
	if (page->summary.failed || page->tables.failed || stream.failed ||
	    gzip_compress(stream.data, stream.size, &compressed) < 0)
		return -ENOMEM;

	size_t size = BASE64_ENCODE_RAW_LENGTH(compressed.size);
	uint8_t *destination = buffer_reserve(out, size);
	if (!destination)
		return -ENOMEM;
	base64_encode_raw((char *)destination, compressed.size, compressed.data);
	out->size += size;
	return 0;
}

int report_write_html(const struct report *r, struct output *out)
{
	_cleanup_(page_deinit) struct page page = {};
	append_mappings(&page, r->profile);
	if (append_trees(&page, r) < 0 || timeline_build(r, &page.timeline) < 0)
		return -ENOMEM;
	append_frames(&page, r->profile);
	append_labels(&page, r->profile);
	append_samples(&page, r->profile);
	int error = append_summary(&page, r);
	if (error < 0)
		return error;

	const char *marker = strstr(VIEWER, DATA_MARKER), *suffix = marker + strlen(DATA_MARKER);
	buffer_append(&out->pending, VIEWER, marker - VIEWER);
	error = append_data(&page, &out->pending);
	buffer_append(&out->pending, suffix, strlen(suffix));
	return error;
}
