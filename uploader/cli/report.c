// `bobbin report`: loads, filters, symbolizes and writes a profile.
#include <malloc.h>
#include <sys/stat.h>

#include "common/log.h"
#include "uploader/cli/commands.h"
#include "uploader/cli/paths.h"
#include "uploader/report/formats.h"
#include "uploader/report/model/footer.h"
#include "uploader/report/request.h"

struct request {
	struct report_request common;
	const struct format *format;
	unsigned kinds; // bit mask of the kinds from which the default view was chosen

	// Option values, as parsed.
	int format_index;
	const char *output;
};

static void request_deinit(struct request *q)
{
	report_request_deinit(&q->common);
}

static const struct command_spec REPORT = {
	.name = "bobbin report",
	.usage = "[INPUT...] [-o FILE] [OPTION...]",
	.description =
		"Shows where the time went. INPUT is a spool directory, a segment, a pack, or a file in\n"
		"the format pprof, OTLP, folded, perf script, .cpuprofile or gperftools; several are\n"
		"merged (default: ./bobbin.spool). Filters and --diff may be repeated.\n"
		"TIME is " TIME_FORMS ".",
	.examples =
		"  bobbin report spool                            the hottest functions\n"
		"  bobbin report spool -o profile.html            a flame graph and a timeline\n"
		"  bobbin report spool --since 14:05 --until 14:10 --process nginx -o ticket.svg\n"
		"  bobbin report spool --peek memcpy --list parse callers and callees; source lines\n"
		"  bobbin report spool --by label:route           which requests cost most\n"
		"  bobbin report spool --kind wall                CPU and off-CPU time together\n"
		"  bobbin report new-spool --diff old-spool       what got slower or faster\n"
		"  bobbin report spool --since 5m --diff 10m..5m  the same, within one spool\n"
		"  bobbin report cpu.pprof --binary ./unstripped  symbolize a stripped program\n",
};

static int parse_options(struct request *q, int argc, char **argv)
{
	struct report *r = &q->common.report;
	const struct option_spec options[] = {
		{ "output", OPTION_STRING, &q->output, "FILE",
		  "Write to FILE, readable only by you", 'o' },
		{ "format", OPTION_CHOICE, &q->format_index, FORMAT_CHOICES,
		  "Output format (default: by FILE's extension, else top)", 'f' },
		{ "limit", OPTION_COUNT, &r->limit, "N",
		  "Maximum rows of top (default: the terminal's height)", 'n' },
		{ "peek", OPTION_STRINGS, &r->peek, "REGEX",
		  "Show the callers and callees of matching functions" },
		{ "list", OPTION_STRINGS, &r->list, "REGEX",
		  "Show their annotated source; in html, embed it" },
		{ "object", OPTION_STRING, &r->object, "NAME",
		  "The binary that llvm-sample or bolt describes" },
		{ "diff", OPTION_STRINGS, &q->common.bases, "INPUT|TIME..TIME",
		  "Compare with this base" },
		{ "scale", OPTION_CHOICE, &r->scaling, SCALING_CHOICES,
		  "Scale the base to the same duration or total" },
		{},
	};
	struct command_spec command = REPORT;
	command.options = options;
	q->format_index = -1;
	return report_request_parse_options(&q->common, &command, argc, argv);
}

static bool output_is_an_input(const struct request *q)
{
	struct stat output, input;
	if (!q->output || stat(q->output, &output) < 0 || !S_ISREG(output.st_mode))
		return false;
	for (const struct time_selection *s = q->common.sources; s < q->common.sources + SIDE_COUNT;
	     s++)
		for (size_t i = 0; i < s->path_count; i++)
			if (stat(s->paths[i], &input) == 0 && input.st_dev == output.st_dev &&
			    input.st_ino == output.st_ino)
				return true;
	return false;
}

static int check_function_options(const struct request *q)
{
	const struct report *r = &q->common.report;
	bool is_text = q->format->write == report_write_top;
	if (r->peek.count && !is_text)
		return usage_error(&REPORT, "--peek works only with top, not with %s",
				   q->format->name);
	if (r->list.count && !is_text && q->format->write != report_write_html)
		return usage_error(&REPORT, "--list works with top and html, not with %s",
				   q->format->name);
	if (is_text && (r->peek.count || r->list.count) && r->comparing)
		return usage_error(&REPORT, "--peek and --list cannot compare; with --diff, use "
					    "--focus REGEX and --by line");
	if (is_text && ((r->peek.count && grouping_is_by_sample(&r->grouping)) ||
			(r->list.count && r->grouping.by != BY_FUNCTION)))
		return usage_error(&REPORT, "--%s does not work with --by %s",
				   r->list.count ? "list" : "peek", q->common.by);
	return report_request_check_patterns(&REPORT, "peek", &r->peek)
		       ?: report_request_check_patterns(&REPORT, "list", &r->list);
}

