// Encodes each string, function, location and mapping on first use. Protobuf allows a message's
// fields in any order, so the tables are built in separate buffers and concatenated at the end.
#include <inttypes.h>
#include <stdarg.h>

#include "common/text.h"
#include "uploader/codec/pprof/comments.h"
#include "uploader/codec/pprof/pprof.h"
#include "uploader/codec/protobuf/gzip.h"
#include "uploader/codec/protobuf/wire.h"
#include "uploader/codec/schema/pprof.pb-c.h"
#include "uploader/profile/sample_types.h"

#define PAGE_BYTES 4096

// Field numbers, from pprof.proto.
enum {
	PROFILE_SAMPLE_TYPE = 1,
	PROFILE_SAMPLE = 2,
	PROFILE_MAPPING = 3,
	PROFILE_LOCATION = 4,
	PROFILE_FUNCTION = 5,
	PROFILE_STRING = 6,
	PROFILE_COMMENT = 13,
	SAMPLE_LOCATIONS = 1,
	SAMPLE_VALUES = 2,
	SAMPLE_LABEL = 3,
	LABEL_KEY = 1,
	LABEL_TEXT = 2,
	LABEL_NUMBER = 3,
	LOCATION_ID = 1,
	LOCATION_MAPPING = 2,
	LOCATION_ADDRESS = 3,
	LOCATION_LINE = 4,
};

struct used_mapping {
	uint32_t index, type;
	bool has_functions, has_lines;
};

struct writer {
	const struct profile *p;
	bool has_kind[SAMPLE_KIND_COUNT], has_type[SAMPLE_TYPES_MAX + 1], failed;
	struct buffer samples, locations, tables, text;
	struct interner texts;

	// The file's IDs, indexed by the profile's indices. 0: not encoded yet.
	uint32_t *string_ids, *mapping_ids, *function_ids, *location_ids;
	uint32_t truncated_ids[TRUNCATION_COUNT + 1], function_count, location_count;
	VEC(struct used_mapping) mappings;

	struct {
		uint32_t host, pid, process, executable, service, container, pod, tid, thread;
	} keys;
};

static void writer_deinit(struct writer *w)
{
	buffer_deinit(&w->samples);
	buffer_deinit(&w->locations);
	buffer_deinit(&w->tables);
	buffer_deinit(&w->text);
	interner_deinit(&w->texts);
	free(w->string_ids);
	free(w->mapping_ids);
	free(w->function_ids);
	free(w->location_ids);
	vec_deinit(&w->mappings);
}

static uint32_t add_text(struct writer *w, const char *text)
{
	uint32_t id = 0;
	w->text.size = 0;
	text_append_utf8(&w->text, text, strlen(text));
	int r = w->text.failed ? -ENOMEM : interner_add(&w->texts, w->text.data, w->text.size, &id);
	if (r > 0)
		wire_put_bytes(&w->tables, PROFILE_STRING, w->text.data, w->text.size);
	w->failed |= r < 0;
	return id;
}

static uint32_t add_string(struct writer *w, string_id id)
{
	if (id && !w->string_ids[id])
		w->string_ids[id] = add_text(w, profile_get_string(w->p, id));
	return w->string_ids[id];
}

static _printf_(2, 3) void add_comment(struct writer *w, const char *format, ...)
{
	_cleanup_free_ char *text = NULL;
	va_list arguments;
	va_start(arguments, format);
	if (vasprintf(&text, format, arguments) < 0)
		text = NULL;
	va_end(arguments);
	w->failed |= !text;
	if (text)
		wire_put_varint(&w->tables, PROFILE_COMMENT, add_text(w, text));
}

static uint32_t add_mapping(struct writer *w, uint32_t index)
{
	if (index && !w->mapping_ids[index]) {
		w->failed |= vec_push(&w->mappings, (struct used_mapping){ index }) < 0;
		w->mapping_ids[index] = w->failed ? 0 : w->mappings.count;
	}
	return w->mapping_ids[index];
}

static uint32_t write_function(struct writer *w, Pprof__Function *function)
{
	function->id = ++w->function_count;
	wire_put_message(&w->tables, PROFILE_FUNCTION, &function->base);
	return w->function_count;
}

static uint32_t add_function(struct writer *w, uint32_t index, enum frame_type type)
{
	if (w->function_ids[index])
		return w->function_ids[index];
	const struct function *f = &w->p->functions.items[index];
	Pprof__Function function = PPROF__FUNCTION__INIT;
	// Go's compiler looks up a generic function by its full name.
	function.name =
		add_string(w, type == FRAME_GO && f->system_name ? f->system_name : f->name);
	function.system_name = add_string(w, f->system_name);
	function.filename = add_string(w, f->file);
	function.start_line = f->start_line;
	return w->function_ids[index] = write_function(w, &function);
}

