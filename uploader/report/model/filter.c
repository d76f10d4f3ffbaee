#include "uploader/report/model/filter.h"

#include <fnmatch.h>

#include "common/log.h"
#include "uploader/codec/attribute_keys.h"
#include "uploader/profile/trace_links.h"
#include "uploader/profile/wakers.h"
#include "uploader/report/model/top.h"

#define DIGITS "0123456789"
#define SEPARATORS ", \t\r\n"
#define LISTED_MAX 10

bool is_pid_list(const char *text)
{
	return !text[strspn(text, DIGITS SEPARATORS)] && text[strcspn(text, DIGITS)];
}

static bool list_contains(const char *list, uint32_t number)
{
	for (char *end; *(list += strcspn(list, DIGITS)); list = end)
		if (strtoull(list, &end, 10) == number)
			return true;
	return false;
}

static bool name_matches(const char *pattern, const char *name)
{
	return strcasecmp(pattern, name) == 0 ||
	       (strpbrk(pattern, "*?[") && fnmatch(pattern, name, FNM_CASEFOLD) == 0);
}

static bool process_matches(const struct profile *p, const struct process *process,
			    const char *pattern)
{
	const char *executable = profile_get_string(p, process->executable);
	return name_matches(pattern, profile_get_string(p, process->name)) ||
	       name_matches(pattern, executable) || name_matches(pattern, basename(executable)) ||
	       name_matches(pattern, profile_get_string(p, process->service_name));
}

// Matches the last `key_count` or fewer parts of NAMESPACE/POD/CONTAINER, as --by prints them.
static bool kubernetes_path_matches(const struct profile *p, const struct sample *sample,
				    size_t key_count, const char *pattern)
{
	static const char *const keys[] = { KEY_NAMESPACE_NAME, KEY_POD_NAME, KEY_CONTAINER_NAME };
	char parts[1024];
	snprintf(parts, sizeof(parts), "%s", pattern);
	while (key_count--) {
		char *slash = strrchr(parts, '/');
		string_id value = profile_find_attribute(p, sample, keys[key_count]);
		if (!value ||
		    !name_matches(slash ? slash + 1 : parts, profile_get_string(p, value)))
			return false;
		if (!slash)
			return true;
		*slash = 0;
	}
	return false;
}

// Kubernetes formats an ID as "containerd://ID".
static bool container_matches(const struct profile *p, const struct process *process,
			      const char *pattern)
{
	const char *id = basename(pattern);
	return *id &&
	       (strncasecmp(id, profile_get_string(p, process->container_id), strlen(id)) == 0 ||
		strcasecmp(id, profile_get_string(p, process->pod_uid)) == 0);
}

// `pattern` is KEY=VALUE, KEY!=VALUE or KEY. Returns the length of KEY.
static size_t get_key_length(const char *pattern)
{
	size_t length = strcspn(pattern, "=");
	return length - (length && pattern[length] && pattern[length - 1] == '!');
}

// Returns whether the label set has the key of `pattern` with its value, if it has one.
static bool label_matches(const struct profile *p, uint32_t set, const char *pattern)
{
	size_t count, n = get_key_length(pattern);
	const char *separator = strchr(pattern, '=');
	const struct label *labels = profile_get_labels(p, set, &count);
	for (size_t i = 0; i < count; i++) {
		const char *key = profile_get_string(p, labels[i].key);
		if (strncasecmp(key, pattern, n) == 0 && !key[n] &&
		    (!separator ||
		     name_matches(separator + 1, profile_get_string(p, labels[i].value))))
			return true;
	}
	return false;
}

static bool sample_has_label(const struct profile *p, const struct sample *sample,
			     const char *pattern)
{
	return label_matches(p, sample->labels, pattern) ||
	       label_matches(p, p->processes.items[sample->process].resource, pattern);
}

static bool labels_match(const struct profile *p, const struct sample *sample,
			 const struct string_list *values)
{
	vec_foreach(pattern, values) {
		size_t n = get_key_length(*pattern);
		if ((*pattern)[n] == '!') {
			if (sample_has_label(p, sample, *pattern))
				return false;
			continue;
		}
		bool found = false;
		for (size_t j = 0; j < values->count && !found; j++)
			found = strcspn(values->items[j], "=") == n &&
				strncasecmp(*pattern, values->items[j], n) == 0 &&
				sample_has_label(p, sample, values->items[j]);
		if (!found)
			return false;
	}
	return true;
}

// An `id` of 16 digits also matches a span ID.
static bool link_matches(const struct profile *p, uint32_t set, const char *id)
{
	static const uint8_t zeros[8];
	struct trace_link link, requested;
	if (!profile_get_link(p, set, &link) || !trace_id_parse(id, &requested))
		return false;
	return memcmp(link.trace_id, requested.trace_id, sizeof(link.trace_id)) == 0 ||
	       (memcmp(requested.trace_id, zeros, 8) == 0 &&
		memcmp(requested.trace_id + 8, link.span_id, 8) == 0);
}

