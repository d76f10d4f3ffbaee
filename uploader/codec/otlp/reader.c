// Reads an OTLP request into a profile. A first pass validates every index, so the second needs no
// checks and an invalid file adds nothing.
#include "common/log.h"
#include "uploader/codec/otlp/dictionary.h"
#include "uploader/codec/otlp/otlp.h"
#include "uploader/codec/otlp/sample_type.h"
#include "uploader/codec/otlp/validate.h"
#include "uploader/codec/otlp/value.h"
#include "uploader/codec/protobuf/unpack.h"
#include "uploader/codec/reader_helpers.h"
#include "uploader/profile/sample_types.h"
#include "uploader/profile/trace_links.h"

struct converted_stack {
	uint32_t stack;
	uint16_t truncated;
	bool is_converted;
};

struct reader {
	struct profile *p;
	const Otlp__ProfilesDictionary *dictionary;
	struct time_range range;
	const char *name;

	// Indexed by the request's indices, so that each entry is converted once.
	index_vec strings, values, label_keys, mappings, functions, locations;
	VEC(struct converted_stack) stacks;
	VEC(struct line) lines;
	label_vec labels;
};

static void reader_deinit(struct reader *r)
{
	vec_deinit(&r->strings);
	vec_deinit(&r->values);
	vec_deinit(&r->label_keys);
	vec_deinit(&r->mappings);
	vec_deinit(&r->functions);
	vec_deinit(&r->locations);
	vec_deinit(&r->stacks);
	vec_deinit(&r->lines);
	vec_deinit(&r->labels);
}

static const char *get_string(const struct reader *r, int32_t index)
{
	return r->dictionary->string_table[index];
}

static const char *get_attribute_key(const struct reader *r, int32_t attribute)
{
	return get_string(r, r->dictionary->attribute_table[attribute]->key_strindex);
}

static uint64_t get_number(const Otlp__AnyValue *value)
{
	bool is_number = value && value->value_case == OTLP__ANY_VALUE__VALUE_INT_VALUE;
	return is_number ? MAX(value->int_value, 0) : 0;
}

static string_id convert_value(struct reader *r, const Otlp__AnyValue *value)
{
	if (value && value->value_case == OTLP__ANY_VALUE__VALUE_STRING_VALUE_STRINDEX)
		return r->strings.items[value->string_value_strindex];
	return otlp_value_to_string(r->p, value);
}

static string_id find_attribute(const struct reader *r, const int32_t *indices, size_t count,
				const char *key)
{
	for (size_t i = 0; i < count; i++)
		if (streq(get_attribute_key(r, indices[i]), key))
			return r->values.items[indices[i]];
	return 0;
}

#define ATTRIBUTE(r, message, key) \
	find_attribute(r, (message)->attribute_indices, (message)->n_attribute_indices, key)

static uint32_t read_mapping(struct reader *r, const Otlp__Mapping *m)
{
	struct mapping mapping = {
		.start = m->memory_start,
		.limit = m->memory_limit,
		.file_off = m->file_offset,
		.path = r->strings.items[m->filename_strindex],
		.gnu_build_id = ATTRIBUTE(r, m, KEY_GNU_BUILD_ID),
		.go_build_id = ATTRIBUTE(r, m, KEY_GO_BUILD_ID),
		.htlhash = ATTRIBUTE(r, m, KEY_HTLHASH),
		.space = ADDRESS_FOREIGN,
	};
	char synthetic_hash[2 * HTLHASH_SIZE + 1];
	if (streq(profile_get_string(r->p, mapping.htlhash),
		  otlp_synthesize_htlhash(r->p, &mapping, synthetic_hash)))
		mapping.htlhash = 0;
	return profile_add_mapping(r->p, &mapping);
}

static uint32_t read_function(struct reader *r, const Otlp__Function *f)
{
	struct function function = {
		.name = r->strings.items[f->name_strindex]
				?: r->strings.items[f->system_name_strindex],
		.system_name = r->strings.items[f->system_name_strindex],
		.file = r->strings.items[f->filename_strindex],
		.start_line = narrow_to_u32(f->start_line),
	};
	return profile_add_function(r->p, &function);
}

static uint32_t get_location_mapping(struct reader *r, const Otlp__Location *location)
{
	string_id path = ATTRIBUTE(r, location, KEY_FILE_PATH);
	if (location->mapping_index || !path)
		return r->mappings.items[location->mapping_index];
	struct mapping mapping = { .limit = INT64_MAX, .path = path, .space = ADDRESS_FOREIGN };
	return profile_add_mapping(r->p, &mapping);
}