static size_t begin_location(struct writer *w, uint32_t mapping_id, uint64_t address)
{
	size_t start = wire_begin(&w->locations, PROFILE_LOCATION);
	wire_put_varint(&w->locations, LOCATION_ID, ++w->location_count);
	wire_put_varint(&w->locations, LOCATION_MAPPING, mapping_id);
	wire_put_varint(&w->locations, LOCATION_ADDRESS, address);
	return start;
}

static void write_line(struct writer *w, uint32_t function_id, uint32_t number, uint32_t column)
{
	Pprof__Line line = PPROF__LINE__INIT;
	line.function_id = function_id;
	line.line = number;
	line.column = column;
	wire_put_message(&w->locations, LOCATION_LINE, &line.base);
}

// Only a mapping can carry a frame type, so the frames of each runtime share a synthetic mapping.
// Those are indexed after the profile's mappings.
static uint32_t get_mapping_index(const struct profile *p, const struct location *location)
{
	bool is_runtime_frame = !location->mapping && location->type >= FRAME_CPYTHON;
	return is_runtime_frame ? p->mappings.count + location->type : location->mapping;
}

static uint32_t write_location(struct writer *w, const struct location *location)
{
	uint32_t mapping_id = add_mapping(w, get_mapping_index(w->p, location));
	struct used_mapping none = {};
	struct used_mapping *used = mapping_id ? &w->mappings.items[mapping_id - 1] : &none;
	used->type = location->type;

	size_t start = begin_location(w, mapping_id, location->address);
	for (uint32_t i = 0; i < location->line_count; i++) {
		const struct line *line = &w->p->lines.items[location->first_line + i];
		write_line(w, add_function(w, line->function, location->type), line->line,
			   line->column);
		used->has_functions = true;
		used->has_lines |= line->line != 0;
	}
	wire_end(&w->locations, start);
	return w->location_count;
}

static uint32_t add_truncation_marker(struct writer *w, enum truncation truncation)
{
	uint32_t *id = &w->truncated_ids[MIN(truncation, TRUNCATION_COUNT)];
	if (*id)
		return *id;
	char name[64];
	snprintf(name, sizeof(name), PREFIX_TRUNCATED "%s]", truncation_name(truncation));
	Pprof__Function function = PPROF__FUNCTION__INIT;
	function.name = add_text(w, name);
	size_t start = begin_location(w, 0, 0);
	write_line(w, write_function(w, &function), 0, 0);
	wire_end(&w->locations, start);
	return *id = w->location_count;
}

static void write_stack(struct writer *w, const struct sample *sample)
{
	size_t start = wire_begin(&w->samples, SAMPLE_LOCATIONS);
	for (uint32_t stack = sample->stack; stack; stack = w->p->stacks.items[stack].caller) {
		uint32_t index = w->p->stacks.items[stack].location;
		if (!w->location_ids[index])
			w->location_ids[index] = write_location(w, &w->p->locations.items[index]);
		buffer_uleb(&w->samples, w->location_ids[index]);
	}
	if (sample->truncated)
		buffer_uleb(&w->samples, add_truncation_marker(w, sample->truncated));
	wire_end(&w->samples, start);
}

static void write_values(struct writer *w, const struct sample *sample)
{
	size_t start = wire_begin(&w->samples, SAMPLE_VALUES);
	for (unsigned kind = 0; kind < SAMPLE_KIND_COUNT; kind++) {
		if (!w->has_kind[kind])
			continue;
		bool matches = kind == sample->kind && !sample->sample_type;
		buffer_uleb(&w->samples, matches ? sample->count : 0);
		if (sample_kind_get_descriptor(kind)->value_name)
			buffer_uleb(&w->samples, matches ? sample->value : 0);
	}
	for (size_t type = 1; type < w->p->sample_types.count; type++)
		if (w->has_type[type])
			buffer_uleb(&w->samples, type == sample->sample_type
							 ? sample_get_imported_value(sample)
							 : 0);
	wire_end(&w->samples, start);
}

static void write_label(struct writer *w, uint32_t key, string_id text, uint32_t number)
{
	size_t start = wire_begin(&w->samples, SAMPLE_LABEL);
	wire_put_varint(&w->samples, LABEL_KEY, key);
	wire_put_varint(&w->samples, LABEL_TEXT, add_string(w, text));
	wire_put_varint(&w->samples, LABEL_NUMBER, number);
	wire_end(&w->samples, start);
}

