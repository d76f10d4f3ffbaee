#include "uploader/codec/otlp/writer.h"

#include <ctype.h>

#include "uploader/codec/attribute_keys.h"
#include "uploader/codec/otlp/sample_type.h"
#include "uploader/codec/protobuf/wire.h"
#include "uploader/codec/schema/otlp.pb-c.h"
#include "uploader/profile/sample_types.h"

#define TYPE_NAME_MAX 128

#define PREFETCH_DISTANCE 16	  // points
#define SAMPLES_PER_PROFILE 16000 // Pyroscope's default limit

// Upper bounds on the encoded size of each element, excluding attributes and dictionary entries.
enum {
	REQUEST_COST = 16,
	RESOURCE_COST = 64,
	GROUP_COST = 80 + 5 * (LOSS_COUNT + 1),
	ROW_COST = 12,
	LINK_COST = 6,
	TIME_COST = 8,
	VALUE_COST = 10,
};

// Field numbers, from otlp.proto.
enum {
	REQUEST_RESOURCES = 1,
	REQUEST_DICTIONARY = 2,
	RESOURCE_RESOURCE = 1,
	RESOURCE_SCOPES = 2,
	SCOPE_SCOPE = 1,
	SCOPE_PROFILES = 2,
	PROFILE_SAMPLES = 2,
	SAMPLE_STACK = 1,
	SAMPLE_ATTRIBUTES = 2,
	SAMPLE_LINK = 3,
	SAMPLE_VALUES = 4,
	SAMPLE_TIMES = 5,
};

// A linked list in insertion order, through the `next` members of a vector's items. Item 0 of each
// vector is unused.
struct list {
	uint32_t first, last;
};

#define list_append(list, vector, index)                                                   \
	(*((list)->last ? &(vector)->items[(list)->last].next : &(list)->first) = (index), \
	 (list)->last = (index))

struct point_node {
	const struct otlp_point *point;
	uint32_t next, group;
};

// The encoded attributes and trace link for a sample's thread and labels.
struct context {
	uint32_t attributes; // an id of `attribute_lists`
	uint32_t link;
};

// Encoded as one Sample.
struct row {
	struct row_key {
		uint32_t group, stack;
		struct context context;
		uint32_t node; // in a weighted group, the row's only point; otherwise 0
	} key;
	struct list nodes;
	uint32_t point_count, next;
};

// The key shared by the points of one Profile.
struct group_key {
	uint64_t period;
	uint64_t snapshot_unix_ns; // keeps snapshots apart, which must not be summed
	uint32_t resource, span;
	uint16_t kind, sample_type;
	uint16_t timed;
	// Each timestamp has a count or a size. Pyroscope accepts only one such value in a Sample.
	uint16_t weighted;
};

struct group {
	struct group_key key;
	uint64_t earliest_ns, latest_ns;
	struct list rows;
	uint32_t next, row_count, point_count;
	bool is_secondary; // An earlier group has the same resource, span and kind.
	bool has_counts;   // instead of values; set only while the second Profile is written
	int32_t type, unit, period_type, period_unit;
	int32_t count_type, count_unit; // of the second Profile, or 0
	int32_t attributes[LOSS_COUNT + 1];
	uint32_t attribute_count;
};

// The part of a window that this request covers.
struct span {
	const struct otlp_window *window;
	size_t first, end; // indices of points
	uint64_t start_unix_ns, end_unix_ns;
};

struct otlp_writer {
	const struct otlp_options *options;
	struct otlp_dictionary dictionary;
	size_t limit, cost; // `cost` excludes the dictionary
	bool full, failed;

	struct interner resource_ids, group_ids, row_ids, thread_ids;
	struct interner attribute_lists;
	index_vec process_resources;	  // by the profile's process index: resource ID + 1
	VEC(struct context) contexts;	  // by `thread_ids`
	index_vec first_rows, other_rows; // by the request's stack index, and by `row_ids`
	VEC(struct list) resources;	  // lists of groups
	VEC(struct span) spans;
	VEC(struct group) groups;
	VEC(struct row) rows;
	VEC(struct point_node) nodes;
	struct buffer scratch;
};