// Returns whether `line` is only the name that the writer gives an unsymbolized frame.
static bool is_offset_name(const struct profile *p, const struct line *line, uint32_t mapping,
			   uint64_t address)
{
	const struct function *function = &p->functions.items[line->function];
	return !function->file && !line->line &&
	       streq(profile_get_string(p, function->name),
		     otlp_format_frame_name(p, mapping, address).text);
}

static uint32_t read_location(struct reader *r, const Otlp__Location *location)
{
	r->lines.count = 0;
	for (size_t i = 0; i < location->n_lines; i++) {
		const Otlp__Line *from = location->lines[i];
		struct line line = { r->functions.items[from->function_index],
				     narrow_to_u32(from->line), narrow_to_u32(from->column) };
		if (line.function)
			r->p->failed |= vec_push(&r->lines, line) < 0;
	}
	uint32_t mapping = get_location_mapping(r, location);
	if (r->lines.count == 1 && is_offset_name(r->p, r->lines.items, mapping, location->address))
		r->lines.count = 0;
	const char *type = profile_get_string(r->p, ATTRIBUTE(r, location, KEY_FRAME_TYPE));
	return profile_add_location(r->p, mapping, location->address, frame_type_parse(type),
				    r->lines.items, r->lines.count);
}

// Returns the function name of location `index` if that could be a marker, and otherwise "".
static const char *get_marker_name(const struct reader *r, int32_t index)
{
	const Otlp__Location *location = r->dictionary->location_table[index];
	if (location->n_lines != 1)
		return "";
	int32_t function = location->lines[0]->function_index;
	return get_string(r, r->dictionary->function_table[function]->name_strindex);
}

static const struct converted_stack *get_stack(struct reader *r, int32_t index)
{
	struct converted_stack *stack = &r->stacks.items[index];
	if (stack->is_converted)
		return stack;

	const Otlp__Stack *from = r->dictionary->stack_table[index];
	size_t depth = from->n_location_indices;
	stack->is_converted = true;
	const char *root = depth ? get_marker_name(r, from->location_indices[depth - 1]) : "";
	stack->truncated = parse_truncation_marker(root);
	for (depth -= stack->truncated || streq(root, FUNCTION_NO_STACK); depth--;) {
		int32_t location_index = from->location_indices[depth];
		uint32_t *location = &r->locations.items[location_index];
		*location =
			*location
				?: read_location(r, r->dictionary->location_table[location_index]);
		stack->stack = profile_add_stack(r->p, stack->stack, *location);
	}
	return stack;
}

static int read_dictionary(struct reader *r)
{
	const Otlp__ProfilesDictionary *d = r->dictionary;
	if (vec_fill_zero(&r->strings, d->n_string_table) < 0 ||
	    vec_fill_zero(&r->label_keys, d->n_string_table) < 0 ||
	    vec_fill_zero(&r->values, d->n_attribute_table) < 0 ||
	    vec_fill_zero(&r->mappings, d->n_mapping_table) < 0 ||
	    vec_fill_zero(&r->functions, d->n_function_table) < 0 ||
	    vec_fill_zero(&r->locations, d->n_location_table) < 0 ||
	    vec_fill_zero(&r->stacks, d->n_stack_table) < 0)
		return -ENOMEM;

	for (size_t i = 1; i < d->n_string_table; i++)
		r->strings.items[i] = profile_add_string(r->p, d->string_table[i]);
	for (size_t i = 1; i < d->n_attribute_table; i++)
		r->values.items[i] = convert_value(r, d->attribute_table[i]->value);
	for (size_t i = 1; i < d->n_mapping_table; i++)
		r->mappings.items[i] = read_mapping(r, d->mapping_table[i]);
	for (size_t i = 1; i < d->n_function_table; i++)
		r->functions.items[i] = read_function(r, d->function_table[i]);
	return 0;
}

