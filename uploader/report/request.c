#include "uploader/report/request.h"

#include <fcntl.h>

#include "common/clock.h"
#include "common/log.h"
#include "uploader/profile/trace_links.h"
#include "uploader/report/model/idle.h"
#include "uploader/report/model/sample_type.h"
#include "uploader/report/source/script_mapping.h"

#define RANGE_SEPARATOR ".."

void report_request_deinit(struct report_request *q)
{
	profile_free(q->report.profile);
	for (int i = 0; i < FILTER_COUNT; i++)
		string_list_deinit(&q->filters[i]);
	string_list_deinit(&q->report.transform.hide);
	string_list_deinit(&q->report.peek);
	string_list_deinit(&q->report.list);
	string_list_deinit(&q->report.sources.directories);
	string_list_deinit(&q->frame_types);
	string_list_deinit(&q->bases);
	string_list_deinit(&q->binaries);
	string_list_deinit(&q->debug_dirs);
}

static void append_shared_options(struct report_request *q, const char *view_choices,
				  struct buffer *out)
{
	struct report *r = &q->report;
	const struct option_spec options[] = {
		{ "kind", OPTION_CHOICE, &q->view_index, view_choices,
		  "Sample kind (default: cpu); wall is cpu plus off-cpu" },
		{ "sample-type", OPTION_STRING, &q->sample_type, "NAME",
		  "Value of an imported profile, such as alloc_space" },
		{ "by", OPTION_STRING, &q->by, "GROUP",
		  "function, line, file, object, process, pid, thread,\n"
		  "                            container, pod, namespace, service, label or\n"
		  "                            label:KEY" },
		{ "sort", OPTION_CHOICE, &r->sort_by_total, "self|total", "Sort key for the rows" },
		{ "since", OPTION_STRING, &q->since, "TIME", "Only samples from this time on" },
		{ "until", OPTION_STRING, &q->until, "TIME", "Only samples before this time" },
		{ "pid", OPTION_STRINGS, &q->filters[FILTER_PID], "PID", "Only this process" },
		{ "process", OPTION_STRINGS, &q->filters[FILTER_PROCESS], "NAME",
		  "Only this program or service; * and ? are wildcards" },
		{ "thread", OPTION_STRINGS, &q->filters[FILTER_THREAD], "NAME|TID",
		  "Only this thread" },
		{ "container", OPTION_STRINGS, &q->filters[FILTER_CONTAINER], "NAME|ID",
		  "Only this container; an ID may be a prefix" },
		{ "pod", OPTION_STRINGS, &q->filters[FILTER_POD], "NAME|UID",
		  "Only this Kubernetes pod" },
		{ "namespace", OPTION_STRINGS, &q->filters[FILTER_NAMESPACE], "NAME",
		  "Only this Kubernetes namespace" },
		{ "label", OPTION_STRINGS, &q->filters[FILTER_LABEL], "KEY[=VALUE]",
		  "Only samples with this label; KEY!=VALUE drops them" },
		{ "trace", OPTION_STRINGS, &q->filters[FILTER_TRACE], "ID",
		  "Only samples within this trace, or this span" },
		{ "focus", OPTION_STRINGS, &q->filters[FILTER_FOCUS], "REGEX",
		  "Only stacks with a function that matches" },
		{ "ignore", OPTION_STRINGS, &q->filters[FILTER_IGNORE], "REGEX",
		  "Drop stacks with a function or file that matches" },
		{ "no-idle", OPTION_FLAG, &q->omits_idle_waits, NULL,
		  "Drop the waits of idle threads, but not lock waits" },
		{ "hide", OPTION_STRINGS, &r->transform.hide, "REGEX",
		  "Drop frames whose function or file matches" },
		{ "frame-type", OPTION_STRINGS, &q->frame_types, "TYPE,...",
		  "Only frames of these types, such as cpython,native" },
		{ "all-frames", OPTION_FLAG, &r->transform.all_frames, NULL,
		  "Show runtime internals, and the callees of a wait" },
		{ "full-names", OPTION_FLAG, &r->transform.full_names, NULL,
		  "Do not shorten long C++ and Rust names" },
		{ "source-dir", OPTION_STRINGS, &r->sources.directories, "DIR",
		  "Search DIR for source files and source maps" },
		{ "binary", OPTION_STRINGS, &q->binaries, "PATH",
		  "Symbolize with this build of a profiled file" },
		{ "debug-dir", OPTION_STRINGS, &q->debug_dirs, "DIR",
		  "Also search DIR for separate debug files" },
		{ "no-inlines", OPTION_FLAG, &q->symbols.no_inlines, NULL,
		  "Omit inlined functions" },
		{ "no-demangle", OPTION_FLAG, &q->symbols.no_demangle, NULL,
		  "Do not demangle C++ and Rust names" },
		{ "no-cache", OPTION_FLAG, &q->symbols.no_cache, NULL,
		  "Neither read nor write the symbol cache" },
		{},
	};
	buffer_append(out, options, sizeof(options));
}