static bool sample_matches(const struct profile *p, const struct sample *sample, enum filter filter,
			   const char *value)
{
	const struct process *process = &p->processes.items[sample->process];
	switch (filter) {
	case FILTER_PID:
		return list_contains(value, process->pid);
	case FILTER_PROCESS:
		return process_matches(p, process, value);
	case FILTER_THREAD:
		return name_matches(value, profile_get_string(p, sample->thread_name)) ||
		       (is_pid_list(value) && list_contains(value, sample->tid));
	case FILTER_TRACE:
		return link_matches(p, sample->labels, value);
	case FILTER_NAMESPACE:
		return kubernetes_path_matches(p, sample, 1, value);
	case FILTER_POD:
		return kubernetes_path_matches(p, sample, 2, value) ||
		       (process->pod_uid &&
			strcasecmp(value, profile_get_string(p, process->pod_uid)) == 0);
	default:
		return container_matches(p, process, value) ||
		       kubernetes_path_matches(p, sample, 3, value);
	}
}

static int mark_stacks(const struct report *r, enum filter filter,
		       const struct string_list *patterns, bool *selected)
{
	struct profile *p = r->profile;
	bool ignores = filter == FILTER_IGNORE;
	struct call_tree_options options = {
		.detail = ignores ? DETAIL_SOURCE : 0,
		.transform = { .all_frames = true, .full_names = r->transform.full_names },
	};
	_cleanup_(call_tree_deinit) struct call_tree tree = {};
	if (call_tree_build(p, &options, &tree) < 0)
		return -ENOMEM;
	_cleanup_free_ bool *frames =
		call_tree_match_frames(&tree, p, patterns, ignores ? MATCH_PATHS : MATCH_NAMES);
	_cleanup_free_ bool *nodes = calloc(tree.nodes.count, sizeof(bool));
	if (!frames || !nodes)
		return -ENOMEM;

	for (size_t i = 1; i < tree.nodes.count; i++)
		nodes[i] = nodes[tree.nodes.items[i].parent] || frames[tree.nodes.items[i].frame];
	for (size_t i = 0; i < p->samples.count; i++)
		selected[i] = nodes[tree.leaves[i]] != ignores;
	return 0;
}

int filter_mark_samples(const struct report *r, enum filter filter,
			const struct string_list *values, bool *selected)
{
	const struct profile *p = r->profile;
	if (filter >= FILTER_FOCUS)
		return mark_stacks(r, filter, values, selected);
	for (size_t i = 0; i < p->samples.count; i++) {
		const struct sample *sample = &p->samples.items[i];
		if (filter == FILTER_LABEL)
			selected[i] = labels_match(p, sample, values);
		for (size_t j = 0; filter != FILTER_LABEL && j < values->count && !selected[i]; j++)
			selected[i] = sample_matches(p, sample, filter, values->items[j]);
	}
	return 0;
}

static int select_samples(const struct profile *from, const bool *selected, struct profile **ret)
{
	int r = profile_new(ret);
	if (r < 0)
		return r;
	(*ret)->keep_events = from->keep_events;
	(*ret)->keep_script_positions = from->keep_script_positions;
	return profile_merge(*ret, from, selected);
}

int filter_retain_samples(struct report *r, const bool *selected)
{
	_cleanup_(profile_freep) struct profile *filtered = NULL;
	if (select_samples(r->profile, selected, &filtered) < 0)
		return -ENOMEM;
	profile_free(r->profile);
	r->profile = take_ptr(&filtered);
	return 0;
}

static int log_available_values(const struct profile *p, enum side side, const char *by,
				bool *selected)
{
	for (size_t i = 0; i < p->samples.count; i++)
		selected[i] = p->samples.items[i].baseline == side;
	_cleanup_(profile_freep) struct profile *side_profile = NULL;
	if (select_samples(p, selected, &side_profile) < 0)
		return -ENOMEM;

	_cleanup_vec_ struct top top = {};
	struct report summary = { .profile = side_profile, .sort_by_total = 1 };
	grouping_parse(by, &summary.grouping);
	if (top_build(&summary, &top) < 0)
		return -ENOMEM;
	for (size_t i = 0; i < MIN(top.count, LISTED_MAX); i++)
		log_info("  %8.0f  %.200s", top.items[i].self.by_side[side],
			 profile_get_string(side_profile, top.items[i].name));
	if (top.count > LISTED_MAX)
		log_info("  and %zu more, which '--by %s' lists", top.count - LISTED_MAX, by);
	return -ENOENT;
}

static int log_no_match(const struct report *r, enum side side, enum filter filter,
			const struct string_list *values, bool *selected)
{
	static const struct {
		const char *option, *by;
	} filters[FILTER_COUNT] = {
		{ "pid" },
		{ "process" },
		{ "thread" },
		{ "container" },
		{ "pod" },
		{ "namespace" },
		{ "label" },
		{ "trace", "label:" LABEL_TRACE_ID },
		{ "focus", "function" },
		{ "ignore", "function" },
	};
	const char *group_name = filters[filter].by ?: filters[filter].option;
	_cleanup_(buffer_deinit) struct buffer arguments = {};
	for (size_t i = 0; i < values->count; i++)
		buffer_printf(&arguments, " --%s '%s'", filters[filter].option, values->items[i]);
	if (arguments.failed)
		return -ENOMEM;
	log_error("%s sample%s matches%s; available samples by %s:",
		  filter == FILTER_IGNORE ? "every" : "no", side == SIDE_BASE ? " of the base" : "",
		  (char *)arguments.data, group_name);
	return log_available_values(r->profile, side, group_name, selected);
}

