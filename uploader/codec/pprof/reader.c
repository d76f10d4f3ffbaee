#include <inttypes.h>

#include "common/log.h"
#include "uploader/codec/pprof/comments.h"
#include "uploader/codec/pprof/pprof.h"
#include "uploader/codec/pprof/prune.h"
#include "uploader/codec/pprof/validate.h"
#include "uploader/codec/protobuf/unpack.h"
#include "uploader/codec/reader_helpers.h"
#include "uploader/profile/sample_types.h"
#include "uploader/profile/trace_links.h"

#define COMMENT_MAX 512

// The 1-based value columns of one sample kind. 0: absent.
struct columns {
	size_t count, value;
};

// The result of converting one entry of the file's tables, indexed by ID.
struct entry {
	uint32_t index;
	uint8_t type;	    // enum frame_type
	uint8_t truncation; // enum truncation, if this is a truncation marker
	// By `drop_frames`: a dropped function, or a location with one, loses its callees.
	bool is_dropped, drops_callees;
};

struct reader {
	struct profile *p;
	const Pprof__Profile *file;
	const char *name;
	struct columns columns[SAMPLE_KIND_COUNT];
	// The profile's sample type for each column, unless the file has Bobbin's kinds.
	VEC(uint8_t) imported_types;
	uint64_t period_ns, negative_count;

	struct prune_rule prune_rule;
	string_id *strings;
	struct mapping *pending_mappings; // by mapping ID
	struct entry *mappings, *functions, *locations;
	VEC(struct line) lines;
	label_vec labels;
};

static void reader_deinit(struct reader *r)
{
	prune_rule_deinit(&r->prune_rule);
	free(r->strings);
	free(r->pending_mappings);
	free(r->mappings);
	free(r->functions);
	free(r->locations);
	vec_deinit(&r->imported_types);
	vec_deinit(&r->lines);
	vec_deinit(&r->labels);
}

static const char *get_string(const struct reader *r, uint64_t index)
{
	return profile_get_string(r->p, r->strings[index]);
}

static bool string_has_suffix(const struct reader *r, uint64_t index, const char *suffix)
{
	ProtobufCBinaryData text = r->file->string_table[index];
	size_t size = strlen(suffix);
	return text.len >= size && memcmp(text.data + text.len - size, suffix, size) == 0;
}

// Returns the nanoseconds per unit of `type`, or 0 if that is not a time unit.
static uint64_t get_unit_ns(const struct reader *r, const Pprof__ValueType *type)
{
	return type ? parse_time_unit(get_string(r, type->unit)) : 0;
}

// Returns the factor that converts a value of `type` to the unit of `kind`, or 0 if there is none.
static uint64_t get_value_scale(const struct reader *r, const Pprof__ValueType *type, unsigned kind)
{
	return sample_kind_has_bytes(kind) ? streq(get_string(r, type->unit), "bytes")
					   : get_unit_ns(r, type);
}

// Adds the 1-based `column` to `r->columns`. Returns false if it belongs to no kind.
static bool match_column(struct reader *r, size_t column)
{
	const Pprof__ValueType *type = r->file->sample_type[column - 1];
	const char *name = get_string(r, type->type);
	bool is_count = streq(get_string(r, type->unit), "count") || !type->unit;
	for (unsigned kind = 0; kind < SAMPLE_KIND_COUNT; kind++) {
		const struct sample_kind_descriptor *descriptor = sample_kind_get_descriptor(kind);
		const char *expected = is_count ? descriptor->count_type : descriptor->value_name;
		if (expected && streq(name, expected) &&
		    (is_count || get_value_scale(r, type, kind))) {
			*(is_count ? &r->columns[kind].count : &r->columns[kind].value) = column;
			return true;
		}
	}
	return false;
}

// A wall-clock profiler also has a column "samples", and Go's heap profile has the columns of
// SAMPLE_ALLOC and SAMPLE_HEAP, but each has another period type.
static bool has_only_known_kinds(struct reader *r)
{
	for (size_t column = 1; column <= r->file->n_sample_type; column++)
		if (!match_column(r, column))
			return false;
	const char *period = r->file->period_type ? get_string(r, r->file->period_type->type) : "";
	if (strcasecmp(period, sample_kind_get_descriptor(SAMPLE_CPU)->value_name) == 0)
		return true;
	for (unsigned kind = 0; kind < SAMPLE_KIND_COUNT; kind++)
		if (sample_kind_has_bytes(kind) &&
		    (r->columns[kind].count || r->columns[kind].value))
			return false;
	return r->columns[SAMPLE_CPU].value || !r->columns[SAMPLE_CPU].count || !*period;
}

