#include "uploader/report/model/footer.h"

#include "common/log.h"
#include "format/runtimes/hotspot.h"
#include "uploader/report/model/sample_type.h"

#define NOTE_COUNT_MAX 2 // lines before the losses
// The smallest fractions of self time that deserve a note.
#define NAMES_FRACTION_MIN 0.01
#define LINES_FRACTION_MIN 0.1
#define INLINES_FRACTION_MIN 0.1

enum gap {
	GAP_NAMES,
	GAP_LINES,
	GAP_JAVA_INLINES,
	GAP_COUNT
};

// The self time in one binary that lacks symbols.
struct object_gaps {
	double weights[GAP_COUNT];
	uint32_t mapping;
	uint32_t process; // one that ran it
};

struct coverage {
	const struct report *report;
	struct frame_context context;
	double total, gaps[GAP_COUNT];
	struct object_gaps *objects; // by the string ID of a mapping's path
	size_t object_count;
};

static void coverage_deinit(struct coverage *c)
{
	frame_context_deinit(&c->context);
	free(c->objects);
}

static bool report_shows_lines(const struct report *r)
{
	return r->list.count || r->grouping.by == BY_LINE || r->grouping.by == BY_FILE;
}

// Returns GAP_COUNT if the innermost frame of `location` lacks nothing that the user could supply.
static enum gap find_gap(struct coverage *c, const struct location *location)
{
	const struct profile *p = c->report->profile;
	const struct line *line = &p->lines.items[location->first_line];
	const struct function *function = &p->functions.items[line->function];
	if (!function->name && !function->system_name)
		return GAP_NAMES;
	if (has_suffix(profile_get_string(p, function->name), HOTSPOT_INEXACT_SUFFIX))
		return GAP_JAVA_INLINES;
	// A compiler marks code without a source line as line 0 of a known file. Kernel symbols and
	// a runtime's stubs never have lines.
	if (line->line || function->file || !location->mapping || location->type == FRAME_KERNEL)
		return GAP_COUNT;
	// Lines in a library matter only to a report that shows lines.
	bool is_user_code =
		frame_classify(&c->context.classifier, location, 0).origin == ORIGIN_USER;
	return is_user_code || report_shows_lines(c->report) ? GAP_LINES : GAP_COUNT;
}

static int coverage_build(const struct report *r, struct coverage *c)
{
	struct profile *p = r->profile;
	c->report = r;
	vec_foreach(mapping, &p->mappings)
		c->object_count = MAX(c->object_count, mapping->path + 1);
	c->objects = calloc(c->object_count ?: 1, sizeof(*c->objects));
	if (!c->objects || frame_context_init(&c->context, p, r->transform.full_names) < 0)
		return -ENOMEM;
	_cleanup_free_ struct transformed_sample *transformed =
		frame_transform_apply(&r->transform, &c->context);
	if (!transformed)
		return -ENOMEM;

	for (size_t i = 0; i < p->samples.count; i++) {
		const struct sample *sample = &p->samples.items[i];
		if (!view_includes(&r->view, sample))
			continue;
		double weight = report_get_sample_weight(r, sample);
		const struct location *leaf =
			&p->locations.items[p->stacks.items[transformed[i].stack].location];
		enum gap gap = transformed[i].stack ? find_gap(c, leaf) : GAP_COUNT;
		c->total += weight;
		if (gap == GAP_COUNT)
			continue;
		struct object_gaps *object = &c->objects[p->mappings.items[leaf->mapping].path];
		c->gaps[gap] += weight;
		object->weights[gap] += weight;
		object->mapping = leaf->mapping;
		object->process = sample->process;
	}
	return 0;
}

static const char *get_bundle_advice(const struct mapping *m)
{
	if (!m->path || m->space == ADDRESS_FOREIGN)
		return NULL;
	switch (m->bundle) {
	case BUNDLE_UNFINISHED:
		return "the recording ended before it was examined; pass --binary PATH";
	case BUNDLE_NAMES:
		return "--symbols names or --max-size left out its debug data; pass --binary PATH";
	case BUNDLE_UNREACHABLE:
		return "the recorder could not open it";
	case BUNDLE_NOT_ELF:
		return "it is not an ELF file";
	case BUNDLE_FAILED:
		return "the recorder could not read it";
	case BUNDLE_NO_SPACE:
		return "its symbols did not fit in --max-size; pass --binary PATH";
	case BUNDLE_HIDDEN:
		return "the kernel hides its addresses; record with CAP_SYSLOG and kptr_restrict "
		       "below 2";
	}
	return NULL;
}

static const char *get_jit_advice(const struct profile *p, const struct process *process)
{
	switch (object_get_runtime_type(profile_get_string(p, process->executable))) {
	case FRAME_V8JS:
		return "run node with --perf-basic-prof to name regular expressions and WebAssembly";
	case FRAME_DOTNET:
		return "run it with DOTNET_PerfMapEnabled=1";
	case FRAME_BEAM:
		return "run it with +JPperf true";
	}
	return "have its JIT compiler write /tmp/perf-PID.map or a jitdump file";
}