int otlp_writer_new(const struct otlp_options *options, struct otlp_writer **ret)
{
	*ret = calloc(1, sizeof(**ret));
	if (!*ret)
		return -ENOMEM;
	(*ret)->options = options;
	return 0;
}

void otlp_writer_release_memory(struct otlp_writer *w)
{
	otlp_dictionary_deinit(&w->dictionary);
	interner_deinit(&w->resource_ids);
	interner_deinit(&w->group_ids);
	interner_deinit(&w->row_ids);
	interner_deinit(&w->thread_ids);
	interner_deinit(&w->attribute_lists);
	vec_deinit(&w->process_resources);
	vec_deinit(&w->contexts);
	vec_deinit(&w->first_rows);
	vec_deinit(&w->other_rows);
	vec_deinit(&w->resources);
	vec_deinit(&w->spans);
	vec_deinit(&w->groups);
	vec_deinit(&w->rows);
	vec_deinit(&w->nodes);
	buffer_deinit(&w->scratch);
	*w = (struct otlp_writer){ w->options };
}

void otlp_writer_free(struct otlp_writer *w)
{
	if (w)
		otlp_writer_release_memory(w);
	free(w);
}

void otlp_writer_start(struct otlp_writer *w, const struct profile *p, size_t limit)
{
	w->limit = limit;
	w->cost = REQUEST_COST;
	w->full = false;
	interner_clear(&w->resource_ids);
	interner_clear(&w->group_ids);
	interner_clear(&w->row_ids);
	interner_clear(&w->thread_ids);
	interner_clear(&w->attribute_lists);
	w->contexts.count = w->resources.count = w->spans.count = 0;
	w->first_rows.count = w->other_rows.count = 0;
	w->failed = otlp_dictionary_start(&w->dictionary, p, &w->options->dialect) < 0 ||
		    vec_fill_zero(&w->process_resources, p->processes.count) < 0 ||
		    vec_fill_zero(&w->groups, 1) < 0 || vec_fill_zero(&w->rows, 1) < 0 ||
		    vec_fill_zero(&w->nodes, 1) < 0;
}

// Returns whether `key` is new. After an allocation failure it returns false and ID 0.
static bool intern(struct otlp_writer *w, struct interner *t, const void *key, size_t size,
		   uint32_t *ret_id)
{
	int r = w->failed ? -ENOMEM : interner_add(t, key, size, ret_id);
	if (r < 0) {
		w->failed = true;
		*ret_id = 0;
	}
	return r > 0;
}

static uint32_t get_resource(struct otlp_writer *w, uint32_t process)
{
	uint32_t id, *cached = &w->process_resources.items[process];
	if (*cached)
		return *cached - 1;

	w->scratch.size = 0;
	otlp_write_resource(w->options, w->dictionary.profile, process, &w->scratch);
	if (intern(w, &w->resource_ids, w->scratch.data, w->scratch.size, &id)) {
		w->failed |= vec_push(&w->resources, (struct list){}) < 0;
		w->cost += RESOURCE_COST + w->scratch.size;
	}
	*cached = id + 1;
	return id;
}

static struct context get_context(struct otlp_writer *w, const struct sample *sample)
{
	uint32_t key[] = { sample->thread_name, sample->labels, w->options->ids ? sample->tid : 0 };
	uint32_t thread;
	if (intern(w, &w->thread_ids, key, sizeof(key), &thread)) {
		w->scratch.size = 0;
		otlp_write_sample_attributes(w->options, &w->dictionary, sample, &w->scratch);
		struct context context = {};
		intern(w, &w->attribute_lists, w->scratch.data, w->scratch.size,
		       &context.attributes);
		struct trace_link link;
		if (w->options->dialect.links != LINKS_AS_SPAN_ATTRIBUTE &&
		    profile_get_link(w->dictionary.profile, sample->labels, &link))
			context.link = otlp_dictionary_add_link(&w->dictionary, &link);
		w->failed |= vec_push(&w->contexts, context) < 0;
	}
	return w->failed ? (struct context){} : w->contexts.items[thread];
}