static uint32_t read_process(struct reader *r, const Otlp__Resource *resource)
{
	struct host host = {};
	struct process process = {};
	string_id program = 0;
	const struct {
		const char *key;
		string_id *value;
	} members[] = {
		{ KEY_HOST_ID, &host.id },
		{ KEY_HOST_NAME, &host.name },
		{ KEY_HOST_ARCH, &host.arch },
		{ KEY_OS_VERSION, &host.kernel_release },
		{ KEY_PROCESS_TITLE, &process.name },
		{ KEY_EXECUTABLE_NAME, &program },
		{ KEY_EXECUTABLE_PATH, &process.executable },
		{ KEY_CGROUP, &process.cgroup },
		{ KEY_SERVICE_NAME, &process.service_name },
		{ KEY_CONTAINER_ID, &process.container_id },
		{ KEY_POD_UID, &process.pod_uid },
	};

	r->labels.count = 0;
	for (size_t i = 0; resource && i < resource->n_attributes; i++) {
		const Otlp__KeyValue *pair = resource->attributes[i];
		const char *key = *pair->key ? pair->key : get_string(r, pair->key_strindex);
		string_id value = convert_value(r, pair->value);
		size_t m = 0;
		while (m < ARRAY_SIZE(members) && !streq(key, members[m].key))
			m++;
		if (m < ARRAY_SIZE(members))
			*members[m].value = value;
		else if (streq(key, KEY_PID))
			process.pid = narrow_to_u32((int64_t)get_number(pair->value));
		else if (*key && value && !streq(key, KEY_OS_TYPE))
			r->p->failed |=
				vec_push(&r->labels, ((struct label){ profile_add_string(r->p, key),
								      value })) < 0;
	}
	process.resource = profile_add_labels(r->p, r->labels.items, r->labels.count);
	process.name = process.name ?: program;
	process.host = profile_add_host(r->p, &host);
	return profile_add_process(r->p, &process);
}

static struct trace_link get_link(const struct reader *r, int32_t index)
{
	struct trace_link link = {};
	const Otlp__Link *from = index ? r->dictionary->link_table[index] : NULL;
	if (from && from->trace_id.len == sizeof(link.trace_id))
		memcpy(link.trace_id, from->trace_id.data, sizeof(link.trace_id));
	if (from && from->span_id.len == sizeof(link.span_id))
		memcpy(link.span_id, from->span_id.data, sizeof(link.span_id));
	return link;
}

static void read_sample_attributes(struct reader *r, const Otlp__Sample *from,
				   struct sample *sample)
{
	r->labels.count = 0;
	for (size_t i = 0; i < from->n_attribute_indices; i++) {
		int32_t index = from->attribute_indices[i];
		const Otlp__KeyValueAndUnit *attribute = r->dictionary->attribute_table[index];
		const char *key = get_attribute_key(r, index);
		if (streq(key, KEY_THREAD_NAME)) {
			sample->thread_name = r->values.items[index];
		} else if (streq(key, KEY_THREAD_ID)) {
			sample->tid = narrow_to_u32((int64_t)get_number(attribute->value));
		} else if (*key) {
			string_id *name = &r->label_keys.items[attribute->key_strindex];
			*name = *name
					?: profile_add_string(r->p, skip_prefix(key, PREFIX_LABEL)
									    ?: key);
			struct label label = { *name, r->values.items[index] };
			r->p->failed |= vec_push(&r->labels, label) < 0;
		}
	}
	struct trace_link link = get_link(r, from->link_index);
	sample->labels = profile_add_linked_labels(r->p, &r->labels, &link);
}

// The interpretation of the values of one Profile.
struct value_format {
	enum sample_kind kind;
	uint8_t sample_type; // of the profile; 0 for one of Bobbin's kinds
	uint64_t scale;	     // of an imported type's values
	bool is_time;	     // values are nanoseconds
	uint64_t period_ns;
};

// Returns the first timestamp of `profile`, or 0.
static uint64_t get_start_time(const Otlp__Profile *profile)
{
	const Otlp__Sample *first = profile->n_samples ? profile->samples[0] : NULL;
	return first && first->n_timestamps_unix_nano ? first->timestamps_unix_nano[0] : 0;
}

static int import_value_format(struct reader *r, const char *name, const char *unit,
			       struct value_format *ret)
{
	int type = profile_import_sample_type(r->p, profile_add_string(r->p, name),
					      profile_add_string(r->p, unit), r->name);
	if (type < 0)
		return type;
	*ret = (struct value_format){ .sample_type = type, .scale = parse_time_unit(unit) ?: 1 };
	r->p->default_sample_type =
		r->p->default_sample_type ?: r->p->sample_types.items[type].name;
	return 0;
}

static int detect_value_format(struct reader *r, const Otlp__Profile *profile,
			       struct value_format *ret)
{
	const Otlp__ValueType *type = profile->sample_type, *period = profile->period_type;
	const char *name = type ? get_string(r, type->type_strindex) : "";
	const char *unit = type ? get_string(r, type->unit_strindex) : "";
	const char *period_name = period ? get_string(r, period->type_strindex) : "";
	*ret = (struct value_format){ .is_time = streq(unit, "nanoseconds") };
	if (period && streq(get_string(r, period->unit_strindex), "nanoseconds"))
		ret->period_ns = MAX(profile->period, 0);