static int check_request(struct request *q)
{
	struct report *r = &q->common.report;
	const struct format *f = q->format;
	if (r->object && !f->for_compiler)
		return usage_error(&REPORT, "--object works only with llvm-sample and bolt");
	if ((f->raw || f->ungrouped) && (r->comparing || q->common.by))
		return usage_error(&REPORT, "%s works with top, html, svg and folded, not with %s",
				   q->common.by ? "--by" : "--diff", f->name);
	if (r->scaling && !r->comparing)
		return usage_error(&REPORT, "--scale needs --diff");
	if (!f->for_terminal && !q->output && isatty(STDOUT_FILENO))
		return usage_error(&REPORT, "cannot write %s to a terminal; add -o FILE", f->name);
	if (output_is_an_input(q))
		return usage_error(&REPORT, "-o %s would overwrite an input", q->output);
	return check_function_options(q);
}

static int parse_request(struct request *q, int argc, char **argv)
{
	int first = parse_options(q, argc, argv);
	char **inputs = argv + first;
	size_t input_count = argc - first;
	if (paths_apply_default(&REPORT, &inputs, &input_count))
		return EXIT_USAGE;
	q->format = q->format_index < 0 ? format_select_by_extension(q->output)
					: &FORMATS[q->format_index];
	if (!q->format)
		return EXIT_USAGE;
	q->common.keeps_all_types = q->format->raw;
	q->common.symbols.elf_symbols = q->format->needs_elf_symbols;
	q->common.needs_events = q->format->needs_events;
	q->common.is_aggregated = !q->format->raw && !q->format->needs_events;
	return report_request_resolve(&q->common, &REPORT, inputs, input_count) ?: check_request(q);
}

// Without --kind, the view is chosen from the samples that passed the filters.
static int choose_view(struct request *q)
{
	struct report *r = &q->common.report;
	if (q->common.view_index >= 0) {
		r->view = view_get(q->common.view_index);
		return filter_view(r, true);
	}
	unsigned kinds = profile_get_kind_mask(r->profile);
	r->view = view_get_default(kinds);
	if (q->format->raw || q->format->switches_views)
		return 0;
	q->kinds = kinds;
	return filter_view(r, false);
}

static int load_profile(struct request *q, struct symbolizer *symbolizer,
			struct open_inputs *inputs)
{
	struct report *r = &q->common.report;
	int error = report_request_load(&q->common, symbolizer, inputs, r);
	if (error >= 0)
		error = filter_check_frame_types(r);
	if (error >= 0 && (q->format->raw || (q->format->ungrouped && !q->format->for_compiler)))
		error = filter_remove_hidden_frames(r);
	if (error >= 0)
		error = choose_view(q);
	if (error >= 0)
		report_summarize(r);
	return error;
}

static void log_summary(const struct request *q)
{
	const struct report *r = &q->common.report;
	if (!r->profile->samples.count &&
	    r->sides[SIDE_CURRENT].empty_snapshot_kinds & r->view.kinds)
		log_info("the last snapshot of each process is empty; "
			 "--until selects an earlier one");
	else if (!r->profile->samples.count)
		log_warning("the input contains no samples; 'bobbin inspect' shows its contents");
	report_log_footer(r, q->kinds);
}

static int write_report(struct request *q)
{
	_cleanup_(open_inputs_deinit) struct open_inputs inputs = {};
	_cleanup_(symbolizer_freep) struct symbolizer *symbolizer = NULL;
	_cleanup_(output_deinit) struct output out = {};
	int r = output_open(&out, q->output);
	if (r >= 0)
		r = symbolizer_new(&q->common.symbols, &symbolizer);
	if (r >= 0)
		r = load_profile(q, symbolizer, &inputs);
	if (r >= 0)
		r = q->format->write(&q->common.report, &out);
	if (r == -ENOMEM)
		log_error("out of memory; --since and --until make a report smaller");
	if (r >= 0)
		r = output_finish(&out);
	if (r >= 0)
		log_summary(q);
	return r;
}

int command_report(int argc, char **argv)
{
	// Each segment frees megabytes of heap; retain them to avoid page faults for the next
	// segment.
	mallopt(M_MMAP_THRESHOLD, 32 * MIB);
	mallopt(M_TRIM_THRESHOLD, 64 * MIB);
	_cleanup_(request_deinit) struct request q = {};
	return parse_request(&q, argc, argv) ?: write_report(&q) < 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}
