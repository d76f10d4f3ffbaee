// Firefox Profiler's processed profile format, version 56, which later releases upgrade when they
// load it. Threads share one array of strings. Each has its own tables, stored by column.
#include <inttypes.h>

#include "uploader/output/json.h"
#include "uploader/report/interchange/interchange.h"
#include "uploader/report/interchange/occurrences.h"

#define PROCESSED_FORMAT_VERSION 56
#define GECKO_FORMAT_VERSION 30
#define NONE (-1) // JSON's null

// The rows of a thread's tables. Every member is a column.
struct resource_row {
	int64_t name;
};

struct function_row {
	int64_t name, file, resource, is_script;
};

struct frame_row {
	int64_t function, line, category;
};

struct stack_row {
	int64_t frame, prefix;
};

struct writer {
	const struct report *report;
	struct call_tree tree;
	struct interner strings; // of string_id
	uint64_t start_unix_ns;
	bool failed;

	// The current thread. A row's index is its ID in the interner.
	struct interner resources, functions, frames, stacks;
	uint32_t thread_number;
	struct {
		uint32_t thread_number, stack;
	} *nodes; // the row of each call node, for the thread that used it last
	VEC(uint32_t) path;
};

static void writer_deinit(struct writer *w)
{
	call_tree_deinit(&w->tree);
	interner_deinit(&w->strings);
	interner_deinit(&w->resources);
	interner_deinit(&w->functions);
	interner_deinit(&w->frames);
	interner_deinit(&w->stacks);
	free(w->nodes);
	vec_deinit(&w->path);
}

static int64_t add_row(struct writer *w, struct interner *table, const void *row, size_t size)
{
	uint32_t id = 0;
	w->failed |= interner_add(table, row, size, &id) < 0;
	return id;
}

static int64_t add_string(struct writer *w, string_id id)
{
	return add_row(w, &w->strings, &id, sizeof(id));
}

static int64_t add_frame(struct writer *w, const struct call_frame *from)
{
	struct function_row function = {
		.name = add_string(w, from->name),
		.file = from->file ? add_string(w, from->file) : NONE,
		.resource = NONE,
		.is_script = from->type >= FRAME_CPYTHON && from->type < FRAME_TYPE_COUNT,
	};
	if (from->object && !function.is_script) {
		struct resource_row resource = { add_string(w, from->object) };
		function.resource = add_row(w, &w->resources, &resource, sizeof(resource));
	}
	struct frame_row frame = { add_row(w, &w->functions, &function, sizeof(function)),
				   from->line ? (int64_t)from->line : NONE, from->type };
	return add_row(w, &w->frames, &frame, sizeof(frame));
}

// A prefix must precede the stacks that extend it.
static int64_t add_stack(struct writer *w, uint32_t node)
{
	w->path.count = 0;
	for (; node && w->nodes[node].thread_number != w->thread_number;
	     node = w->tree.nodes.items[node].parent)
		w->failed |= vec_push(&w->path, node) < 0;
	int64_t stack = node ? (int64_t)w->nodes[node].stack : NONE;
	for (size_t i = w->path.count; i--;) {
		node = w->path.items[i];
		struct stack_row row = {
			add_frame(w, &w->tree.frames.items[w->tree.nodes.items[node].frame]), stack
		};
		stack = add_row(w, &w->stacks, &row, sizeof(row));
		w->nodes[node].thread_number = w->thread_number;
		w->nodes[node].stack = stack;
	}
	return stack;
}

// A large profile has tens of millions of indexes, for which printf() is too slow.
static void append_decimal(struct buffer *out, uint64_t number)
{
	char digits[20], *end = digits + sizeof(digits), *first = end;
	do
		*--first = (char)('0' + number % 10);
	while (number /= 10);
	buffer_append(out, first, end - first);
}

static void append_index(struct buffer *out, size_t position, int64_t index)
{
	buffer_append(out, ",", position > 0);
	if (index == NONE)
		buffer_append(out, "null", 4);
	else
		append_decimal(out, index);
}