int report_request_parse_options(struct report_request *q, const struct command_spec *command,
				 int argc, char **argv)
{
	_cleanup_(buffer_deinit) struct buffer view_choices = {}, options = {};
	view_append_choices(&view_choices);
	for (const struct option_spec *option = command->options; option->name; option++)
		buffer_append(&options, option, sizeof(*option));
	append_shared_options(q, (char *)view_choices.data, &options);
	if (view_choices.failed || options.failed) {
		log_errno(-ENOMEM, "cannot parse the options");
		exit(EXIT_FAILURE);
	}
	struct command_spec merged = *command;
	merged.options = (const struct option_spec *)options.data;
	q->view_index = -1;
	return options_parse(&merged, argc, argv);
}

// Returns an exit status.
static int set_base_range(struct time_selection *base, const char *text, uint64_t now)
{
	const char *separator = strstr(text, RANGE_SEPARATOR),
		   *until = separator + strlen(RANGE_SEPARATOR);
	_cleanup_free_ char *since = strndup(text, separator - text);
	if (!since)
		return EXIT_FAILURE;
	return time_selection_set_range(base, *since ? since : NULL, *until ? until : NULL, now);
}

static bool is_time_range(const char *text)
{
	return strstr(text, RANGE_SEPARATOR) && !strchr(text, '/') && access(text, F_OK) < 0;
}

// Each --diff is an input path or the time range of the base. Without a path, the base uses the
// inputs of the current side.
static int resolve_sources(struct report_request *q, const struct command_spec *command,
			   char **paths, size_t path_count)
{
	struct time_selection *now = &q->sources[SIDE_CURRENT], *base = &q->sources[SIDE_BASE];
	uint64_t now_unix_ns = clock_ns(CLOCK_REALTIME);
	*now = *base = (struct time_selection){ (const char *const *)paths, path_count };

	size_t inputs = 0;
	const char *range = NULL;
	vec_foreach(text, &q->bases) {
		if (!is_time_range(*text))
			q->bases.items[inputs++] = *text;
		else if (range)
			return usage_error(command, "--diff takes only one time range");
		else
			range = *text;
	}
	if (inputs) {
		base->paths = q->bases.items;
		base->path_count = inputs;
	}
	q->report.comparing = q->bases.count;
	int status = time_selection_set_range(now, q->since, q->until, now_unix_ns);
	return status || !range ? status : set_base_range(base, range, now_unix_ns);
}

int report_request_check_patterns(const struct command_spec *command, const char *name,
				  const struct string_list *patterns)
{
	vec_foreach(pattern, patterns) {
		const char *error = pattern_find_error(*pattern);
		if (error)
			return usage_error(command, "--%s '%s' %s", name, *pattern, error);
	}
	return 0;
}