static void add_number(struct otlp_dictionary *d, struct group *group, const char *prefix,
		       const char *name, int64_t value)
{
	if (!value)
		return;
	char key[64];
	snprintf(key, sizeof(key), "%s%s", prefix, name);
	group->attributes[group->attribute_count++] =
		(int32_t)otlp_dictionary_add_number(d, otlp_dictionary_add_string(d, key), value);
}

// Receivers use a type's name and unit in a metric name, where '-' and ':' are not allowed.
static int32_t add_type_name(struct otlp_dictionary *d, const char *name)
{
	char text[TYPE_NAME_MAX];
	snprintf(text, sizeof(text), "%s", name);
	for (char *c = text; *c; c++)
		*c = isalnum((unsigned char)*c) ? *c : '_';
	return (int32_t)otlp_dictionary_add_string(d, text);
}

// Losses and the time shift are Profile attributes, from which no receiver creates series.
static struct group make_group(struct otlp_writer *w, const struct group_key *key,
			       const struct otlp_window *window, bool has_losses)
{
	struct otlp_dictionary *d = &w->dictionary;
	const struct sample_kind_descriptor *descriptor = sample_kind_get_descriptor(key->kind);
	struct group group = { *key, .earliest_ns = UINT64_MAX };
	// Parca cannot list its profile types once it has stored an empty period type.
	group.type = group.period_type =
		key->sample_type
			? add_type_name(d, sample_type_get_name(d->profile, key->sample_type))
			: (int32_t)otlp_dictionary_add_string(d, descriptor->otlp_type);
	group.unit = group.period_unit = add_type_name(
		d, key->sample_type ? sample_type_get_unit(d->profile, key->sample_type)
				    : otlp_get_sample_unit(key->kind));
	if (sample_kind_is_periodic(key->kind)) {
		group.period_type = (int32_t)otlp_dictionary_add_string(d, descriptor->value_name);
		group.period_unit = (int32_t)otlp_dictionary_add_string(d, "nanoseconds");
	}
	if (descriptor->exports_counts) {
		group.count_type = add_type_name(d, descriptor->count_type);
		group.count_unit = add_type_name(d, "count");
	}
	for (unsigned i = 0; has_losses && i < LOSS_COUNT; i++)
		add_number(d, &group, PREFIX_LOST, loss_name(i),
			   (int64_t)MIN(window->lost[i], INT64_MAX));
	uint64_t shifted_ns = otlp_shift_time(&w->options->shift, window->start_unix_ns);
	add_number(d, &group, "", KEY_SHIFT, (int64_t)(shifted_ns - window->start_unix_ns));
	return group;
}

// Pyroscope recognizes off-CPU samples by a period of 0, and refuses any other type without one.
static uint64_t get_period(const struct otlp_point *point)
{
	if (sample_kind_is_periodic(point->kind))
		return MIN(point->value / point->count, INT64_MAX);
	return !sample_kind_is_interval(point->kind);
}

static uint32_t get_group(struct otlp_writer *w, const struct otlp_window *window,
			  const struct otlp_point *point, uint32_t process)
{
	uint8_t sample_type = w->dictionary.profile->samples.items[point->sample].sample_type;
	bool timed = point->time_unix_ns && !w->options->dialect.totals_only;
	struct group_key key = {
		.period = sample_type ? 1 : get_period(point),
		.snapshot_unix_ns = sample_kind_is_snapshot(point->kind) ? point->time_unix_ns : 0,
		.resource = get_resource(w, process),
		.span = w->spans.count,
		.kind = point->kind,
		.sample_type = sample_type,
		.timed = timed,
		.weighted = timed && !sample_kind_is_interval(point->kind) &&
			    (point->count != 1 || sample_kind_is_measured_by_value(point->kind)),
	};

	uint32_t id;
	if (intern(w, &w->group_ids, &key, sizeof(key), &id)) {
		w->failed |= vec_push(&w->groups,
				      make_group(w, &key, window, point == window->points)) < 0;
		w->cost += GROUP_COST;
	}
	return id + 1;
}