static void append_advice(struct coverage *c, const struct object_gaps *object, enum gap gap,
			  struct buffer *out)
{
	const struct profile *p = c->report->profile;
	const struct mapping *m = &p->mappings.items[object->mapping];
	const char *path = profile_get_string(p, m->path);
	unsigned runtime = object_get_runtime_type(path);
	bool is_packaged = skip_prefix(path, "/lib") ||
			   (skip_prefix(path, "/usr/") && !skip_prefix(path, "/usr/local/"));
	if (streq(path, "[anonymous]"))
		buffer_printf(out, "%s", get_jit_advice(p, &p->processes.items[object->process]));
	else if (get_bundle_advice(m))
		buffer_printf(out, "%s", get_bundle_advice(m));
	else if (*path == '[')
		buffer_printf(out, "no symbols were recorded for it");
	else if (runtime != FRAME_UNKNOWN && !(c->context.classifier.types >> runtime & 1))
		buffer_printf(
			out,
			"no %s frames were found; docs/runtimes.md lists the supported versions",
			frame_type_get_language(runtime));
	else if (is_packaged)
		buffer_printf(out, "install its debug package, or set DEBUGINFOD_URLS");
	else
		buffer_printf(out, "%spass --binary UNSTRIPPED or --debug-dir DIR",
			      gap == GAP_LINES ? "compile it with -g, or " : "");
}

// Returns the binary with the most of `gap`, or NULL if `gap` affects less than `fraction_min` of
// the self time.
static const struct object_gaps *find_worst_object(const struct coverage *c, enum gap gap,
						   double fraction_min)
{
	if (c->gaps[gap] <= 0 || c->gaps[gap] < fraction_min * c->total)
		return NULL;
	const struct object_gaps *worst = c->objects;
	for (size_t i = 1; i < c->object_count; i++)
		worst = c->objects[i].weights[gap] > worst->weights[gap] ? &c->objects[i] : worst;
	return worst;
}

static void describe_gap(struct coverage *c, enum gap gap, const struct object_gaps *worst,
			 struct buffer *out)
{
	const struct profile *p = c->report->profile;
	buffer_printf(out, "%.1f%% of self %s lacks %s, ", 100 * c->gaps[gap] / c->total,
		      report_weighs_bytes(c->report) ? "bytes" : "time",
		      gap == GAP_NAMES ? "function names" : "source lines");
	if (worst->weights[gap] < c->gaps[gap])
		buffer_printf(out, "%.1f%% ", 100 * worst->weights[gap] / c->total);
	string_id path = p->mappings.items[worst->mapping].path;
	buffer_printf(out, "in %s: ", path ? profile_get_string(p, path) : "unknown files");
	append_advice(c, worst, gap, out);
}

static void describe_options(const struct report *r, unsigned kinds, struct buffer *out)
{
	view_describe_alternatives(&r->view, kinds, out);
	report_describe_sample_types(r, out);
	if (r->comparing && r->scaling == SCALE_NONE &&
	    r->view.value_type != SAMPLE_VALUE_SNAPSHOT && report_durations_differ(r))
		buffer_printf(
			out,
			"%sthe two sides differ in duration; for a steady load, add --scale duration",
			out->size ? "; " : "");
}

static void log_oom_kills(const struct oom_kills *kills)
{
	if (kills->count > 1)
		log_warning(
			"the OOM killer ended %u processes; --kind resident --label " OOM_KILLED_KEY
			" --by pid lists them",
			kills->count);
	if (kills->count)
		log_warning(
			"the OOM killer ended %s at %s, with %s resident; --kind resident --pid %u shows its last snapshot",
			kills->name, format_time(kills->time_unix_ns).text,
			format_size(kills->resident_bytes).text, kills->pid);
}

void report_log_footer(const struct report *r, unsigned kinds)
{
	// In descending order of importance.
	enum {
		NOTE_OPTIONS,
		NOTE_NAMES,
		NOTE_JAVA_INLINES,
		NOTE_LINES,
		NOTE_COUNT
	};
	struct buffer notes[NOTE_COUNT] = {};
	_cleanup_(coverage_deinit) struct coverage c = {};
	describe_options(r, kinds, &notes[NOTE_OPTIONS]);
	if (coverage_build(r, &c) == 0) {
		const struct object_gaps *without_names =
			find_worst_object(&c, GAP_NAMES, NAMES_FRACTION_MIN);
		const struct object_gaps *without_lines =
			find_worst_object(&c, GAP_LINES, LINES_FRACTION_MIN);
		if (without_names)
			describe_gap(&c, GAP_NAMES, without_names, &notes[NOTE_NAMES]);
		if (find_worst_object(&c, GAP_JAVA_INLINES, INLINES_FRACTION_MIN))
			buffer_printf(
				&notes[NOTE_JAVA_INLINES],
				"%.1f%% of self time may belong to inlined Java methods: run java with "
				"-XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints",
				100 * c.gaps[GAP_JAVA_INLINES] / c.total);
		if (without_lines && without_lines != without_names)
			describe_gap(&c, GAP_LINES, without_lines, &notes[NOTE_LINES]);
	}
	for (size_t i = 0, logged_count = 0; i < NOTE_COUNT; i++) {
		if (notes[i].size && !notes[i].failed && logged_count++ < NOTE_COUNT_MAX)
			log_info("%s", (char *)notes[i].data);
		buffer_deinit(&notes[i]);
	}

	log_oom_kills(&r->oom_kills);
	_cleanup_(buffer_deinit) struct buffer losses = {};
	report_describe_losses(r, &losses);
	if (!losses.failed)
		log_info("%s", (char *)losses.data);
}