	for (; ret->kind < SAMPLE_KIND_COUNT; ret->kind++) {
		const struct sample_kind_descriptor *descriptor =
			sample_kind_get_descriptor(ret->kind);
		// A wall-clock profile also has "samples", but another period type.
		if (sample_kind_is_periodic(ret->kind) && !ret->is_time && *period_name &&
		    !streq(period_name, descriptor->value_name))
			continue;
		// Memory profiles without timestamps, such as Go's, keep their own types.
		if (sample_kind_has_bytes(ret->kind) && !get_start_time(profile))
			continue;
		if (streq(name, descriptor->otlp_type) &&
		    streq(unit, otlp_get_sample_unit(ret->kind)))
			return 0;
		// Other writers store periodic samples as nanoseconds, under pprof's type name.
		if (sample_kind_is_periodic(ret->kind) && ret->is_time &&
		    streq(name, descriptor->value_name))
			return 0;
	}
	return import_value_format(r, name, unit, ret);
}

// Sets `count` and `value` of `sample` from `value`.
static void set_sample_values(const struct profile *p, const struct value_format *format,
			      int64_t value, bool timed, struct sample *sample)
{
	uint64_t amount = MAX(value, 0);
	if (format->sample_type) {
		sample_set_imported_value(p, sample, format->sample_type, amount * format->scale);
		return;
	}
	if (!format->is_time && !sample_kind_has_bytes(format->kind)) {
		sample->count = amount;
		sample->value = amount * format->period_ns;
		return;
	}
	bool is_periodic = sample_kind_is_periodic(format->kind) && format->period_ns && !timed;
	sample->count = is_periodic ? howmany(amount, format->period_ns) : timed || amount;
	sample->value = amount;
}

// `counts` is the same sample in the Profile of object counts, or NULL.
static void read_sample(struct reader *r, const Otlp__Sample *from, const Otlp__Sample *counts,
			const struct value_format *format, uint32_t process, bool window_in_range)
{
	const struct converted_stack *stack = get_stack(r, from->stack_index);
	struct sample sample = { .stack = stack->stack,
				 .process = process,
				 .kind = format->kind,
				 .truncated = stack->truncated };
	read_sample_attributes(r, from, &sample);

	bool timed = from->n_timestamps_unix_nano;
	for (size_t i = 0; i < MAX(from->n_values, from->n_timestamps_unix_nano); i++) {
		uint64_t time = timed ? from->timestamps_unix_nano[i] : 0;
		set_sample_values(r->p, format, from->n_values ? from->values[i] : 1, timed,
				  &sample);
		if (counts && i < counts->n_values && counts->values[i] > 0)
			sample.count = counts->values[i];
		struct event event = { time, sample.value };
		if (!sample.count ||
		    !(timed ? event_clip(&event, format->kind, &r->range) : window_in_range))
			continue;
		sample.value = event.value;
		event.sample = profile_add_sample(r->p, &sample);
		event.extra_count = sample.count - 1;
		if (timed && sample.count <= UINT32_MAX && r->p->keep_events)
			r->p->failed |= vec_push(&r->p->events, event) < 0;
	}
}

static void read_losses(struct reader *r, const Otlp__Profile *profile)
{
	for (size_t i = 0; i < profile->n_attribute_indices; i++) {
		int32_t index = profile->attribute_indices[i];
		const char *reason = skip_prefix(get_attribute_key(r, index), PREFIX_LOST);
		for (unsigned loss = 0; reason && loss < LOSS_COUNT; loss++)
			if (streq(reason, loss_name(loss)))
				r->p->lost[loss] +=
					get_number(r->dictionary->attribute_table[index]->value);
	}
}

static void read_profile(struct reader *r, const Otlp__Profile *profile,
			 const Otlp__Profile *counts, const struct value_format *format,
			 uint32_t process, bool is_superseded)
{
	uint64_t start = MAX(profile->time_unix_nano, r->range.since_unix_ns);
	uint64_t end = MIN(profile->time_unix_nano + profile->duration_nano,
			   r->range.until_unix_ns ?: UINT64_MAX);
	bool in_range = start < end || time_range_contains(&r->range, profile->time_unix_nano);
	if (in_range) {
		if (start && start <= end)
			profile_extend_time_range(r->p, start, end);
		read_losses(r, profile);
	}
	r->p->period_ns = r->p->period_ns ?: format->period_ns;
	for (size_t i = 0; i < profile->n_samples && !is_superseded; i++)
		read_sample(r, profile->samples[i], counts ? counts->samples[i] : NULL, format,
			    process, in_range);
}