int filter_apply(struct report *r, enum filter filter, const struct string_list *values)
{
	const struct profile *p = r->profile;
	if (!values->count || !p->samples.count)
		return 0;
	_cleanup_free_ bool *selected = calloc(p->samples.count, sizeof(bool));
	if (!selected || filter_mark_samples(r, filter, values, selected) < 0)
		return -ENOMEM;

	bool present[SIDE_COUNT] = {}, matched[SIDE_COUNT] = {};
	for (size_t i = 0; i < p->samples.count; i++) {
		present[p->samples.items[i].baseline] = true;
		matched[p->samples.items[i].baseline] |= selected[i];
	}
	// A function that exists on only one side is a valid subject of a comparison.
	bool one_side_is_enough =
		filter >= FILTER_FOCUS && (matched[SIDE_CURRENT] || matched[SIDE_BASE]);
	for (int side = 0; side < SIDE_COUNT; side++)
		if (present[side] && !matched[side] && !one_side_is_enough)
			return log_no_match(r, side, filter, values, selected);
	return filter_retain_samples(r, selected);
}

int filter_check_frame_types(const struct report *r)
{
	uint32_t present = 0;
	for (size_t i = 1; r->transform.types && i < r->profile->locations.count; i++)
		if (r->profile->locations.items[i].type < FRAME_TYPE_COUNT)
			present |= 1U << r->profile->locations.items[i].type;
	if (!present || present & r->transform.types)
		return 0;
	_cleanup_(buffer_deinit) struct buffer names = {};
	frame_types_append_names(present, &names);
	if (names.failed)
		return -ENOMEM;
	log_error("no frame matches --frame-type; available types: %s", (char *)names.data);
	return -ENOENT;
}

int filter_remove_hidden_frames(struct report *r)
{
	if (!frame_transform_hides(&r->transform))
		return 0;
	struct frame_transform transform = r->transform;
	transform.all_frames = true;
	_cleanup_(frame_context_deinit) struct frame_context context = {};
	if (frame_context_init(&context, r->profile, transform.full_names) < 0)
		return -ENOMEM;
	_cleanup_free_ struct transformed_sample *transformed =
		frame_transform_apply(&transform, &context);
	if (!transformed)
		return -ENOMEM;
	for (size_t i = 0; i < r->profile->samples.count; i++)
		r->profile->samples.items[i].stack = profile_join_waker(
			r->profile,
			(struct waker_split){ transformed[i].stack, transformed[i].waker_marker,
					      transformed[i].waker_stack });
	// Copying aggregates the samples that have become equal, and omits the hidden frames.
	return filter_retain_samples(r, NULL);
}

int filter_view(struct report *r, bool is_requested)
{
	const struct profile *p = r->profile;
	const struct view *view = &r->view;
	_cleanup_free_ bool *selected = calloc(p->samples.count + 1, sizeof(bool));
	if (!selected)
		return -ENOMEM;
	unsigned present[SIDE_COUNT];
	for (int side = 0; side < SIDE_COUNT; side++)
		present[side] = r->sides[side].empty_snapshot_kinds;
	for (size_t i = 0; i < p->samples.count; i++) {
		present[p->samples.items[i].baseline] |= 1U << p->samples.items[i].kind;
		selected[i] = view_includes(view, &p->samples.items[i]);
	}
	if (p->incidents[INCIDENT_GO_SAMPLING_OFF] &&
	    view->kinds & (1U << SAMPLE_ALLOC | 1U << SAMPLE_HEAP))
		log_warning("a recorded process " GO_SAMPLING_OFF_ADVICE);
	// A kind that only one side recorded would appear as a change.
	unsigned required = (present[SIDE_CURRENT] | present[SIDE_BASE]) & view->kinds;
	for (int side = 0; is_requested && side < SIDE_COUNT; side++) {
		unsigned missing = required & ~present[side];
		if (!present[side] || (required && !missing))
			continue;
		const struct sample_kind_display *display =
			present[side] & view->kinds
				? &sample_kind_get_descriptor(__builtin_ctz(missing))->display
				: view->display;
		log_error("no sample%s matches --kind %s; 'bobbin %s' records that kind",
			  side == SIDE_BASE ? " of the base" : "", display->option,
			  display->record_command);
		view_log_alternatives(view, present[side]);
		return -ENOENT;
	}
	return (present[SIDE_CURRENT] | present[SIDE_BASE]) & ~view->kinds
		       ? filter_retain_samples(r, selected)
		       : 0;
}