static void begin_table(struct buffer *out, const char *name, size_t row_count)
{
	buffer_printf(out, ",\"%s\":{\"length\":%zu", name, row_count);
}

// Appends the member at `offset` of each row. `names`, if set, has the text for -1, 0 and 1.
static void append_column(struct buffer *out, const char *name, const struct interner *table,
			  size_t offset, const char *const *names)
{
	buffer_printf(out, ",\"%s\":[", name);
	for (size_t i = 0; i < interner_count(table); i++) {
		int64_t value = *(const int64_t *)((const char *)interner_key(table, i) + offset);
		if (names && value <= 1) {
			buffer_append(out, ",", i > 0);
			buffer_append(out, names[value + 1], strlen(names[value + 1]));
		} else {
			append_index(out, i, value);
		}
	}
	buffer_append(out, "]", 1);
}

static void append_constant_column(struct buffer *out, const char *name,
				   const struct interner *table, const char *value)
{
	buffer_printf(out, ",\"%s\":[", name);
	for (size_t i = 0; i < interner_count(table); i++) {
		buffer_append(out, ",", i > 0);
		buffer_append(out, value, strlen(value));
	}
	buffer_append(out, "]", 1);
}

static void append_function_tables(const struct writer *w, struct buffer *out)
{
	static const char *const booleans[] = { "null", "false", "true" }, *const indexes[] = {
		"-1", "0", "1"
	};
	const struct interner *t = &w->functions;
	begin_table(out, "funcTable", interner_count(t));
	append_column(out, "name", t, offsetof(struct function_row, name), NULL);
	append_column(out, "fileName", t, offsetof(struct function_row, file), NULL);
	append_column(out, "resource", t, offsetof(struct function_row, resource), indexes);
	append_column(out, "isJS", t, offsetof(struct function_row, is_script), booleans);
	append_constant_column(out, "relevantForJS", t, "false");
	append_constant_column(out, "lineNumber", t, "null");
	append_constant_column(out, "columnNumber", t, "null");
	buffer_append(out, "}", 1);

	// Type 0 is a resource with only a name. Frames are symbolized, so no library is listed.
	t = &w->resources;
	begin_table(out, "resourceTable", interner_count(t));
	append_column(out, "name", t, offsetof(struct resource_row, name), NULL);
	append_constant_column(out, "lib", t, "null");
	append_constant_column(out, "host", t, "null");
	append_constant_column(out, "type", t, "0");
	buffer_append(out, "}", 1);
}

static void append_stack_tables(const struct writer *w, struct buffer *out)
{
	const struct interner *t = &w->frames;
	begin_table(out, "frameTable", interner_count(t));
	append_column(out, "func", t, offsetof(struct frame_row, function), NULL);
	append_column(out, "line", t, offsetof(struct frame_row, line), NULL);
	append_column(out, "category", t, offsetof(struct frame_row, category), NULL);
	append_constant_column(out, "subcategory", t, "0");
	append_constant_column(out, "address", t, "-1");
	append_constant_column(out, "inlineDepth", t, "0");
	append_constant_column(out, "innerWindowID", t, "0");
	append_constant_column(out, "nativeSymbol", t, "null");
	append_constant_column(out, "column", t, "null");
	buffer_append(out, "}", 1);

	begin_table(out, "stackTable", interner_count(&w->stacks));
	append_column(out, "frame", &w->stacks, offsetof(struct stack_row, frame), NULL);
	append_column(out, "prefix", &w->stacks, offsetof(struct stack_row, prefix), NULL);
	buffer_append(out, "}", 1);
}

static void append_milliseconds(struct buffer *out, size_t position, uint64_t ns)
{
	buffer_printf(out, "%s%" PRIu64 ".%06" PRIu64, position ? "," : "", ns / NS_PER_MS,
		      ns % NS_PER_MS);
}