static void write_labels(struct writer *w, const struct sample *sample)
{
	size_t count;
	const struct label *labels = profile_get_labels(w->p, sample->labels, &count);
	for (size_t i = 0; i < count; i++)
		write_label(w, add_string(w, labels[i].key), labels[i].value, 0);

	const struct process *process = &w->p->processes.items[sample->process];
	labels = profile_get_labels(w->p, process->resource, &count);
	for (size_t i = 0; i < count; i++)
		if (skip_prefix(profile_get_string(w->p, labels[i].key), PREFIX_KUBERNETES))
			write_label(w, add_string(w, labels[i].key), labels[i].value, 0);

	const struct {
		uint32_t key, text, number;
	} metadata[] = {
		{ w->keys.host, w->p->hosts.items[process->host].name },
		{ w->keys.pid, .number = process->pid },
		{ w->keys.process, process->name },
		{ w->keys.executable, process->executable },
		{ w->keys.service, process->service_name },
		{ w->keys.container, process->container_id },
		{ w->keys.pod, process->pod_uid },
		{ w->keys.tid, .number = sample->tid },
		{ w->keys.thread, sample->thread_name },
	};
	for (size_t i = 0; i < ARRAY_SIZE(metadata); i++)
		if (metadata[i].text || metadata[i].number)
			write_label(w, metadata[i].key, metadata[i].text, metadata[i].number);
}

static bool is_written(const struct sample *sample)
{
	return sample->count && sample->kind < SAMPLE_KIND_COUNT;
}

static void write_samples(struct writer *w)
{
	w->keys.host = add_text(w, KEY_HOST_NAME);
	w->keys.pid = add_text(w, KEY_PID);
	w->keys.process = add_text(w, KEY_PROCESS_TITLE);
	w->keys.executable = add_text(w, KEY_EXECUTABLE_PATH);
	w->keys.service = add_text(w, KEY_SERVICE_NAME);
	w->keys.container = add_text(w, KEY_CONTAINER_ID);
	w->keys.pod = add_text(w, KEY_POD_UID);
	w->keys.tid = add_text(w, KEY_THREAD_ID);
	w->keys.thread = add_text(w, KEY_THREAD_NAME);
	vec_foreach(sample, &w->p->samples) {
		if (!is_written(sample))
			continue;
		size_t start = wire_begin(&w->samples, PROFILE_SAMPLE);
		write_stack(w, sample);
		write_values(w, sample);
		write_labels(w, sample);
		wire_end(&w->samples, start);
	}
}

// pprof treats the first mapping as the main executable. Use that of the process with the most
// samples or, if its path is unknown, the profile's first mapping.
static void add_main_mapping(struct writer *w)
{
	const struct profile *p = w->p;
	_cleanup_free_ uint64_t *counts = calloc(p->processes.count, sizeof(*counts));
	uint32_t busiest = 0;
	w->failed |= !counts;
	for (size_t i = 0; counts && i < p->samples.count; i++) {
		uint32_t process = p->samples.items[i].process;
		counts[process] += p->samples.items[i].count;
		busiest = counts[process] > counts[busiest] ? process : busiest;
	}
	string_id path = p->processes.items[busiest].executable;
	for (uint32_t i = 1; i < p->mappings.count && !w->mappings.count; i++)
		if (!path || p->mappings.items[i].path == path)
			add_mapping(w, i);
}

static void write_mapping(struct writer *w, const struct used_mapping *used)
{
	const struct mapping *m =
		&w->p->mappings.items[used->index < w->p->mappings.count ? used->index : 0];
	Pprof__Mapping mapping = PPROF__MAPPING__INIT;
	uint32_t id = w->mapping_ids[used->index];
	uint64_t page_offset =
		m->space == ADDRESS_ELF ? MIN(m->start % PAGE_BYTES, m->file_off) : 0;
	mapping.id = id;
	mapping.memory_start = m->start - page_offset;
	mapping.memory_limit = m->space == ADDRESS_ELF ? roundup(m->limit, PAGE_BYTES) : m->limit;
	mapping.file_offset = m->file_off - page_offset;
	mapping.filename = add_string(w, m->path);
	mapping.build_id = add_string(w, m->gnu_build_id ?: m->go_build_id);
	mapping.has_functions = used->has_functions;
	mapping.has_filenames = mapping.has_line_numbers = used->has_lines;
	mapping.has_inline_frames = used->has_lines;
	wire_put_message(&w->tables, PROFILE_MAPPING, &mapping.base);

	bool mixed =
		used->type == FRAME_UNKNOWN || used->type == FRAME_NATIVE || used->type == FRAME_GO;
	const char *extras[][2] = {
		{ KEY_GO_BUILD_ID, profile_get_string(w->p, m->go_build_id) },
		{ KEY_HTLHASH, profile_get_string(w->p, m->htlhash) },
		{ KEY_FRAME_TYPE, mixed ? "" : frame_type_name(used->type) },
	};
	for (size_t i = 0; i < ARRAY_SIZE(extras); i++)
		if (*extras[i][1])
			add_comment(w, PREFIX_MAPPING "%u %s=%s", id, extras[i][0], extras[i][1]);
}

