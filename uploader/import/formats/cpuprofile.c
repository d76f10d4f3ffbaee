// V8's .cpuprofile: the type Profiler.Profile of the Chrome DevTools Protocol. It has a tree of
// `nodes`, and for each sample a node ID and the microseconds since the previous sample.
#include "common/log.h"
#include "common/text.h"
#include "uploader/codec/json.h"
#include "uploader/codec/reader_helpers.h"
#include "uploader/codec/stack_limits.h"
#include "uploader/import/formats/readers.h"

// json-c takes up to 400 bytes for each byte of text, for a list of empty objects. A real node has
// two objects in at least 100 bytes.
#define TEXT_BYTES_MAX (256 * MIB)
#define BYTES_PER_OBJECT_MIN 32
#define OBJECTS_ALWAYS_ALLOWED 65536

#define NO_PARENT UINT32_MAX

DEFINE_CLEANUP(struct json_tokener *, json_tokener_free)

struct node {
	struct json_object *json;
	uint32_t parent;
	uint32_t stack, depth; // `depth` is 0 until `stack` is set
};

struct reader {
	struct profile *p;
	const struct foreign_file *file;
	struct json_object *root;
	struct interner ids; // the index of an ID is that of its node
	VEC(struct node) nodes;
	VEC(uint32_t) path;
	const char *problem;
};

static void reader_deinit(struct reader *r)
{
	interner_deinit(&r->ids);
	vec_deinit(&r->nodes);
	vec_deinit(&r->path);
}

static size_t get_length(struct json_object *array)
{
	return array ? json_object_array_length(array) : 0;
}

static int64_t get_number(struct json_object *object, const char *key)
{
	return json_object_get_int64(json_object_object_get(object, key));
}

static const char *get_text(struct json_object *object, const char *key)
{
	return json_object_get_string(json_get_member(object, key, json_type_string)) ?: "";
}

// Returns the index of the node whose ID is `id`, or 0 after setting `problem`.
static uint32_t find_node(struct reader *r, struct json_object *id)
{
	int64_t number = json_object_get_int64(id);
	uint32_t index = 0;
	if (!interner_find(&r->ids, &number, sizeof(number), &index))
		r->problem = "it refers to a missing node";
	return index;
}

// A node lists its `children`. In a profile from a trace it names its `parent` instead.
static int index_nodes(struct reader *r, struct json_object *nodes)
{
	for (size_t i = 0; i < get_length(nodes) && !r->problem; i++) {
		struct node node = { json_object_array_get_idx(nodes, i), NO_PARENT };
		int64_t id = get_number(node.json, "id");
		int added = interner_add(&r->ids, &id, sizeof(id), &(uint32_t){ 0 });
		if (added < 0 || vec_push(&r->nodes, node) < 0)
			return -ENOMEM;
		if (!added)
			r->problem = "two nodes have the same id";
	}
	for (size_t i = 0; i < r->nodes.count && !r->problem; i++) {
		struct node *node = &r->nodes.items[i];
		struct json_object *children =
					   json_get_member(node->json, "children", json_type_array),
				   *parent = json_get_member(node->json, "parent", json_type_int);
		if (parent)
			node->parent = find_node(r, parent);
		for (size_t j = 0; j < get_length(children); j++)
			r->nodes.items[find_node(r, json_object_array_get_idx(children, j))]
				.parent = i;
	}
	return 0;
}

// Converts a file: URL to a path, as recorded frames have it.
static string_id add_source_path(struct profile *p, const char *url)
{
	const char *encoded = skip_prefix(url, "file://");
	_cleanup_free_ char *path = strdup(encoded ?: url);
	p->failed |= !path;
	if (path && encoded)
		percent_decode(path);
	return profile_add_string(p, path ?: "");
}

static uint32_t add_frame(struct reader *r, uint32_t caller, const struct node *node)
{
	struct json_object *frame = json_get_member(node->json, "callFrame", json_type_object);
	const char *name = get_text(frame, "functionName");
	if (node->parent == NO_PARENT && streq(name, "(root)"))
		return 0;
	uint32_t line = narrow_to_u32(MIN(get_number(frame, "lineNumber"), UINT32_MAX) + 1);
	struct function function = { .name = profile_add_string(r->p, *name ? name : "(anonymous)"),
				     .file = add_source_path(r->p, get_text(frame, "url")) };
	function.start_line = function.file ? line : 0;
	return profile_add_stack(r->p, caller, add_named_location(r->p, FRAME_V8JS, function, 0));
}