static uint64_t get_interval_ns(const struct writer *w)
{
	return w->report->profile->period_ns ?: NS_PER_MS;
}

// The viewer expects ascending times, so occurrences without one are an interval apart.
static void append_samples(struct writer *w, const struct occurrence *list, size_t count,
			   struct buffer *out)
{
	const struct report *r = w->report;
	bool is_timed = report_weighs_time(r) && r->view.value_type != SAMPLE_VALUE_PERIOD;
	begin_table(out, "samples", count);
	buffer_printf(out, ",\"weightType\":\"%s\",\"stack\":[",
		      is_timed		       ? "tracing-ms"
		      : report_weighs_bytes(r) ? "bytes"
					       : "samples");
	for (size_t i = 0; i < count; i++)
		append_index(out, i, add_stack(w, w->tree.leaves[list[i].sample]));
	buffer_printf(out, "],\"time\":[");
	for (uint64_t i = 0, time_ns = 0; i < count; i++) {
		uint64_t offset_ns =
			list[i].time_unix_ns - MIN(list[i].time_unix_ns, w->start_unix_ns);
		time_ns = list[i].time_unix_ns ? MAX(time_ns, offset_ns) : i * get_interval_ns(w);
		append_milliseconds(out, i, time_ns);
	}
	buffer_printf(out, "],\"weight\":[");
	for (size_t i = 0; i < count; i++) {
		if (is_timed)
			append_milliseconds(out, i, list[i].value);
		else if (r->uses_values && report_weighs_bytes(r))
			append_index(out, i, (int64_t)list[i].value);
		else
			append_index(out, i, (int64_t)list[i].count);
	}
	buffer_printf(out, "]}");
}

static void append_thread(struct writer *w, const struct occurrence *list, size_t count,
			  struct buffer *out)
{
	const struct profile *p = w->report->profile;
	const struct sample *last = &p->samples.items[list[count - 1].sample];
	const struct process *process = &p->processes.items[last->process];
	buffer_append(out, ",", w->thread_number++ > 0);
	buffer_printf(out,
		      "{\"pid\":\"%" PRIu32 "\",\"tid\":%" PRIu32 ",\"isMainThread\":%s,\"name\":",
		      process->pid, last->tid, process->pid == last->tid ? "true" : "false");
	json_append_string(out, last->thread_name ? profile_get_string(p, last->thread_name)
						  : "unknown");
	buffer_printf(out, ",\"processName\":");
	json_append_string(out, process->name ? profile_get_string(p, process->name) : "unknown");
	buffer_printf(
		out, "%s",
		",\"processType\":\"default\",\"processStartupTime\":0,\"processShutdownTime\":null"
		",\"registerTime\":0,\"unregisterTime\":null,\"pausedRanges\":[]"
		",\"markers\":{\"length\":0,\"category\":[],\"data\":[],\"endTime\":[],\"name\":[],\"phase\":[],\"startTime\":[]}"
		",\"nativeSymbols\":{\"length\":0,\"address\":[],\"functionSize\":[],\"libIndex\":[],\"name\":[]}");

	struct interner *tables[] = { &w->resources, &w->functions, &w->frames, &w->stacks };
	for (size_t i = 0; i < ARRAY_SIZE(tables); i++) {
		interner_deinit(tables[i]);
		*tables[i] = (struct interner){};
	}
	append_samples(w, list, count, out);
	append_stack_tables(w, out);
	append_function_tables(w, out);
	buffer_append(out, "}", 1);
}

// The viewer takes the first grey category as its default.
static const char *get_category_color(unsigned type)
{
	if (type == FRAME_UNKNOWN || type == FRAME_TRUNCATED)
		return type == FRAME_UNKNOWN ? "grey" : "red";
	if (type == FRAME_KERNEL || type == FRAME_NATIVE)
		return type == FRAME_KERNEL ? "orange" : "blue";
	return type == FRAME_GO ? "lightblue" : "yellow";
}