static Pprof__ValueType make_value_type(struct writer *w, const char *type, const char *unit)
{
	Pprof__ValueType value = PPROF__VALUE_TYPE__INIT;
	value.type = add_text(w, type);
	value.unit = add_text(w, unit);
	return value;
}

// Returns the string index of `type`.
static uint64_t write_sample_type(struct writer *w, const char *type, const char *unit)
{
	Pprof__ValueType value = make_value_type(w, type, unit);
	wire_put_message(&w->tables, PROFILE_SAMPLE_TYPE, &value.base);
	return value.type;
}

static void write_header(struct writer *w)
{
	const struct profile *p = w->p;
	w->has_kind[SAMPLE_CPU] = !p->samples.count;
	vec_foreach(sample, &p->samples) {
		if (!is_written(sample))
			continue;
		w->has_kind[sample->kind] |= !sample->sample_type;
		w->has_type[sample->sample_type] = true;
	}

	Pprof__Profile header = PPROF__PROFILE__INIT;
	for (unsigned kind = 0; kind < SAMPLE_KIND_COUNT; kind++) {
		if (!w->has_kind[kind])
			continue;
		const struct sample_kind_descriptor *descriptor = sample_kind_get_descriptor(kind);
		uint64_t name = write_sample_type(w, descriptor->count_type, "count");
		if (descriptor->value_name)
			name = write_sample_type(w, descriptor->value_name,
						 sample_kind_get_value_unit(kind));
		header.default_sample_type = header.default_sample_type ?: name;
	}
	for (size_t type = 1; type < p->sample_types.count; type++) {
		if (!w->has_type[type])
			continue;
		uint64_t name = write_sample_type(w, sample_type_get_name(p, type),
						  sample_type_get_unit(p, type));
		if (!header.default_sample_type &&
		    p->sample_types.items[type].name == p->default_sample_type)
			header.default_sample_type = name;
	}
	Pprof__ValueType period_type = make_value_type(
		w, sample_kind_get_descriptor(SAMPLE_CPU)->value_name, "nanoseconds");
	header.period_type = w->has_type[0] || !p->samples.count ? &period_type : NULL;
	header.period = (int64_t)p->period_ns;
	header.time_nanos = (int64_t)p->start_unix_ns;
	header.duration_nanos = (int64_t)(p->end_unix_ns - p->start_unix_ns);
	wire_pack(&w->tables, &header.base);

	for (unsigned loss = 0; loss < LOSS_COUNT; loss++)
		if (p->lost[loss])
			add_comment(w, PREFIX_LOST "%s=%" PRIu64, loss_name(loss), p->lost[loss]);
}

int pprof_write(const struct profile *p, struct buffer *out)
{
	_cleanup_(writer_deinit) struct writer w = {
		.p = p,
		.string_ids = calloc(interner_count(&p->strings), sizeof(uint32_t)),
		.mapping_ids = calloc(p->mappings.count + FRAME_TYPE_COUNT, sizeof(uint32_t)),
		.function_ids = calloc(p->functions.count, sizeof(uint32_t)),
		.location_ids = calloc(p->locations.count, sizeof(uint32_t)),
	};
	if (!w.string_ids || !w.mapping_ids || !w.function_ids || !w.location_ids)
		return -ENOMEM;

	add_text(&w, "");
	write_header(&w);
	add_main_mapping(&w);
	write_samples(&w);
	vec_foreach(used, &w.mappings)
		write_mapping(&w, used);

	buffer_append(&w.samples, w.locations.data, w.locations.size);
	buffer_append(&w.samples, w.tables.data, w.tables.size);
	if (w.failed || w.samples.failed || w.locations.failed || w.tables.failed)
		return -ENOMEM;
	return gzip_compress(w.samples.data, w.samples.size, out);
}