static uint32_t get_stack(struct reader *r, uint32_t index)
{
	struct node *nodes = r->nodes.items;
	r->path.count = 0;
	for (; index != NO_PARENT && !nodes[index].depth; index = nodes[index].parent) {
		if (r->path.count == r->nodes.count)
			r->problem = "a node is its own ancestor";
		r->p->failed |= vec_push(&r->path, index) < 0;
		if (r->problem || r->p->failed)
			return 0;
	}
	uint32_t stack = index == NO_PARENT ? 0 : nodes[index].stack;
	uint32_t depth = index == NO_PARENT ? 0 : nodes[index].depth;
	if (depth + r->path.count > STACK_DEPTH_MAX)
		r->problem = "a stack exceeds the limit of 65,536 frames";
	for (size_t i = r->path.count; i--;) {
		struct node *node = &nodes[r->path.items[i]];
		stack = node->stack = add_frame(r, stack, node);
		node->depth = ++depth;
	}
	return stack;
}

static uint64_t convert_microseconds(int64_t microseconds)
{
	return MAX(microseconds, 0) * NS_PER_US;
}

// As in DevTools, a sample lasts until the next one, and the last one until the profile's end.
// Timestamps can decrease slightly.
static void add_samples(struct reader *r, struct json_object *samples, struct json_object *deltas)
{
	size_t count = get_length(samples);
	if (count != get_length(deltas))
		r->problem = "samples and timeDeltas differ in length";
	uint64_t time_ns = convert_microseconds(get_number(r->root, "startTime")), start_ns = 0;
	for (size_t i = 0; i <= count && !r->problem && !r->p->failed; i++) {
		if (i < count)
			time_ns += json_object_get_int64(json_object_array_get_idx(deltas, i)) *
				   NS_PER_US;
		else
			time_ns = convert_microseconds(get_number(r->root, "endTime"));
		uint64_t end_ns = MAX(time_ns, start_ns);
		if (i) {
			uint32_t node = find_node(r, json_object_array_get_idx(samples, i - 1));
			struct sample sample = { get_stack(r, node), .kind = SAMPLE_CPU, .count = 1,
						 .value = end_ns - start_ns };
			add_timed_sample(r->p, r->file, &sample, end_ns);
		}
		start_ns = end_ns;
	}
}

// `samples` is optional in the protocol.
static void add_hit_counts(struct reader *r)
{
	for (size_t i = 0; i < r->nodes.count && !r->problem; i++) {
		int64_t count = get_number(r->nodes.items[i].json, "hitCount");
		if (count > 0)
			profile_add_sample(r->p,
					   &(struct sample){ get_stack(r, i), .kind = SAMPLE_CPU,
							     .count = count });
	}
}

static bool exceeds_limits(const char *text, size_t size)
{
	size_t object_count = 0;
	for (size_t i = 0; size <= TEXT_BYTES_MAX && i < size; i++)
		object_count += text[i] == '{' || text[i] == '[';
	return size > TEXT_BYTES_MAX ||
	       object_count > OBJECTS_ALWAYS_ALLOWED + size / BYTES_PER_OBJECT_MIN;
}

static int parse_json(const char *text, const char *path, struct json_object **ret)
{
	size_t size = strlen(text);
	if (exceeds_limits(text, size)) {
		log_error(
			"%s exceeds the limits of a .cpuprofile file, %s and one object for each %d bytes; record a shorter profile",
			path, format_size(TEXT_BYTES_MAX).text, BYTES_PER_OBJECT_MIN);
		return -EFBIG;
	}
	_cleanup_(json_tokener_freep) struct json_tokener *tokener = json_tokener_new();
	if (!tokener)
		return -ENOMEM;
	*ret = json_tokener_parse_ex(tokener, text, (int)size + 1);
	if (*ret)
		return 0;
	log_error("%s is truncated or invalid JSON: %s at byte %zu; copy it again", path,
		  json_tokener_error_desc(json_tokener_get_error(tokener)),
		  json_tokener_get_parse_end(tokener));
	return -EBADMSG;
}

int cpuprofile_read(struct profile *p, const struct foreign_file *file, const char *text)
{
	_cleanup_(json_object_putp) struct json_object *json = NULL;
	int error = parse_json(text, file->path, &json);
	if (error < 0)
		return error;
	// The result of Profiler.stop wraps the profile.
	_cleanup_(reader_deinit) struct reader r = {
		p, file, json_get_member(json, "profile", json_type_object) ?: json
	};
	struct json_object *nodes = json_get_member(r.root, "nodes", json_type_array),
			   *samples = json_get_member(r.root, "samples", json_type_array);
	if (!get_length(nodes)) {
		log_error(
			"%s is JSON, but has no `nodes` as a .cpuprofile file does; export it as pprof or folded stacks",
			file->path);
		return -EBADMSG;
	}
	error = index_nodes(&r, nodes);
	if (error == 0 && get_length(samples))
		add_samples(&r, samples, json_get_member(r.root, "timeDeltas", json_type_array));
	else if (error == 0)
		add_hit_counts(&r);
	if (r.problem)
		log_error("%s is a damaged .cpuprofile file: %s; record it again", file->path,
			  r.problem);
	return r.problem ? -EBADMSG : error;
}