// Returns the slot that holds the index of the row with `key`, which is 0 for a new row. Most
// stacks occur in only one row, so a stack's first row is found without hashing.
static uint32_t *find_row_slot(struct otlp_writer *w, const struct row_key *key)
{
	while (!w->failed && w->first_rows.count <= key->stack)
		w->failed = vec_push(&w->first_rows, 0) < 0;
	if (w->failed)
		return NULL;
	uint32_t id, *first = &w->first_rows.items[key->stack];
	if (!*first || memcmp(&w->rows.items[*first].key, key, sizeof(*key)) == 0)
		return first;
	if (intern(w, &w->row_ids, key, sizeof(*key), &id))
		w->failed = vec_push(&w->other_rows, 0) < 0;
	return w->failed ? NULL : &w->other_rows.items[id];
}

static uint32_t get_row(struct otlp_writer *w, uint32_t group, const struct sample *sample)
{
	struct row_key key = { group };
	key.stack = otlp_dictionary_add_stack(&w->dictionary, sample->stack, sample->truncated);
	key.context = get_context(w, sample);
	if (!w->failed && w->groups.items[group].key.weighted)
		key.node = w->nodes.count;
	uint32_t *slot = find_row_slot(w, &key);
	if (slot && !*slot) {
		*slot = w->rows.count;
		w->failed = vec_push(&w->rows, (struct row){ key }) < 0;
		w->cost += ROW_COST + wire_varint_size(key.stack) +
			   (key.context.link ? LINK_COST : 0) +
			   interner_key_size(&w->attribute_lists, key.context.attributes);
	}
	return slot ? *slot : 0;
}

// Called only once the point is known to fit in the request.
static void link_point(struct otlp_writer *w, const struct otlp_point *point, uint32_t group_index,
		       uint32_t row_index)
{
	struct group *group = &w->groups.items[group_index];
	struct row *row = &w->rows.items[row_index];
	if (!group->point_count++) {
		struct list *groups = &w->resources.items[group->key.resource];
		const struct group_key *previous = &w->groups.items[groups->last].key;
		group->is_secondary = groups->last && previous->span == group->key.span &&
				      previous->kind == group->key.kind;
		list_append(groups, &w->groups, group_index);
	}
	if (!row->point_count++) {
		list_append(&group->rows, &w->rows, row_index);
		group->row_count++;
	}
	w->nodes.items[w->nodes.count - 1].group = group_index;
	list_append(&row->nodes, &w->nodes, w->nodes.count - 1);
	group->earliest_ns = MIN(group->earliest_ns, point->time_unix_ns);
	group->latest_ns = MAX(group->latest_ns, point->time_unix_ns);
}

static bool has_values(const struct group_key *key)
{
	return !key->timed || key->weighted || sample_kind_is_interval(key->kind);
}

static bool add_point(struct otlp_writer *w, const struct otlp_window *window,
		      const struct otlp_point *point)
{
	const struct sample *sample = &w->dictionary.profile->samples.items[point->sample];
	struct otlp_dictionary_mark mark = otlp_dictionary_get_mark(&w->dictionary);
	size_t previous_cost = w->cost;
	uint32_t group = get_group(w, window, point, sample->process);
	uint32_t row = get_row(w, group, sample);
	w->failed |= vec_push(&w->nodes, (struct point_node){ point }) < 0;
	if (w->failed)
		return false;

	w->cost += TIME_COST + (has_values(&w->groups.items[group].key) ? VALUE_COST : 0);
	if (w->groups.items[group].count_type)
		w->cost += w->cost - previous_cost;
	bool is_too_large =
		w->cost + otlp_dictionary_get_size(&w->dictionary) > w->limit ||
		w->rows.count - 1 > (w->options->dialect.max_request_samples ?: SIZE_MAX);
	w->full = w->nodes.count > 2 && is_too_large;
	if (w->full)
		otlp_dictionary_roll_back(&w->dictionary, &mark);
	else
		link_point(w, point, group, row);
	return !w->full;
}

