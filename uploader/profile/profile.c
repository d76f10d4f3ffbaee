#include <stdarg.h>

#include "uploader/profile/indexes.h"

static uint32_t intern(struct profile *p, struct interner *t, const void *key, size_t size)
{
	uint32_t id = 0;
	p->failed |= interner_add(t, key, size, &id) < 0;
	return id;
}

// Returns the index of the entry of `table` whose first `key_size` bytes equal those of `*entry`,
// appending `*entry` if there is none.
#define ADD(p, table, entry, key_size) \
	profile_check_index(p, vec_add_unique(&(p)->table, &(p)->indexes->table, entry, key_size))

int profile_new(struct profile **ret)
{
	_cleanup_(profile_freep) struct profile *p = calloc(1, sizeof(*p));
	if (!p)
		return -ENOMEM;
	p->indexes = calloc(1, sizeof(*p->indexes));
	if (!p->indexes)
		return -ENOMEM;

	profile_add_string(p, "");
	profile_add_labels(p, NULL, 0);
	profile_add_mapping(p, &(struct mapping){});
	profile_add_function(p, &(struct function){});
	profile_add_location(p, 0, 0, FRAME_UNKNOWN, NULL, 0);
	profile_add_host(p, &(struct host){});
	profile_add_process(p, &(struct process){});
	if (p->failed || vec_push(&p->lines, (struct line){}) < 0 ||
	    vec_push(&p->stacks, (struct stack){}) < 0 ||
	    vec_push(&p->sample_types, (struct sample_type){}) < 0)
		return -ENOMEM;
	*ret = take_ptr(&p);
	return 0;
}

static void indexes_free(struct profile_indexes *x)
{
	if (!x)
		return;
	row_index_deinit(&x->mappings);
	row_index_deinit(&x->functions);
	row_index_deinit(&x->locations);
	row_index_deinit(&x->stacks);
	row_index_deinit(&x->hosts);
	row_index_deinit(&x->processes);
	row_index_deinit(&x->samples);
	interner_deinit(&x->symbolized_keys);
	interner_deinit(&x->function_address_keys);
	vec_deinit(&x->function_addresses);
	vec_deinit(&x->symbolized_locations);
	buffer_deinit(&x->key);
	vec_deinit(&x->stack_cache);
	row_index_deinit(&x->fingerprints);
	free(x);
}

void profile_free(struct profile *p)
{
	if (!p)
		return;
	vec_deinit(&p->mappings);
	vec_deinit(&p->functions);
	vec_deinit(&p->lines);
	vec_deinit(&p->locations);
	vec_deinit(&p->stacks);
	vec_deinit(&p->hosts);
	vec_deinit(&p->processes);
	vec_deinit(&p->sample_types);
	vec_deinit(&p->samples);
	vec_deinit(&p->events);
	interner_deinit(&p->strings);
	interner_deinit(&p->label_sets);
	indexes_free(p->indexes);
	free(p);
}

string_id profile_add_string(struct profile *p, const char *text)
{
	return intern(p, &p->strings, text, strlen(text));
}

string_id profile_add_bytes(struct profile *p, const void *bytes, size_t size)
{
	return size ? intern(p, &p->strings, bytes, strnlen(bytes, size)) : 0;
}

string_id profile_printf(struct profile *p, const char *format, ...)
{
	_cleanup_free_ char *text = NULL;
	va_list args;
	va_start(args, format);
	if (vasprintf(&text, format, args) < 0) {
		text = NULL;
		p->failed = true;
	}
	va_end(args);
	return profile_add_string(p, text ?: "");
}

uint32_t profile_add_mapping(struct profile *p, const struct mapping *mapping)
{
	return ADD(p, mappings, mapping, sizeof(*mapping));
}

uint32_t profile_add_function(struct profile *p, const struct function *function)
{
	return ADD(p, functions, function, sizeof(*function));
}

uint32_t profile_add_host(struct profile *p, const struct host *host)
{
	return ADD(p, hosts, host, sizeof(*host));
}

uint32_t profile_add_process(struct profile *p, const struct process *process)
{
	return ADD(p, processes, process, sizeof(*process));
}

uint32_t profile_add_stack(struct profile *p, uint32_t caller, uint32_t location)
{
	return profile_check_index(
		p, stacks_add(&p->stacks, &p->indexes->stacks, (struct stack){ caller, location }));
}

uint32_t profile_add_location(struct profile *p, uint32_t mapping, uint64_t address,
			      enum frame_type type, const struct line *lines, size_t line_count)
{
	struct location location = { .address = address, .mapping = mapping, .type = type };
	if (!line_count)
		return ADD(p, locations, &location, LOCATION_KEY_SIZE);

	struct profile_indexes *x = p->indexes;
	x->key.size = 0;
	buffer_append(&x->key, &location, sizeof(location));
	buffer_append(&x->key, lines, line_count * sizeof(*lines));
	p->failed |= x->key.failed;
	uint32_t key_id = intern(p, &x->symbolized_keys, x->key.data, x->key.size);
	if (!p->failed && key_id == x->symbolized_locations.count) {
		p->failed = vec_push(&x->symbolized_locations, p->locations.count) < 0 ||
			    vec_push(&p->locations, location) < 0;
		profile_set_lines(p, p->locations.count - 1, lines, line_count);
	}
	return p->failed ? 0 : x->symbolized_locations.items[key_id];
}

void profile_set_lines(struct profile *p, uint32_t location, const struct line *lines, size_t count)
{
	p->failed |= count > UINT32_MAX - p->lines.count || vec_reserve(&p->lines, count) < 0;
	if (p->failed)
		return;
	p->locations.items[location].first_line = count ? p->lines.count : 0;
	p->locations.items[location].line_count = count;
	for (size_t i = 0; i < count; i++)
		p->lines.items[p->lines.count++] = lines[i];
}

static int compare_labels(const void *left, const void *right)
{
	const struct label *a = left, *b = right;
	return COMPARE(a->key, b->key) ?: COMPARE(a->value, b->value);
}

uint32_t profile_add_labels(struct profile *p, struct label *labels, size_t count)
{
	if (count > 1)
		qsort(labels, count, sizeof(*labels), compare_labels);
	return intern(p, &p->label_sets, labels, count * sizeof(*labels));
}

uint32_t profile_add_sample(struct profile *p, const struct sample *sample)
{
	size_t old_count = p->samples.count;
	struct sample added = *sample;
	added.baseline |= p->adding_baseline;
	if (p->keep_duplicate_samples) {
		p->failed |= vec_push(&p->samples, added) < 0;
		return p->failed ? 0 : old_count;
	}
	uint32_t id = ADD(p, samples, &added, SAMPLE_KEY_SIZE);
	if (!p->failed && id < old_count) {
		p->samples.items[id].count += sample->count;
		p->samples.items[id].value += sample->value;
	}
	return id;
}

void profile_add_losses(struct profile *p, const uint64_t *lost, const uint64_t *incidents)
{
	counts_add(p->lost, lost, LOSS_COUNT);
	counts_add(p->incidents, incidents, INCIDENT_COUNT);
}