static int resolve_frame_options(struct report_request *q, const struct command_spec *command)
{
	struct frame_transform *transform = &q->report.transform;
	vec_foreach(text, &q->frame_types) {
		if (frame_types_parse(*text, &transform->types) == 0)
			continue;
		_cleanup_(buffer_deinit) struct buffer names = {};
		frame_types_append_names(UINT32_MAX, &names);
		return usage_error(command, "--frame-type needs a list of %s, not '%s'",
				   names.failed ? "frame types" : (char *)names.data, *text);
	}
	return report_request_check_patterns(command, "focus", &q->filters[FILTER_FOCUS])
		       ?: report_request_check_patterns(command, "ignore", &q->filters[FILTER_IGNORE])
		       ?: report_request_check_patterns(command, "hide", &transform->hide);
}

static int check_options(struct report_request *q, const struct command_spec *command)
{
	struct report *r = &q->report;
	if (q->by && grouping_parse(q->by, &r->grouping) < 0)
		return usage_error(command, "--by needs " GROUP_CHOICES ", not '%s'", q->by);
	vec_foreach(pids, &q->filters[FILTER_PID])
		if (!is_pid_list(*pids))
			return usage_error(command,
					   "--pid needs a number, not '%s'; --process takes a name",
					   *pids);
	vec_foreach(id, &q->filters[FILTER_TRACE])
		if (!trace_id_parse(*id, &(struct trace_link){}))
			return usage_error(
				command,
				"--trace needs 32 hex digits, or the 16 of a span's ID, not '%s'",
				*id);
	vec_foreach(directory, &r->sources.directories) {
		_cleanup_close_ int fd = open(*directory, O_PATH | O_DIRECTORY | O_CLOEXEC);
		if (fd < 0)
			return usage_error(command, "--source-dir %s: %s", *directory,
					   strerror(errno));
	}
	return 0;
}

int report_request_resolve(struct report_request *q, const struct command_spec *command,
			   char **paths, size_t path_count)
{
	q->symbols.binaries = q->binaries.items;
	q->symbols.binary_count = q->binaries.count;
	q->symbols.debug_dirs = q->debug_dirs.items;
	q->symbols.debug_dir_count = q->debug_dirs.count;
	return resolve_sources(q, command, paths, path_count) ?: check_options(q, command) ?: resolve_frame_options(q, command);
}

int report_request_load(const struct report_request *q, struct symbolizer *symbolizer,
			struct open_inputs *inputs, struct report *r)
{
	int error = profile_new(&r->profile);
	if (error < 0)
		return error;
	r->profile->keep_events = q->needs_events;
	r->profile->keep_script_positions = true;

	_cleanup_(sample_loader_deinit) struct sample_loader loader = {
		.report = r,
		.filters = q->filters,
		// Each --binary must match a mapping, which a later segment may supply.
		.symbolizer = q->binaries.count ? NULL : symbolizer,
		.is_aggregated = q->is_aggregated && !q->omits_idle_waits,
	};
	for (int side = 0; side <= r->comparing && error >= 0; side++)
		error = report_load_side(&loader, side, &q->sources[side], inputs);
	if (error >= 0)
		error = sample_loader_finish(&loader)
				?: report_select_sample_type(r, q->sample_type, q->keeps_all_types);
	if (error >= 0)
		error = symbolizer_symbolize_profile(symbolizer, r->profile, inputs->items,
						     inputs->count);
	r->sources.symbolizer = symbolizer;
	r->sources.inputs = inputs->items;
	r->sources.input_count = inputs->count;
	if (error >= 0)
		error = profile_apply_source_maps(r->profile, &r->sources, true);
	if (error > 0)
		error = q->is_aggregated ? 0 : filter_retain_samples(r, NULL);
	for (int filter = FILTER_FOCUS; filter < FILTER_COUNT && error >= 0; filter++)
		error = filter_apply(r, filter, &q->filters[filter]);
	if (error >= 0 && q->omits_idle_waits)
		error = filter_remove_idle_waits(r);
	return error;
}