static bool has_type(struct reader *r, const Otlp__Profile *profile, const char *name)
{
	return profile->sample_type &&
	       streq(get_string(r, profile->sample_type->type_strindex), name);
}

// Returns the object counts of the Profile at `index`, which the writer puts after it, or NULL.
static const Otlp__Profile *find_counts(struct reader *r, const Otlp__ScopeProfiles *scope,
					size_t index, enum sample_kind kind)
{
	const struct sample_kind_descriptor *descriptor = sample_kind_get_descriptor(kind);
	if (!descriptor->exports_counts || index + 1 == scope->n_profiles)
		return NULL;
	const Otlp__Profile *values = scope->profiles[index], *next = scope->profiles[index + 1];
	if (!has_type(r, next, descriptor->count_type) || next->n_samples != values->n_samples)
		return NULL;
	for (size_t i = 0; i < next->n_samples; i++)
		if (next->samples[i]->stack_index != values->samples[i]->stack_index)
			return NULL;
	return next;
}

// Returns the time of the last snapshot of `kind` in the range, or 0.
static uint64_t find_last_snapshot(struct reader *r, const Otlp__ScopeProfiles *scope,
				   enum sample_kind kind)
{
	uint64_t last_unix_ns = 0;
	for (size_t i = 0; i < scope->n_profiles; i++) {
		uint64_t time_unix_ns = get_start_time(scope->profiles[i]);
		if (has_type(r, scope->profiles[i], sample_kind_get_descriptor(kind)->otlp_type) &&
		    time_range_contains(&r->range, time_unix_ns))
			last_unix_ns = MAX(last_unix_ns, time_unix_ns);
	}
	return last_unix_ns;
}

static int read_scope(struct reader *r, const Otlp__ScopeProfiles *scope, uint32_t process)
{
	// A resource without a PID can combine processes whose snapshots have different times.
	bool is_one_process = r->p->processes.items[process].pid;
	uint64_t last_snapshots[SAMPLE_KIND_COUNT] = {};
	for (unsigned kind = 0; kind < SAMPLE_KIND_COUNT; kind++)
		if (r->p->keep_last_snapshots && is_one_process && sample_kind_is_snapshot(kind))
			last_snapshots[kind] = find_last_snapshot(r, scope, kind);

	for (size_t i = 0; i < scope->n_profiles; i++) {
		const Otlp__Profile *profile = scope->profiles[i];
		struct value_format format;
		int error = detect_value_format(r, profile, &format);
		if (error < 0)
			return error;
		const Otlp__Profile *counts = find_counts(r, scope, i, format.kind);
		read_profile(r, profile, counts, &format, process,
			     get_start_time(profile) < last_snapshots[format.kind]);
		i += counts != NULL;
	}
	return 0;
}

static int read_request(struct reader *r, const Otlp__ExportProfilesServiceRequest *request)
{
	if (read_dictionary(r) < 0)
		return -ENOMEM;
	int error = 0;
	for (size_t i = 0; i < request->n_resource_profiles; i++) {
		const Otlp__ResourceProfiles *resource = request->resource_profiles[i];
		uint32_t process = read_process(r, resource->resource);
		for (size_t s = 0; s < resource->n_scope_profiles && error == 0; s++)
			error = read_scope(r, resource->scope_profiles[s], process);
	}
	return r->p->failed ? -ENOMEM : error;
}

// A pprof file can also parse as a request, but the resulting dictionary has no string table.
static bool is_request(const Otlp__ExportProfilesServiceRequest *request)
{
	return request->dictionary && request->dictionary->n_string_table &&
	       !*request->dictionary->string_table[0];
}

int otlp_read(struct profile *p, const void *bytes, size_t size, const struct time_range *range,
	      const char *name)
{
	_cleanup_(unpack_arena_deinit) struct unpack_arena arena = {};
	Otlp__ExportProfilesServiceRequest *request;
	int error = unpack_message(&arena, &otlp__export_profiles_service_request__descriptor,
				   bytes, size, &request);
	if (error == -EFBIG)
		return log_errno(-ENOMEM, "cannot read %s as OTLP", name);
	if (error < 0 || !is_request(request))
		return -EMEDIUMTYPE;

	const char *problem = otlp_validate_request(request);
	if (problem) {
		log_error("%s is damaged, or older than OTLP 1.10: %s", name, problem);
		return -EBADMSG;
	}

	_cleanup_(reader_deinit) struct reader r = { p, request->dictionary };
	if (range)
		r.range = *range;
	r.name = name;
	error = read_request(&r, request);
	return error == -ENOMEM ? log_errno(error, "cannot read %s", name) : error;
}
