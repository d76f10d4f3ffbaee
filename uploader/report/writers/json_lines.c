// JSON Lines output: one line for each distinct sample.
#include <inttypes.h>

#include "uploader/output/json.h"
#include "uploader/profile/sample_types.h"
#include "uploader/profile/trace_links.h"
#include "uploader/profile/wakers.h"
#include "uploader/report/model/report.h"

// The JSON of one location's frames, rendered once for all the stacks that contain it.
struct rendered {
	size_t offset, size;
};

static void append_labels(struct buffer *out, const char *member, const struct profile *p,
			  uint32_t set)
{
	size_t count;
	const struct label *labels = profile_get_labels(p, set, &count);
	buffer_printf(out, ",\"%s\":{", member);
	for (size_t i = 0; i < count; i++) {
		buffer_append(out, ",", i > 0);
		json_append_string(out, profile_get_string(p, labels[i].key));
		buffer_append(out, ":", 1);
		json_append_string(out, profile_get_string(p, labels[i].value));
	}
	buffer_append(out, "}", 1);
}

static void append_id(struct buffer *out, const struct profile *p, uint32_t set, const char *key)
{
	size_t count;
	const struct label *labels = profile_get_labels(p, set, &count);
	string_id id = 0;
	for (size_t i = 0; i < count; i++)
		if (streq(profile_get_string(p, labels[i].key), key) && label_is_link(p, labels[i]))
			id = labels[i].value;
	json_append_member(out, key, profile_get_string(p, id));
}

static void append_value(struct buffer *out, const struct profile *p, const struct sample *s)
{
	const char *unit = sample_type_get_unit(p, s->sample_type);
	bool is_amount = s->sample_type && !s->value && !streq(unit, "count");
	buffer_printf(out, "{\"kind\":");
	json_append_string(out, s->sample_type ? sample_type_get_name(p, s->sample_type)
					       : sample_kind_name(s->kind));
	json_append_number(out, "count", is_amount ? 0 : s->count);
	json_append_number(out, "nanoseconds", sample_kind_has_bytes(s->kind) ? 0 : s->value);
	if (sample_kind_has_bytes(s->kind))
		json_append_number(out, "bytes", s->value);
	if (!s->sample_type)
		return;
	json_append_number(out, "value", sample_get_imported_value(s));
	json_append_member(out, "unit", unit);
	if (streq(unit, "bytes"))
		json_append_number(out, "bytes", s->count);
}

static void append_members(struct buffer *out, const struct profile *p, const struct sample *s)
{
	const struct process *process = &p->processes.items[s->process];
	append_value(out, p, s);
	json_append_number(out, "pid", process->pid);
	json_append_number(out, "tid", s->tid);
	json_append_member(out, "process", profile_get_string(p, process->name));
	json_append_member(out, "thread", profile_get_string(p, s->thread_name));
	json_append_member(out, "executable", profile_get_string(p, process->executable));
	json_append_member(out, "service", profile_get_string(p, process->service_name));
	json_append_member(out, "container", profile_get_string(p, process->container_id));
	json_append_member(out, "pod", profile_get_string(p, process->pod_uid));
	json_append_member(out, "host", profile_get_string(p, p->hosts.items[process->host].name));
	append_labels(out, "resource", p, process->resource);
	append_labels(out, "labels", p, s->labels);
	append_id(out, p, s->labels, LABEL_TRACE_ID);
	append_id(out, p, s->labels, LABEL_SPAN_ID);
	json_append_member(out, "truncated", truncation_name(s->truncated));
}

// Appends the last member of an object, and closes the object.
static void append_frames(struct buffer *out, const struct profile *p, uint32_t stack,
			  const struct buffer *text, const struct rendered *locations)
{
	buffer_printf(out, ",\"frames\":[");
	while (stack) {
		struct rendered frames = locations[p->stacks.items[stack].location];
		stack = p->stacks.items[stack].caller;
		buffer_append(out, text->data + frames.offset, frames.size);
		buffer_append(out, ",", stack != 0);
	}
	buffer_append(out, "]}", 2);
}

static const char *get_label(const struct profile *p, const struct sample *s, const char *key)
{
	return profile_get_string(p, profile_find_label(p, s->labels, key));
}

// Appends the start of the object `waker`, up to its frames.
static void append_waker_identity(struct buffer *out, const struct profile *p,
				  const struct sample *s)
{
	buffer_printf(out, ",\"waker\":{\"type\":");
	json_append_string(out, get_label(p, s, LABEL_WAKER_TYPE));
	json_append_number(out, "pid", strtoull(get_label(p, s, LABEL_WAKER_PID), NULL, 10));
	json_append_number(out, "tid", strtoull(get_label(p, s, LABEL_WAKER_TID), NULL, 10));
	json_append_member(out, "thread", get_label(p, s, LABEL_WAKER_THREAD));
	json_append_member(out, "truncated", get_label(p, s, LABEL_WAKER_TRUNCATED));
}

int report_write_json(const struct report *r, struct output *out)
{
	const struct profile *p = r->profile;
	_cleanup_(buffer_deinit) struct buffer text = {};
	_cleanup_free_ struct rendered *locations = calloc(p->locations.count, sizeof(*locations));
	_cleanup_free_ struct waker_split *splits = NULL;
	if (!locations || profile_split_wakers(r->profile, &splits) < 0)
		return -ENOMEM;
	for (size_t i = 0; i < p->locations.count; i++) {
		locations[i].offset = text.size;
		json_append_frames(&text, p, i);
		locations[i].size = text.size - locations[i].offset;
	}
	if (text.failed)
		return -ENOMEM;

	for (size_t i = 0; i < p->samples.count && output_drain(out); i++) {
		const struct sample *s = &p->samples.items[i];
		struct waker_split split =
			splits ? splits[s->stack] : (struct waker_split){ s->stack };
		append_members(&out->pending, p, s);
		if (split.marker) {
			append_waker_identity(&out->pending, p, s);
			append_frames(&out->pending, p, split.waker, &text, locations);
		} else if (s->kind == SAMPLE_OFF_CPU && !s->sample_type) {
			buffer_printf(&out->pending, ",\"waker\":null");
		}
		append_frames(&out->pending, p, split.waiter, &text, locations);
		buffer_append(&out->pending, "\n", 1);
	}
	return 0;
}