static void append_metadata(const struct writer *w, struct buffer *out)
{
	buffer_printf(out,
		      "{\"meta\":{\"version\":%d,\"preprocessedProfileVersion\":%d,\"interval\":",
		      GECKO_FORMAT_VERSION, PROCESSED_FORMAT_VERSION);
	append_milliseconds(out, 0, get_interval_ns(w));
	buffer_printf(out, ",\"startTime\":");
	append_milliseconds(out, 0, w->start_unix_ns);
	buffer_printf(
		out, "%s",
		",\"product\":\"Bobbin\",\"processType\":0,\"stackwalk\":1,\"symbolicated\":true"
		",\"usesOnlyOneStackType\":false,\"sourceCodeIsNotOnSearchfox\":true"
		",\"markerSchema\":[],\"categories\":[");
	for (unsigned type = 0; type < CALL_FRAME_TYPE_COUNT; type++)
		buffer_printf(
			out, "%s{\"name\":\"%s\",\"color\":\"%s\",\"subcategories\":[\"Other\"]}",
			type ? "," : "", call_frame_type_name(type), get_category_color(type));
	buffer_printf(out, "]},\"libs\":[],\"pages\":[],\"counters\":[]");
}

static void append_strings(const struct writer *w, struct output *out)
{
	buffer_printf(&out->pending, ",\"shared\":{\"stringArray\":[");
	for (size_t i = 0; i < interner_count(&w->strings) && output_drain(out); i++) {
		buffer_append(&out->pending, ",", i > 0);
		json_append_string(
			&out->pending,
			profile_get_string(w->report->profile,
					   *(const string_id *)interner_key(&w->strings, i)));
	}
	buffer_printf(&out->pending, "]}");
}

// The viewer identifies a thread by its IDs, which exec does not change.
static int compare_threads(const struct occurrence *a, const struct occurrence *b,
			   const struct profile *p)
{
	const struct sample *x = &p->samples.items[a->sample], *y = &p->samples.items[b->sample];
	const struct process *m = &p->processes.items[x->process],
			     *n = &p->processes.items[y->process];
	return COMPARE(m->host, n->host) ?: COMPARE(m->pid, n->pid) ?: COMPARE(x->tid, y->tid);
}

static int compare_by_thread_and_time(const void *left, const void *right, void *profile)
{
	const struct occurrence *a = left, *b = right;
	return compare_threads(a, b, profile) ?: COMPARE(a->time_unix_ns, b->time_unix_ns) ?: COMPARE(a->sample, b->sample);
}

int report_write_firefox(const struct report *r, struct output *out)
{
	_cleanup_(writer_deinit) struct writer w = { r,
						     .start_unix_ns = r->profile->start_unix_ns };
	_cleanup_vec_ occurrence_vec list = {};
	struct call_tree_options options = {
		BY_FUNCTION, .detail = DETAIL_OBJECT | DETAIL_TYPE | DETAIL_SOURCE,
		.transform = { .all_frames = true, .full_names = true }
	};
	if (call_tree_build(r->profile, &options, &w.tree) < 0 ||
	    profile_list_occurrences(r->profile, &list) < 0)
		return -ENOMEM;
	w.nodes = calloc(w.tree.nodes.count, sizeof(*w.nodes));
	if (!w.nodes)
		return -ENOMEM;
	if (list.count)
		qsort_r(list.items, list.count, sizeof(*list.items), compare_by_thread_and_time,
			r->profile);

	append_metadata(&w, &out->pending);
	buffer_printf(&out->pending, ",\"threads\":[");
	for (size_t first = 0, end = 0; first < list.count && !w.failed && output_drain(out);
	     first = end) {
		while (end < list.count &&
		       compare_threads(&list.items[first], &list.items[end], r->profile) == 0)
			end++;
		append_thread(&w, &list.items[first], end - first, &out->pending);
	}
	buffer_append(&out->pending, "]", 1);
	append_strings(&w, out);
	buffer_printf(&out->pending, "}\n");
	return w.failed ? -ENOMEM : 0;
}
