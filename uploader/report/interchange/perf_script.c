// The text of `perf script -F +pid`, which Firefox Profiler, speedscope, FlameScope and FlameGraph
// read.
#include <inttypes.h>

#include "common/log.h"
#include "common/text.h"
#include "uploader/codec/attribute_keys.h"
#include "uploader/report/interchange/interchange.h"
#include "uploader/report/interchange/occurrences.h"

// Appends `text`, with the characters of `reserved` and unprintable ones as \xNN.
static void append_escaped(struct buffer *out, const char *text, const char *reserved)
{
	while (*text) {
		size_t size = strcspn(text, reserved);
		text_append_printable(out, text, size);
		text += size;
		if (*text)
			buffer_printf(out, "\\x%02x", *text++);
	}
}

// A runtime's frame has its source file where a native one has its binary.
static void append_location(struct buffer *out, const struct profile *p, const struct location *l)
{
	uint32_t count = MAX(l->line_count, 1); // entry 0 of `lines` means unknown
	for (uint32_t i = 0; i < count; i++) {
		const struct function *f =
			&p->functions.items[p->lines.items[l->first_line + i].function];
		string_id path = p->mappings.items[l->mapping].path ?: f->file;
		buffer_printf(out, "\t%16" PRIx64 " ", l->address);
		append_escaped(out, f->name ? profile_get_string(p, f->name) : "[unknown]", "");
		buffer_printf(out, " (");
		if (i + 1 < count)
			buffer_printf(out, "inlined");
		else if (l->type == FRAME_KERNEL)
			buffer_printf(out, "[kernel.kallsyms]");
		else
			append_escaped(out, path ? profile_get_string(p, path) : "[unknown]",
				       " ()");
		buffer_printf(out, ")\n");
	}
}

static const char *get_event_name(enum sample_kind kind)
{
	return kind == SAMPLE_CPU	? "cpu-clock"
	       : kind == SAMPLE_OFF_CPU ? "offcpu-time"
					: sample_kind_name(kind);
}

static void append_header(struct buffer *out, const struct profile *p, const struct occurrence *o)
{
	const struct sample *s = &p->samples.items[o->sample];
	const struct process *process = &p->processes.items[s->process];
	const char *comm = profile_get_string(p, s->thread_name ?: process->name);
	comm += strspn(comm, " ");
	// Readers take a leading '#' for a comment, '{' for JSON, and "1.5:" for the timestamp.
	append_escaped(out, *comm ? comm : "unknown", "#{:");
	buffer_printf(out,
		      " %" PRIu32 "/%" PRIu32 " %" PRIu64 ".%06" PRIu64 ": %10" PRIu64 " %s:\n",
		      process->pid, s->tid, o->time_unix_ns / NS_PER_S,
		      o->time_unix_ns % NS_PER_S / NS_PER_US,
		      sample_kind_get_descriptor(s->kind)->value_name ? o->value : o->count,
		      get_event_name(s->kind));
}

int report_write_perf_script(const struct report *r, struct output *out)
{
	const struct profile *p = r->profile;
	_cleanup_vec_ occurrence_vec occurrences = {};
	_cleanup_(buffer_deinit) struct buffer text = {};
	_cleanup_free_ size_t *starts = calloc(p->locations.count + 1, sizeof(*starts));
	if (!starts || profile_list_occurrences(p, &occurrences) < 0)
		return -ENOMEM;
	if (occurrences.count && !occurrences.items[0].time_unix_ns) {
		log_error(
			"perf-script needs a timestamp for each sample, and the input has none; use --format folded or firefox");
		return -EINVAL;
	}
	for (size_t i = 0; i < p->locations.count; i++) {
		append_location(&text, p, &p->locations.items[i]);
		starts[i + 1] = text.size;
	}
	for (size_t i = 0; i < occurrences.count && !text.failed && output_drain(out); i++) {
		const struct sample *s = &p->samples.items[occurrences.items[i].sample];
		append_header(&out->pending, p, &occurrences.items[i]);
		for (uint32_t stack = s->stack; stack; stack = p->stacks.items[stack].caller) {
			const size_t *start = &starts[p->stacks.items[stack].location];
			buffer_append(&out->pending, text.data + start[0], start[1] - start[0]);
		}
		if (s->truncated)
			buffer_printf(&out->pending, "\t%16d " PREFIX_TRUNCATED "%s] ([unknown])\n",
				      0, truncation_name(s->truncated));
		buffer_append(&out->pending, "\n", 1);
	}
	return text.failed ? -ENOMEM : 0;
}