// Returns whether point `i` follows a point of the same kind.
static bool is_within_kind(const struct otlp_window *window, size_t i)
{
	return i > 0 && i < window->point_count &&
	       window->points[i - 1].kind == window->points[i].kind;
}

// Returns the time at which `window` is split before point `i`, or `fallback` unless the split is
// between timestamped points of one kind.
static uint64_t get_split_time(const struct otlp_window *window, size_t i, uint64_t fallback)
{
	return is_within_kind(window, i) ? window->points[i].time_unix_ns ?: fallback : fallback;
}

// Reaching a point's leaf symbol takes a chain of dependent cache misses. Each level is prefetched
// some points after the previous level, when that has been loaded.
__attribute__((always_inline)) static inline void prefetch_point(const struct otlp_dictionary *d,
								 const struct otlp_point *point)
{
	const struct profile *p = d->profile;
	const struct sample *samples = p->samples.items;
	uint32_t stack = samples[point[PREFETCH_DISTANCE].sample].stack;
	__builtin_prefetch(&p->stacks.items[stack]);
	__builtin_prefetch(&d->stacks.items[stack]);

	struct stack leaf = p->stacks.items[samples[point[PREFETCH_DISTANCE / 2].sample].stack];
	__builtin_prefetch(&p->stacks.items[leaf.caller]);
	__builtin_prefetch(&d->stacks.items[leaf.caller]);
	__builtin_prefetch(&p->locations.items[leaf.location]);
	__builtin_prefetch(&d->locations.items[leaf.location]);

	leaf = p->stacks.items[samples[point[PREFETCH_DISTANCE / 4].sample].stack];
	uint32_t caller = p->stacks.items[leaf.caller].location;
	__builtin_prefetch(&p->lines.items[p->locations.items[leaf.location].first_line]);
	__builtin_prefetch(&p->locations.items[caller]);
	__builtin_prefetch(&d->locations.items[caller]);
}

size_t otlp_writer_add(struct otlp_writer *w, const struct otlp_window *window, size_t first,
		       size_t end)
{
	size_t i = first;
	for (; i < end && !w->full && !w->failed; i++) {
		if (end - i > PREFETCH_DISTANCE)
			prefetch_point(&w->dictionary, &window->points[i]);
		if (!add_point(w, window, &window->points[i]))
			break;
	}
	struct span span = { window, first, i, get_split_time(window, first, window->start_unix_ns),
			     get_split_time(window, i, window->end_unix_ns) };
	w->failed |= vec_push(&w->spans, span) < 0;
	return i - first;
}

#define foreach_point_node(node, w, row)                                              \
	for (const struct point_node *(node) = &(w)->nodes.items[(row)->nodes.first]; \
	     (node)->point; (node) = &(w)->nodes.items[(node)->next])

static void write_values(const struct otlp_writer *w, const struct group *group,
			 const struct row *row, struct buffer *out)
{
	const struct group_key *key = &group->key;
	bool has_counts = group->has_counts || !sample_kind_is_measured_by_value(key->kind);
	size_t start = wire_begin(out, SAMPLE_VALUES);
	uint64_t total = 0;
	foreach_point_node(node, w, row)
	{
		const struct otlp_point *point = node->point;
		uint64_t value = has_counts ? point->count : point->value;
		value = MIN(value, INT64_MAX);
		total = MIN(total + value, INT64_MAX);
		if (key->timed)
			buffer_uleb(out, value);
	}
	if (!key->timed)
		buffer_uleb(out, total);
	wire_end(out, start);
}