static int choose_columns(struct reader *r)
{
	if (has_only_known_kinds(r))
		return 0;
	const Pprof__Profile *file = r->file;
	// As in pprof, the last column is the default unless the file names another.
	int preferred = 0;
	for (size_t i = 0; i < file->n_sample_type; i++) {
		string_id name = r->strings[file->sample_type[i]->type];
		int type = profile_import_sample_type(
			r->p, name, r->strings[file->sample_type[i]->unit], r->name);
		if (type < 0 || vec_push(&r->imported_types, type) < 0)
			return MIN(type, 0) ?: -ENOMEM;
		if ((name && name == r->strings[file->default_sample_type]) ||
		    (!preferred && i + 1 == file->n_sample_type))
			preferred = type;
	}
	r->p->default_sample_type =
		r->p->default_sample_type ?: r->p->sample_types.items[preferred].name;
	return 0;
}

static void read_mapping_comment(struct reader *r, const char *text)
{
	char *suffix;
	uint64_t id = strtoull(text, &suffix, 10);
	if (id - 1 >= r->file->n_mapping)
		return;
	const char *value;
	if ((value = skip_prefix(suffix, " " KEY_GO_BUILD_ID "=")))
		r->pending_mappings[id].go_build_id = profile_add_string(r->p, value);
	if ((value = skip_prefix(suffix, " " KEY_HTLHASH "=")))
		r->pending_mappings[id].htlhash = profile_add_string(r->p, value);
	if ((value = skip_prefix(suffix, " " KEY_FRAME_TYPE "=")))
		r->mappings[id].type = frame_type_parse(value);
}

static void read_comment(struct reader *r, uint64_t index)
{
	char text[COMMENT_MAX];
	if (r->file->string_table[index].len >= sizeof(text))
		return;
	snprintf(text, sizeof(text), "%s", get_string(r, index));

	const char *suffix = skip_prefix(text, PREFIX_MAPPING);
	if (suffix)
		read_mapping_comment(r, suffix);
	suffix = skip_prefix(text, PREFIX_LOST);
	for (unsigned loss = 0; suffix && loss < LOSS_COUNT; loss++) {
		const char *count = skip_prefix(suffix, loss_name(loss));
		if (count && *count == '=')
			r->p->lost[loss] += strtoull(count + 1, NULL, 10);
	}
}

static void read_mapping(struct reader *r, const Pprof__Mapping *from)
{
	struct mapping *m = &r->pending_mappings[from->id];
	m->start = from->memory_start;
	m->limit = from->memory_limit;
	m->file_off = from->file_offset;
	m->path = r->strings[from->filename];
	m->space = ADDRESS_FOREIGN;
	if (r->strings[from->build_id] != m->go_build_id)
		m->gnu_build_id = r->strings[from->build_id];

	struct entry *entry = &r->mappings[from->id];
	entry->index = profile_add_mapping(r->p, m);
	if (skip_prefix(get_string(r, from->filename), "[kernel"))
		entry->type = FRAME_KERNEL;
}

static void read_function(struct reader *r, const Pprof__Function *from)
{
	struct function function = {
		.name = r->strings[from->name] ?: r->strings[from->system_name],
		.system_name = r->strings[from->system_name],
		.file = r->strings[from->filename],
		.start_line = narrow_to_u32(from->start_line),
	};
	// pprof has no frame types. Go assembly has the extension ".s" and a package-qualified
	// name.
	bool is_go =
		string_has_suffix(r, from->filename, ".go") ||
		(string_has_suffix(r, from->filename, ".s") &&
		 memchr(get_string(r, from->name), '.', strnlen(get_string(r, from->name), 256)));
	int dropped = prune_rule_matches(&r->prune_rule, get_string(r, from->name));
	r->p->failed |= dropped < 0;
	r->functions[from->id] = (struct entry){
		.is_dropped = dropped > 0,
		.index = profile_add_function(r->p, &function),
		.type = is_go ? FRAME_GO : FRAME_UNKNOWN,
		.truncation = parse_truncation_marker(get_string(r, from->name)),
	};
}

static struct entry read_location(struct reader *r, const Pprof__Location *from)
{
	const struct entry *mapping = &r->mappings[from->mapping_id], *function = r->functions;
	bool drops_callees = false;
	r->lines.count = 0;
	for (size_t i = 0; i < from->n_line; i++) {
		function = &r->functions[from->line[i]->function_id];
		struct line line = { function->index, narrow_to_u32(from->line[i]->line),
				     narrow_to_u32(from->line[i]->column) };
		drops_callees |= function->is_dropped;
		if (function->is_dropped && i + 1 < from->n_line)
			r->lines.count = 0; // it and the functions that are inlined into it
		else if (line.function)
			r->p->failed |= vec_push(&r->lines, line) < 0;
	}
	enum frame_type type = mapping->type ?: function->type ?: FRAME_NATIVE;
	return (struct entry){ profile_add_location(r->p, mapping->index, from->address, type,
						    r->lines.items, r->lines.count),
			       .truncation = function->truncation,
			       .is_dropped = function->is_dropped, .drops_callees = drops_callees };
}

