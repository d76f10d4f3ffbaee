#include "uploader/codec/otlp/attributes.h"

#include "common/text.h"
#include "uploader/codec/attribute_keys.h"
#include "uploader/codec/protobuf/wire.h"

// Field numbers, from otlp.proto.
enum {
	RESOURCE_ATTRIBUTES = 1,
	PAIR_KEY = 1,
	PAIR_VALUE = 2,
	VALUE_STRING = 1,
	VALUE_INTEGER = 3,
};

// The keys of one attribute list, which must be unique even after UTF-8 repair.
struct key_set {
	const struct otlp_options *options;
	struct interner keys;
	struct buffer key;
	bool failed;
};

static void key_set_finish(struct key_set *set, struct buffer *out)
{
	out->failed |= set->failed || set->key.failed;
	interner_deinit(&set->keys);
	buffer_deinit(&set->key);
}

// Returns the repaired key, or NULL if it is a duplicate or is in `omitted`.
static char *add_unique_key(struct key_set *set, const char *prefix, const char *name)
{
	set->key.size = 0;
	buffer_append(&set->key, prefix, strlen(prefix));
	text_append_utf8(&set->key, name, strlen(name));
	if (set->key.failed)
		return NULL;
	char *key = (char *)set->key.data;
	vec_foreach(omitted, &set->options->omitted)
		if (streq(*omitted, key))
			return NULL;

	uint32_t id;
	int r = interner_add(&set->keys, key, set->key.size, &id);
	set->failed |= r < 0;
	return r > 0 ? key : NULL;
}

// The value is `number` if it is not 0, and otherwise `text`.
static void write_pair(struct key_set *set, const char *key, const char *text, uint64_t number,
		       struct buffer *out)
{
	if ((!*text && !number) || !add_unique_key(set, "", key))
		return;
	size_t pair_start = wire_begin(out, RESOURCE_ATTRIBUTES);
	if (set->key.size)
		wire_put_bytes(out, PAIR_KEY, set->key.data, set->key.size);
	size_t value_start = wire_begin(out, PAIR_VALUE);
	if (number) {
		wire_put_varint(out, VALUE_INTEGER, number);
	} else {
		size_t text_start = wire_begin(out, VALUE_STRING);
		text_append_utf8(out, text, strlen(text));
		wire_end(out, text_start);
	}
	wire_end(out, value_start);
	wire_end(out, pair_start);
}

static void write_string_attribute(struct key_set *set, const char *key, const char *text,
				   struct buffer *out)
{
	write_pair(set, key, text, 0, out);
}

static int compare_by_key(const void *left, const void *right, void *profile)
{
	const struct label *a = left, *b = right;
	return strcmp(profile_get_string(profile, a->key), profile_get_string(profile, b->key))
		       ?: strcmp(profile_get_string(profile, a->value),
				 profile_get_string(profile, b->value));
}

// The profile orders labels by string ID, which depends on the load order. The request must not.
static int sort_labels(const struct profile *p, uint32_t label_set, label_vec *ret)
{
	size_t count;
	const struct label *labels = profile_get_labels(p, label_set, &count);
	if (!count)
		return 0;
	if (vec_reserve(ret, count) < 0)
		return -ENOMEM;
	memcpy(ret->items, labels, count * sizeof(*labels));
	ret->count = count;
	qsort_r(ret->items, count, sizeof(*labels), compare_by_key, (void *)p);
	return 0;
}

void otlp_write_resource(const struct otlp_options *options, const struct profile *p,
			 uint32_t process_index, struct buffer *out)
{
	const struct process *process = &p->processes.items[process_index];
	const struct host *host = &p->hosts.items[process->host];
	const char *program = basename(profile_get_string(p, process->executable ?: process->name));
	const char *const recorded[][2] = {
		{ KEY_SERVICE_NAME, process->service_name
					    ? profile_get_string(p, process->service_name)
				    : *program ? program
					       : "unknown_service" },
		{ KEY_HOST_ID, profile_get_string(p, host->id ?: host->name) },
		{ KEY_HOST_NAME, profile_get_string(p, host->name) },
		{ KEY_HOST_ARCH, profile_get_string(p, host->arch) },
		{ KEY_OS_TYPE, host->kernel_release ? "linux" : "" },
		{ KEY_OS_VERSION, profile_get_string(p, host->kernel_release) },
		{ KEY_EXECUTABLE_NAME, program },
		{ KEY_EXECUTABLE_PATH, profile_get_string(p, process->executable) },
		{ KEY_CGROUP, profile_get_string(p, process->cgroup) },
		{ KEY_CONTAINER_ID, profile_get_string(p, process->container_id) },
		{ KEY_POD_UID, profile_get_string(p, process->pod_uid) },
		{ KEY_PROCESS_TITLE, options->ids ? profile_get_string(p, process->name) : "" },
		{ KEY_SHIFTED, options->shift.offset_ns ? "true" : "" },
	};

	struct key_set set = { options };
	for (size_t i = 0; i + 1 < options->resource.count; i += 2)
		write_string_attribute(&set, options->resource.items[i],
				       options->resource.items[i + 1], out);
	for (size_t i = 0; i < ARRAY_SIZE(recorded); i++)
		write_string_attribute(&set, recorded[i][0], recorded[i][1], out);
	_cleanup_vec_ label_vec published = {};
	set.failed |= sort_labels(p, process->resource, &published) < 0;
	vec_foreach(pair, &published)
		write_string_attribute(&set, profile_get_string(p, pair->key),
				       profile_get_string(p, pair->value), out);

	if (options->ids)
		write_pair(&set, KEY_PID, "", process->pid, out);
	key_set_finish(&set, out);
}

static void write_attribute_index(struct key_set *set, struct otlp_dictionary *d,
				  const char *prefix, const char *name, string_id value,
				  struct buffer *out)
{
	const char *key = add_unique_key(set, prefix, name);
	if (key)
		buffer_uleb(out,
			    otlp_dictionary_add_attribute(d, otlp_dictionary_add_string(d, key),
							  profile_get_string(d->profile, value)));
}

static void write_labels(struct key_set *set, struct otlp_dictionary *d, uint32_t label_set,
			 struct buffer *out)
{
	_cleanup_vec_ label_vec labels = {};
	set->failed |= sort_labels(d->profile, label_set, &labels) < 0;
	enum otlp_link_encoding links = set->options->dialect.links;
	vec_foreach(label, &labels) {
		const char *key = profile_get_string(d->profile, label->key);
		bool is_span_id = streq(key, LABEL_SPAN_ID),
		     is_trace_id = streq(key, LABEL_TRACE_ID);
		if (!label_is_link(d->profile, *label))
			write_attribute_index(set, d, PREFIX_LABEL, key, label->value, out);
		else if ((is_span_id && links != LINKS_IN_TABLE) ||
			 (is_trace_id && links == LINKS_ALSO_AS_ATTRIBUTES))
			write_attribute_index(set, d, "", key, label->value, out);
	}
}

void otlp_write_sample_attributes(const struct otlp_options *options, struct otlp_dictionary *d,
				  const struct sample *sample, struct buffer *out)
{
	struct key_set set = { options };
	if (sample->thread_name)
		write_attribute_index(&set, d, "", KEY_THREAD_NAME, sample->thread_name, out);
	if (options->ids && sample->tid && add_unique_key(&set, "", KEY_THREAD_ID))
		buffer_uleb(out,
			    otlp_dictionary_add_number(
				    d, otlp_dictionary_add_string(d, KEY_THREAD_ID), sample->tid));
	if (sample->labels)
		write_labels(&set, d, sample->labels, out);
	key_set_finish(&set, out);
}