static void write_sample(const struct otlp_writer *w, const struct group *group,
			 const struct row *row, struct buffer *out)
{
	size_t start = wire_begin(out, PROFILE_SAMPLES);
	wire_put_varint(out, SAMPLE_STACK, row->key.stack);
	size_t size = interner_key_size(&w->attribute_lists, row->key.context.attributes);
	if (size)
		wire_put_bytes(out, SAMPLE_ATTRIBUTES,
			       interner_key(&w->attribute_lists, row->key.context.attributes),
			       size);
	wire_put_varint(out, SAMPLE_LINK, row->key.context.link);
	if (has_values(&group->key))
		write_values(w, group, row, out);
	if (group->key.timed) {
		wire_put_header(out, SAMPLE_TIMES, sizeof(uint64_t) * row->point_count);
		foreach_point_node(node, w, row) buffer_le(
			out, otlp_shift_time(&w->options->shift, node->point->time_unix_ns), 8);
	}
	wire_end(out, start);
}

// Returns the index in its window of the first point of `row`.
static size_t get_first_point_index(const struct otlp_writer *w, const struct span *span,
				    uint32_t row)
{
	return w->nodes.items[w->rows.items[row].nodes.first].point - span->window->points;
}

// Returns the nanoseconds that make the start time of a Profile without timestamps unique. They
// depend on where its span ends, so only a resent Profile with the same points counts as a
// duplicate.
static uint64_t get_start_offset_ns(const struct otlp_writer *w, const struct span *span,
				    uint32_t first_row)
{
	bool is_split = is_within_kind(span->window, span->first) ||
			is_within_kind(span->window, span->end);
	return span->window->start_offset_ns + get_first_point_index(w, span, first_row) +
	       (is_split ? span->end : 0);
}

// Returns the start time of a Profile with timestamps, which must not precede it. That is the start
// of its span, unless another Profile may have that time too.
static uint64_t get_timed_start_ns(const struct otlp_writer *w, const struct group *group,
				   uint32_t first_row)
{
	const struct span *span = &w->spans.items[group->key.span];
	const struct otlp_window *window = span->window;
	bool repeats_time = is_within_kind(window, span->first) &&
			    window->points[span->first - 1].time_unix_ns >= span->start_unix_ns;
	if (!group->is_secondary && first_row == group->rows.first && !repeats_time &&
	    span->start_unix_ns <= group->earliest_ns)
		return span->start_unix_ns;
	return group->earliest_ns -
	       MIN(get_first_point_index(w, span, first_row), group->earliest_ns);
}

static void set_time_range(const struct otlp_writer *w, const struct group *group,
			   uint32_t first_row, Otlp__Profile *profile)
{
	const struct otlp_time_shift *shift = &w->options->shift;
	const struct span *span = &w->spans.items[group->key.span];
	uint64_t start_ns = otlp_shift_time(shift, span->start_unix_ns), end_ns = span->end_unix_ns;
	if (group->key.timed) {
		start_ns = otlp_shift_time(shift, get_timed_start_ns(w, group, first_row));
		end_ns = MAX(end_ns, group->latest_ns + 1);
	} else if (start_ns) {
		if (group->key.snapshot_unix_ns)
			start_ns = otlp_shift_time(shift, group->key.snapshot_unix_ns);
		start_ns += get_start_offset_ns(w, span, first_row);
	}
	// Parca files a Profile without a duration under another type.
	profile->time_unix_nano = start_ns;
	profile->duration_nano =
		MAX(otlp_shift_time(shift, end_ns), start_ns + !!start_ns) - start_ns;
}

static void write_profile_header(const struct otlp_writer *w, const struct group *group,
				 uint32_t first_row, struct buffer *out)
{
	Otlp__ValueType type = OTLP__VALUE_TYPE__INIT, period_type = OTLP__VALUE_TYPE__INIT;
	type.type_strindex = group->type;
	type.unit_strindex = group->unit;
	period_type.type_strindex = group->period_type;
	period_type.unit_strindex = group->period_unit;

	Otlp__Profile profile = OTLP__PROFILE__INIT;
	profile.sample_type = &type;
	profile.period_type = &period_type;
	profile.period = (int64_t)group->key.period;
	set_time_range(w, group, first_row, &profile);
	profile.attribute_indices = (int32_t *)group->attributes;
	profile.n_attribute_indices = first_row == group->rows.first ? group->attribute_count : 0;
	wire_pack(out, &profile.base);
}