static void read_stack(struct reader *r, const Pprof__Sample *from, struct sample *sample)
{
	size_t depth = from->n_location_id;
	sample->truncated = depth ? r->locations[from->location_id[depth - 1]].truncation : 0;
	// As in pprof, dropping starts below the first frame that has no dropped function.
	bool can_drop = false;
	for (depth -= sample->truncated != 0; depth--;) {
		const struct entry *location = &r->locations[from->location_id[depth]];
		if (can_drop && location->is_dropped)
			break;
		sample->stack = profile_add_stack(r->p, sample->stack, location->index);
		if (can_drop && location->drops_callees)
			break;
		can_drop |= !location->drops_callees;
	}
}

// The labels in which the writer stores the host, the process and the thread.
struct metadata_labels {
	struct host host;
	struct process process;
	uint32_t tid, thread_name;
};

static bool read_metadata_label(struct reader *r, const Pprof__Label *from,
				struct metadata_labels *metadata)
{
	uint32_t text = r->strings[from->str], number = narrow_to_u32(from->num);
	const struct {
		const char *key;
		uint32_t *member, value;
	} members[] = {
		{ KEY_HOST_NAME, &metadata->host.name, text },
		{ KEY_PID, &metadata->process.pid, number },
		{ KEY_PROCESS_TITLE, &metadata->process.name, text },
		{ KEY_EXECUTABLE_PATH, &metadata->process.executable, text },
		{ KEY_SERVICE_NAME, &metadata->process.service_name, text },
		{ KEY_CONTAINER_ID, &metadata->process.container_id, text },
		{ KEY_POD_UID, &metadata->process.pod_uid, text },
		{ KEY_THREAD_ID, &metadata->tid, number },
		{ KEY_THREAD_NAME, &metadata->thread_name, text },
	};
	for (size_t i = 0; i < ARRAY_SIZE(members); i++) {
		if (members[i].value && streq(get_string(r, from->key), members[i].key)) {
			*members[i].member = members[i].value;
			return true;
		}
	}
	return false;
}

static string_id format_numeric_label(struct reader *r, const Pprof__Label *from)
{
	const char *unit = get_string(r, from->num_unit);
	return profile_printf(r->p, "%" PRId64 "%s%.64s", from->num, *unit ? " " : "", unit);
}

static void read_labels(struct reader *r, const Pprof__Sample *from, struct sample *sample)
{
	struct metadata_labels metadata = {};
	r->labels.count = 0;
	for (size_t i = 0; i < from->n_label; i++) {
		const Pprof__Label *source = from->label[i];
		struct label label = { r->strings[source->key], r->strings[source->str] };
		if (!label.key || read_metadata_label(r, source, &metadata))
			continue;
		if (!label.value && (source->num || source->num_unit))
			label.value = format_numeric_label(r, source);
		r->p->failed |= vec_push(&r->labels, label) < 0;
	}
	metadata.process.host = profile_add_host(r->p, &metadata.host);
	sample->process = profile_add_process(r->p, &metadata.process);
	sample->tid = metadata.tid;
	sample->thread_name = metadata.thread_name;
	sample->labels = profile_add_linked_labels(r->p, &r->labels, NULL);
}

// Sets `count` and `value` for `sample->kind`. A missing one is derived from the other.
static void set_sample_values(struct reader *r, const Pprof__Sample *from, struct sample *sample)
{
	struct columns columns = r->columns[sample->kind];
	int64_t count = columns.count ? from->value[columns.count - 1] : 0;
	int64_t value = columns.value ? from->value[columns.value - 1] : 0;
	if (count < 0 || value < 0) {
		r->negative_count++;
		count = value = 0;
	}
	uint64_t period_ns = sample_kind_is_periodic(sample->kind) ? r->period_ns : 0;
	sample->value =
		columns.value ? value * get_value_scale(r, r->file->sample_type[columns.value - 1],
							sample->kind)
			      : count * period_ns;
	if (count || !value)
		sample->count = count;
	else
		sample->count = period_ns ? MAX(sample->value / period_ns, 1) : 1;
}

