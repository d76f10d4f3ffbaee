#include "uploader/import/runtimes/otel.h"

#include "common/text.h"
#include "uploader/codec/attribute_keys.h"
#include "uploader/codec/otlp/value.h"
#include "uploader/codec/protobuf/unpack.h"
#include "uploader/codec/schema/process_context.pb-c.h"

#define KEYS_MAX 256 // a key index is one byte

static void read_resource(struct profile *p, const Otlp__Resource *resource,
			  struct process_context *ret)
{
	_cleanup_vec_ label_vec labels = {};
	for (size_t i = 0; i < resource->n_attributes; i++) {
		const Otlp__KeyValue *pair = resource->attributes[i];
		struct label label = { profile_add_string(p, pair->key),
				       otlp_value_to_string(p, pair->value) };
		if (streq(pair->key, KEY_SERVICE_NAME))
			ret->service_name = label.value;
		else if (label.key && label.value && !streq(pair->key, KEY_PID))
			p->failed |= vec_push(&labels, label) < 0;
	}
	ret->resource = profile_add_labels(p, labels.items, labels.count);
}

static void read_setting(struct profile *p, const char *key, const Otlp__ContextValue *value,
			 struct process_context *ret)
{
	if (streq(key, "threadlocal.schema_version"))
		ret->has_threads = streq(value->string_value, "tls_v1") ||
				   streq(value->string_value, "tlsdesc_v1_dev");
	if (!streq(key, "threadlocal.attribute_key_map") || !value->array_value)
		return;
	const Otlp__ContextArray *names = value->array_value;
	for (size_t i = 0; i < names->n_values && ret->keys.count < KEYS_MAX; i++)
		p->failed |= vec_push(&ret->keys, otlp_value_to_string(p, names->values[i])) < 0;
}

static void decode_process_context(struct profile *p, const struct segment_code *payload,
				   struct process_context *ret)
{
	_cleanup_(unpack_arena_deinit) struct unpack_arena arena = {};
	Otlp__ProcessContext *context;
	if (unpack_message(&arena, &otlp__process_context__descriptor, payload->bytes,
			   payload->size, &context) < 0)
		return;
	if (context->resource)
		read_resource(p, context->resource, ret);
	for (size_t i = 0; i < context->n_attributes; i++)
		if (context->attributes[i]->value)
			read_setting(p, context->attributes[i]->key, context->attributes[i]->value,
				     ret);
}

static bool has_contexts(const struct segment *s)
{
	vec_foreach(frame, &s->frames)
		if (frame->type == FRAME_PROCESS_CONTEXT)
			return true;
	return false;
}

void process_contexts_read(struct profile *p, const struct segment *s, struct process_context *ret)
{
	if (!has_contexts(s))
		return;
	// The number of the code record that holds the context, by node and by process.
	_cleanup_free_ uint32_t *code_by_node =
		calloc(s->nodes.count + s->processes.count, sizeof(uint32_t));
	p->failed |= !code_by_node;
	if (!code_by_node)
		return;
	uint32_t *code_by_process = code_by_node + s->nodes.count;

	for (size_t i = 1; i < s->nodes.count; i++) {
		const struct segment_node *node = &s->nodes.items[i];
		const struct segment_frame *frame = &s->frames.items[node->frame];
		code_by_node[i] = frame->type == FRAME_PROCESS_CONTEXT ? frame->code
								       : code_by_node[node->parent];
	}
	vec_foreach(sample, &s->samples)
		if (code_by_node[sample->stack])
			code_by_process[s->threads.items[sample->thread].process] =
				code_by_node[sample->stack];
	for (size_t i = 0; i < s->processes.count; i++)
		if (code_by_process[i])
			decode_process_context(p, &s->codes.items[code_by_process[i] - 1], &ret[i]);
}

void process_context_deinit(struct process_context *context)
{
	vec_deinit(&context->keys);
}

void thread_context_decode(struct profile *p, const struct process_context *context,
			   const char *hex, label_vec *labels, struct trace_link *ret)
{
	uint8_t record[THREAD_CONTEXT_BYTES_MAX];
	int size = hex_decode(hex, sizeof(record), record);
	if (!context->has_threads || size < (int)sizeof(*ret))
		return;
	struct cursor c = cursor_of(record, size);
	cursor_copy(&c, ret, sizeof(*ret));
	cursor_le32(&c); // validity, flags and size, which BPF has already checked

	// For duplicate keys, the last entry wins.
	struct cursor values[KEYS_MAX];
	memset(values, 0, context->keys.count * sizeof(*values));
	while (c.left) {
		uint8_t key = cursor_u8(&c), length = cursor_u8(&c);
		const uint8_t *value = cursor_take(&c, length);
		if (!c.failed)
			values[key] = cursor_of(value, length);
	}
	for (size_t i = 0; i < context->keys.count; i++) {
		if (!values[i].pos || !context->keys.items[i])
			continue;
		struct label label = { context->keys.items[i],
				       profile_add_bytes(p, values[i].pos, values[i].left) };
		p->failed |= vec_push(labels, label) < 0;
	}
}