// Writes the Profile that starts at `row`, and returns the row after it.
static uint32_t write_profile(const struct otlp_writer *w, const struct group *group, uint32_t row,
			      struct buffer *out)
{
	size_t start = wire_begin(out, SCOPE_PROFILES);
	write_profile_header(w, group, row, out);
	for (size_t n = 0; row && n < SAMPLES_PER_PROFILE; n++) {
		write_sample(w, group, &w->rows.items[row], out);
		row = w->rows.items[row].next;
	}
	wire_end(out, start);
	return row;
}

static void write_profiles(const struct otlp_writer *w, const struct group *group,
			   struct buffer *out)
{
	struct group counts = *group;
	counts.has_counts = true;
	counts.type = counts.period_type = group->count_type;
	counts.unit = counts.period_unit = group->count_unit;
	counts.attribute_count = 0;
	for (uint32_t row = group->rows.first, next; row; row = next) {
		next = write_profile(w, group, row, out);
		if (group->count_type)
			write_profile(w, &counts, row, out);
	}
}

static void write_resource(const struct otlp_writer *w, uint32_t id, struct buffer *out)
{
	size_t resource_start = wire_begin(out, REQUEST_RESOURCES);
	wire_put_bytes(out, RESOURCE_RESOURCE, interner_key(&w->resource_ids, id),
		       interner_key_size(&w->resource_ids, id));

	size_t scope_start = wire_begin(out, RESOURCE_SCOPES);
	Otlp__InstrumentationScope scope = OTLP__INSTRUMENTATION_SCOPE__INIT;
	scope.name = "bobbin";
	scope.version = BOBBIN_VERSION;
	wire_put_message(out, SCOPE_SCOPE, &scope.base);
	for (uint32_t i = w->resources.items[id].first; i; i = w->groups.items[i].next)
		write_profiles(w, &w->groups.items[i], out);
	wire_end(out, scope_start);
	wire_end(out, resource_start);
}

size_t otlp_writer_count_profiles(const struct otlp_writer *w)
{
	size_t count = 0;
	vec_foreach(group, &w->groups)
		count += howmany(group->row_count, SAMPLES_PER_PROFILE);
	return count;
}

// Returns a part with capacity for the points of `group`, or with none if the allocation fails.
static struct otlp_part make_part(const struct otlp_writer *w, const struct group *group)
{
	const struct span *span = &w->spans.items[group->key.span];
	struct otlp_window window = {
		span->start_unix_ns,
		span->end_unix_ns,
		.points = calloc(group->point_count, sizeof(*window.points)),
		.start_offset_ns = get_start_offset_ns(w, span, group->rows.first),
	};
	if (get_first_point_index(w, span, group->rows.first) == 0)
		memcpy(window.lost, span->window->lost, sizeof(window.lost));
	return (struct otlp_part){ span->window, window };
}

int otlp_writer_split(const struct otlp_writer *w, otlp_part_vec *out)
{
	if (w->failed || vec_reserve(out, w->groups.count) < 0)
		return -ENOMEM;
	// A point that did not fit has no group, and can have left an empty one at the end.
	vec_foreach(node, &w->nodes) {
		if (!node->group)
			continue;
		if (node->group > out->count)
			out->items[out->count++] = make_part(w, &w->groups.items[node->group]);
		struct otlp_window *window = &out->items[node->group - 1].window;
		if (!window->points)
			return -ENOMEM;
		((struct otlp_point *)window->points)[window->point_count++] = *node->point;
	}
	return 0;
}

int otlp_writer_finish(struct otlp_writer *w, struct buffer *out)
{
	if (w->failed || w->scratch.failed)
		return -ENOMEM;
	for (uint32_t id = 0; id < w->resources.count; id++)
		if (w->resources.items[id].first)
			write_resource(w, id, out);
	wire_put_header(out, REQUEST_DICTIONARY, otlp_dictionary_get_size(&w->dictionary));
	return otlp_dictionary_write(&w->dictionary, out);
}