static void add_imported_samples(struct reader *r, const Pprof__Sample *from, struct sample *sample)
{
	for (size_t i = 0; i < r->imported_types.count; i++) {
		r->negative_count += from->value[i] < 0;
		if (from->value[i] <= 0)
			continue;
		uint64_t scale = get_unit_ns(r, r->file->sample_type[i]) ?: 1;
		sample_set_imported_value(r->p, sample, r->imported_types.items[i],
					  from->value[i] * scale);
		profile_add_sample(r->p, sample);
	}
}

static void read_sample(struct reader *r, const Pprof__Sample *from)
{
	struct sample sample = {};
	read_stack(r, from, &sample);
	read_labels(r, from, &sample);
	if (r->imported_types.count) {
		add_imported_samples(r, from, &sample);
		return;
	}
	for (unsigned kind = 0; kind < SAMPLE_KIND_COUNT; kind++) {
		sample.kind = kind;
		set_sample_values(r, from, &sample);
		if (sample.count)
			profile_add_sample(r->p, &sample);
	}
}

static void read_tables(struct reader *r)
{
	const Pprof__Profile *file = r->file;
	for (size_t i = 0; i < file->n_comment; i++)
		read_comment(r, file->comment[i]);
	for (size_t i = 0; i < file->n_mapping; i++)
		read_mapping(r, file->mapping[i]);
	for (size_t i = 0; i < file->n_function; i++)
		read_function(r, file->function[i]);
	for (size_t i = 0; i < file->n_location; i++)
		r->locations[i + 1] = read_location(r, file->location[i]);
	for (size_t i = 0; i < file->n_sample; i++)
		read_sample(r, file->sample[i]);
}

static int read_file(struct reader *r)
{
	const Pprof__Profile *file = r->file;
	r->strings = calloc(file->n_string_table, sizeof(*r->strings));
	r->pending_mappings = calloc(file->n_mapping + 1, sizeof(*r->pending_mappings));
	r->mappings = calloc(file->n_mapping + 1, sizeof(*r->mappings));
	r->functions = calloc(file->n_function + 1, sizeof(*r->functions));
	r->locations = calloc(file->n_location + 1, sizeof(*r->locations));
	if (!r->strings || !r->pending_mappings || !r->mappings || !r->functions || !r->locations)
		return -ENOMEM;
	for (size_t i = 1; i < file->n_string_table; i++)
		if (file->string_table[i].len)
			r->strings[i] = profile_add_bytes(r->p, file->string_table[i].data,
							  file->string_table[i].len);
	int error = choose_columns(r);
	if (error < 0)
		return error;

	error = prune_rule_init(&r->prune_rule, get_string(r, file->drop_frames),
				get_string(r, file->keep_frames));
	if (error == -ENOMEM)
		return error;
	if (error < 0)
		log_warning(
			"%s: keeping all frames, because its drop_frames or keep_frames is not a supported extended regular expression",
			r->name);

	r->period_ns = MAX(file->period, 0) * get_unit_ns(r, file->period_type);
	if (!r->imported_types.count)
		r->p->period_ns = r->p->period_ns ?: r->period_ns;
	read_tables(r);
	if (r->negative_count)
		log_warning("%s: skipped %" PRIu64 " samples with negative values", r->name,
			    r->negative_count);
	return r->p->failed ? -ENOMEM : 0;
}

// pprof samples have no timestamps, so the entire file is included if it overlaps `range`.
static bool add_time_range(struct profile *p, const Pprof__Profile *file,
			   const struct time_range *range)
{
	uint64_t start = MAX(file->time_nanos, 0), end = start + MAX(file->duration_nanos, 0);
	if (range && (end < range->since_unix_ns || start >= (range->until_unix_ns ?: UINT64_MAX)))
		return false;
	if (start)
		profile_extend_time_range(p, start, end);
	return true;
}

int pprof_read(struct profile *p, const void *bytes, size_t size, const struct time_range *range,
	       const char *name)
{
	_cleanup_(unpack_arena_deinit) struct unpack_arena arena = {};
	Pprof__Profile *file;
	int error = unpack_message(&arena, &pprof__profile__descriptor, bytes, size, &file);
	if (error == -EFBIG)
		return log_errno(-ENOMEM, "cannot read %s as pprof", name);
	if (error < 0 || !file->n_sample_type || !file->n_string_table || file->string_table[0].len)
		return -EMEDIUMTYPE;

	const char *problem;
	error = pprof_validate_and_renumber(file, &problem);
	if (error == 0 && problem) {
		log_error("%s is a damaged pprof file: %s", name, problem);
		return -EBADMSG;
	}
	_cleanup_(reader_deinit) struct reader r = { p, file, name };
	if (error == 0 && add_time_range(p, file, range))
		error = read_file(&r);
	return error == -ENOMEM ? log_errno(error, "cannot read %s", name) : error;
}
