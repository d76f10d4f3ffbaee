// Adds a segment to a profile. Each entry that the selected samples reference is translated once,
// and unreferenced entries are omitted.
//
// Stacks recur across segments. A known stack is found by its fingerprint in one lookup, whereas a
// frame-by-frame lookup would take a cache miss for each frame.
#include "uploader/import/segment.h"

#include "common/text.h"
#include "format/runtimes/hotspot.h"
#include "uploader/codec/attribute_keys.h"
#include "uploader/import/runtimes/hotspot.h"
#include "uploader/import/runtimes/otel.h"
#include "uploader/import/runtimes/runtimes.h"
#include "uploader/profile/indexes.h"
#include "uploader/profile/process_identity.h"
#include "uploader/profile/trace_links.h"
#include "uploader/profile/wakers.h"

// A file has one mapping for each code range, and one for offsets outside all ranges.
#define MAPPINGS_PER_FILE (CODE_RANGES_MAX + 1)

#define BATCH_SIZE 64 // samples whose lookups are prefetched together

#define TRUNCATION_SUFFIX "\u2026" // appended to a truncated label value

// A segment's frame, resolved to indices of the profile.
struct resolved_frame {
	uint64_t address;
	uint32_t mapping, location;
	uint32_t function; // set if the recorder symbolized it
	bool inlined;	   // into its caller
};

struct translation {
	struct profile *p;
	const struct segment *segment;
	struct segment_import options; // with a `range`
	uint32_t host;

	// Map indices of the segment to indices of the profile. 0: not translated yet.
	uint32_t *mappings, *stacks, *processes, *thread_names, *label_sets;

	bool *used, *used_frames; // nodes and frames that the selected samples reference
	struct resolved_frame *resolved_frames; // by frame
	struct fingerprint *digests;		// by frame
	struct fingerprint *fingerprints;	// by node
	uint32_t *path;				// scratch array for the nodes of one stack

	struct process_context *contexts; // by process
	label_vec labels;
};

static int translation_allocate(struct translation *t)
{
	const struct segment *s = t->segment;
	size_t mapping_count = s->files.count * MAPPINGS_PER_FILE;
	t->used = calloc(s->nodes.count + s->frames.count, sizeof(bool));
	t->resolved_frames = reallocarray(NULL, s->frames.count + 1, sizeof(*t->resolved_frames));
	t->path = reallocarray(NULL, s->nodes.count, sizeof(*t->path));
	t->fingerprints =
		reallocarray(NULL, s->nodes.count + s->frames.count, sizeof(*t->fingerprints));
	t->mappings = calloc(mapping_count + s->nodes.count + s->processes.count +
				     s->threads.count + s->label_sets.count,
			     sizeof(uint32_t));
	t->contexts = calloc(s->processes.count + 1, sizeof(*t->contexts));
	if (!t->used || !t->resolved_frames || !t->path || !t->fingerprints || !t->mappings ||
	    !t->contexts)
		return -ENOMEM;
	t->used_frames = t->used + s->nodes.count;
	t->digests = t->fingerprints + s->nodes.count;
	t->stacks = t->mappings + mapping_count;
	t->processes = t->stacks + s->nodes.count;
	t->thread_names = t->processes + s->processes.count;
	t->label_sets = t->thread_names + s->threads.count;
	return 0;
}

static void translation_deinit(struct translation *t)
{
	free(t->used);
	free(t->resolved_frames);
	free(t->path);
	free(t->fingerprints);
	free(t->mappings);
	for (size_t i = 0; t->contexts && i < t->segment->processes.count; i++)
		process_context_deinit(&t->contexts[i]);
	free(t->contexts);
	vec_deinit(&t->labels);
}

static string_id add_hex(struct profile *p, const uint8_t *bytes, size_t size)
{
	char hex[2 * GNU_BUILD_ID_MAX + 1];
	return profile_add_string(p, hex_encode(bytes, size, hex));
}

static uint32_t add_mapping(struct profile *p, const struct segment_file *file,
			    const struct code_range *code)
{
	static const uint8_t no_hash[HTLHASH_SIZE];
	const struct file_identity *id = &file->identity;
	struct mapping m = {
		.limit = INT64_MAX,
		.content_id = file->content_id,
		.bundle = file->bundle,
		.space = code ? ADDRESS_ELF : ADDRESS_OFFSET,
	};
	m.path = profile_add_string(p, file->path);
	m.gnu_build_id = add_hex(p, id->gnu_build_id, id->gnu_build_id_size);
	m.go_build_id = profile_add_bytes(p, id->go_build_id, GO_BUILD_ID_MAX);
	if (memcmp(id->htlhash, no_hash, HTLHASH_SIZE) != 0)
		m.htlhash = add_hex(p, id->htlhash, HTLHASH_SIZE);
	if (code) {
		m.start = code->elf_vaddr;
		m.limit = code->elf_vaddr + code->size;
		m.file_off = code->file_off;
	}
	return profile_add_mapping(p, &m);
}

// `path` consists of the mapping's path, a space and the function name.
static struct resolved_frame resolve_function(struct profile *p, const char *path)
{
	size_t length = strcspn(path, " ");
	struct mapping m = { .limit = INT64_MAX,
			     .bundle = BUNDLE_FUNCTION,
			     .space = ADDRESS_OFFSET };
	m.path = profile_add_bytes(p, path, length);
	string_id name = profile_add_string(p, path + length + (path[length] == ' '));
	return (struct resolved_frame){
		.mapping = profile_add_mapping(p, &m),
		.function = name ? profile_add_function(p, &(struct function){ name, name }) : 0,
	};
}

// A frame with a code record is symbolized immediately, and its location index represents it in
// fingerprints.
static struct resolved_frame resolve_code(struct translation *t, const struct segment_frame *frame)
{
	const struct segment_code *code = &t->segment->codes.items[frame->code - 1];
	bool inlined = false;
	uint32_t location = code_add_location(t->p, frame->type, cursor_of(code->bytes, code->size),
					      frame->file_off, &inlined);
	if (!location) {
		uint32_t mapping = add_mapping(t->p, &t->segment->files.items[frame->file], NULL);
		location = profile_add_location(t->p, mapping, 0, frame->type, NULL, 0);
	}
	return (struct resolved_frame){ location, UINT32_MAX - inlined, location,
					.inlined = inlined };
}

static void resolve_address(struct translation *t, const struct segment_frame *frame,
			    struct resolved_frame *ret)
{
	const struct segment_file *file = &t->segment->files.items[frame->file];
	const struct code_range *code = code_range_at_offset(&file->identity, frame->file_off);
	uint32_t *mapping = &t->mappings[(size_t)frame->file * MAPPINGS_PER_FILE +
					 (code ? code - file->identity.code : CODE_RANGES_MAX)];
	if (!*mapping)
		*mapping = add_mapping(t->p, file, code);
	*ret = (struct resolved_frame){ .mapping = *mapping };
	ret->address = frame->file_off + (code ? code->elf_vaddr - code->file_off : 0);
}

static void resolve_frame(struct translation *t, const struct segment_frame *frame,
			  struct resolved_frame *ret)
{
	const struct segment_file *file = &t->segment->files.items[frame->file];
	if (frame->type == FRAME_PROCESS_CONTEXT)
		*ret = (struct resolved_frame){ .mapping = UINT32_MAX };
	else if (frame->code)
		*ret = resolve_code(t, frame);
	else if (file->bundle == BUNDLE_FUNCTION)
		*ret = resolve_function(t->p, file->path);
	else
		resolve_address(t, frame, ret);
}

static struct fingerprint hash_frame(const struct resolved_frame *resolved, uint64_t seed)
{
	const uint64_t words[] = { resolved->address,
				   (uint64_t)resolved->function << 32 | resolved->mapping };
	XXH128_hash_t hash = XXH3_128bits_withSeed(words, sizeof(words), seed);
	return (struct fingerprint){ hash.low64, hash.high64 };
}

// Returns whether `sample` overlaps `range`.
static bool make_clipped_event(const struct segment_sample *sample, const struct time_range *range,
			       struct event *ret)
{
	*ret = (struct event){ sample->time_unix_ns, sample->value,
			       .extra_count = sample->extra_count };
	return event_clip(ret, sample->kind, range);
}

// Like make_clipped_event(), but returns whether the options select the sample.
static inline bool select_sample(const struct translation *t, size_t index, struct event *ret)
{
	return (!t->options.selected || t->options.selected[index]) &&
	       make_clipped_event(&t->segment->samples.items[index], t->options.range, ret);
}

// Marks the nodes and frames that the selected samples reference. An intact segment declares no
// unreferenced ones.
static void mark_used(struct translation *t)
{
	const struct time_range *range = t->options.range;
	const struct segment *s = t->segment;
	if (!range->since_unix_ns && !range->until_unix_ns && !t->options.selected &&
	    !s->damaged_bytes) {
		memset(t->used, true, s->nodes.count + s->frames.count);
		return;
	}
	for (size_t i = 0; i < s->samples.count; i++) {
		bool is_selected = select_sample(t, i, &(struct event){});
		t->used[s->samples.items[i].stack] |= is_selected;
		t->used[s->samples.items[i].waker_stack] |= is_selected;
	}
	for (size_t i = s->nodes.count; i-- > 1;) {
		t->used[s->nodes.items[i].parent] |= t->used[i];
		t->used_frames[s->nodes.items[i].frame] |= t->used[i];
	}
}

static void resolve_frames(struct translation *t)
{
	const struct segment *s = t->segment;
	for (size_t i = 0; i < s->frames.count; i++)
		if (t->used_frames[i])
			resolve_frame(t, &s->frames.items[i], &t->resolved_frames[i]);
	for (size_t i = 0; i < s->frames.count; i++)
		if (t->used_frames[i])
			t->digests[i] = hash_frame(&t->resolved_frames[i], t->p->strings.seed);
}

// Each node's hash depends on its caller's, so this step must have low latency. The frame digests
// are already unpredictable; it only needs to be bijective, and nonlinear so that long call
// patterns cannot cancel out.
static uint64_t combine_hashes(uint64_t caller, uint64_t frame)
{
	uint64_t mixed = (caller ^ frame) * UINT64_C(0x9e3779b97f4a7c15);
	return mixed ^ mixed >> 32;
}

static void compute_fingerprints(struct translation *t)
{
	const struct segment *s = t->segment;
	struct fingerprint last = t->fingerprints[0] = (struct fingerprint){ t->p->strings.seed };
	for (size_t i = 1; i < s->nodes.count; i++) {
		struct segment_node node = s->nodes.items[i];
		if (!t->used[i])
			continue;
		if (node.parent != i - 1)
			last = t->fingerprints[node.parent];
		struct fingerprint frame = t->digests[node.frame];
		last.low = combine_hashes(last.low, frame.low);
		last.high = combine_hashes(last.high, frame.high);
		t->fingerprints[i] = last;
	}
}

// Prefetches the locations of the first `depth` nodes of `path`.
static void prefetch_locations(const struct translation *t, size_t depth)
{
	const struct segment *s = t->segment;
	struct rows rows = ROWS(&t->p->locations, LOCATION_KEY_SIZE);
	const uint32_t *slots[BATCH_SIZE];
	size_t count = 0;
	while (depth-- && count < BATCH_SIZE) {
		const struct resolved_frame *resolved =
			&t->resolved_frames[s->nodes.items[t->path[depth]].frame];
		struct location key = { resolved->address, resolved->mapping };
		if (!resolved->location)
			slots[count++] =
				row_index_prefetch_slot(&t->p->indexes->locations, rows, &key);
	}
	for (size_t i = 0; i < count; i++)
		row_index_prefetch_row(rows, slots[i]);
}

static uint32_t add_new_stack(struct translation *t, uint32_t node)
{
	const struct segment *s = t->segment;
	size_t depth = 0;
	for (; node && !t->stacks[node]; node = s->nodes.items[node].parent)
		t->path[depth++] = node;
	prefetch_locations(t, depth);

	uint32_t stack = t->stacks[node];
	while (depth--) {
		uint32_t frame = s->nodes.items[t->path[depth]].frame;
		struct resolved_frame *resolved = &t->resolved_frames[frame];
		if (s->frames.items[frame].type == FRAME_PROCESS_CONTEXT)
			continue;
		if (!resolved->location)
			resolved->location = profile_add_location(
				t->p, resolved->mapping, resolved->address,
				s->frames.items[frame].type, &(struct line){ resolved->function },
				resolved->function != 0);
		stack = resolved->inlined ? code_add_inlined_stack(t->p, stack, resolved->location)
					  : profile_add_stack(t->p, stack, resolved->location);
		t->stacks[t->path[depth]] = stack;
	}
	return stack;
}

static uint32_t add_stack(struct translation *t, uint32_t node)
{
	struct profile_indexes *x = t->p->indexes;
	struct cached_stack key = { t->fingerprints[node] };
	uint32_t id = profile_check_index(t->p, vec_add_unique(&x->stack_cache, &x->fingerprints,
							       &key, sizeof(key.fingerprint)));
	if (t->p->failed)
		return 0;
	struct cached_stack *cached = &x->stack_cache.items[id];
	return cached->stack ?: (cached->stack = add_new_stack(t, node));
}

static uint32_t add_host(struct profile *p, const struct segment_host *from)
{
	struct host host;
	host.id = profile_add_string(p, from->id);
	host.name = profile_add_string(p, from->name);
	host.arch = profile_add_string(p, from->arch);
	host.kernel_release = profile_add_string(p, from->kernel_release);
	host.boot_id = profile_add_string(p, from->boot_id);
	return profile_add_host(p, &host);
}

static string_id add_process_name(struct profile *p, const struct segment_process *from)
{
	struct substring title = process_get_title(from);
	return title.size ? profile_add_bytes(p, title.text, title.size)
			  : profile_add_string(p, from->name);
}

static uint32_t add_program(struct profile *p, const struct segment_process *from)
{
	struct process process = { .name = add_process_name(p, from) };
	process.executable = profile_add_string(p, from->executable);
	return profile_add_process(p, &process);
}

// Returns the label set `published`, extended by the recorded attributes that it lacks.
static uint32_t add_resource(struct translation *t, const struct process_identity *identity,
			     uint32_t published)
{
	const struct {
		const char *key;
		struct substring value;
	} recorded[] = {
		{ KEY_NAMESPACE_NAME, identity->namespace_name },
		{ KEY_POD_NAME, identity->pod_name },
		{ KEY_CONTAINER_NAME, identity->container_name },
		{ KEY_PROCESS_TITLE, identity->title },
	};
	struct profile *p = t->p;
	t->labels.count = 0;
	for (size_t i = 0; i < ARRAY_SIZE(recorded); i++) {
		if (!recorded[i].value.size || profile_find_label(p, published, recorded[i].key))
			continue;
		struct label label = { profile_add_string(p, recorded[i].key) };
		label.value = profile_add_bytes(p, recorded[i].value.text, recorded[i].value.size);
		p->failed |= vec_push(&t->labels, label) < 0;
	}
	if (!t->labels.count)
		return published;
	size_t count;
	const struct label *labels = profile_get_labels(p, published, &count);
	for (size_t i = 0; i < count; i++)
		p->failed |= vec_push(&t->labels, labels[i]) < 0;
	return profile_add_labels(p, t->labels.items, t->labels.count);
}

static uint32_t add_process(struct translation *t, uint32_t index)
{
	const struct segment_process *from = &t->segment->processes.items[index];
	if (t->options.omits_process_ids)
		return add_program(t->p, from);
	const struct process_context *context = &t->contexts[index];
	struct process_identity identity;
	process_identity_derive(from, &identity);
	if (!t->host)
		t->host = add_host(t->p, &t->segment->host);

	struct process process = {
		.start_boot_ns = from->start_boot_ns,
		.pid = from->pid,
		.exec_count = from->exec_count,
		.host = t->host,
		.resource = add_resource(t, &identity, context->resource),
	};
	process.name = add_process_name(t->p, from);
	process.executable = profile_add_string(t->p, from->executable);
	process.cgroup = profile_add_string(t->p, from->cgroup);
	process.service_name =
		context->service_name
			?: profile_add_bytes(t->p, identity.service.text, identity.service.size);
	process.container_id = profile_add_string(t->p, identity.container_id);
	process.pod_uid = profile_add_string(t->p, identity.pod_uid);
	return profile_add_process(t->p, &process);
}

// Interns only the labels with `label_key`.
static uint32_t add_labels_with_key(struct translation *t)
{
	size_t count = 0;
	vec_foreach(label, &t->labels)
		if (strcasecmp(profile_get_string(t->p, label->key), t->options.label_key) == 0)
			t->labels.items[count++] = *label;
	t->labels.count = count;
	return profile_add_linked_labels(t->p, &t->labels, NULL);
}

static string_id add_label_value(struct profile *p, const struct segment_label *label)
{
	_cleanup_(buffer_deinit) struct buffer class_name = {};
	if (streq(label->key, HOTSPOT_CLASS_KEY)) {
		hotspot_append_class_name(&class_name, label->value);
		buffer_le(&class_name, 0, 1);
		p->failed |= class_name.failed;
	}
	const char *value =
		class_name.size && !class_name.failed ? (char *)class_name.data : label->value;
	return label->cut ? profile_printf(p, "%s" TRUNCATION_SUFFIX, value)
			  : profile_add_string(p, value);
}

// Decoding a thread context depends on `process`, so a label set that has one is not cached.
static uint32_t add_labels(struct translation *t, uint32_t index, uint32_t process)
{
	const struct segment_label_set *set = &t->segment->label_sets.items[index];
	struct trace_link link = {};
	bool is_cacheable = true;
	t->labels.count = 0;
	for (uint32_t i = 0; i < set->count; i++) {
		const struct segment_label *from = &t->segment->labels.items[set->first + i];
		if (streq(from->key, THREAD_CONTEXT_KEY)) {
			thread_context_decode(t->p, &t->contexts[process], from->value, &t->labels,
					      &link);
			is_cacheable = false;
			continue;
		}
		if (t->options.label_key && strcasecmp(from->key, t->options.label_key) != 0)
			continue;
		struct label label = { profile_add_string(t->p, from->key) };
		label.value = add_label_value(t->p, from);
		t->p->failed |= vec_push(&t->labels, label) < 0;
	}
	uint32_t labels = t->options.label_key ? add_labels_with_key(t)
					       : profile_add_linked_labels(t->p, &t->labels, &link);
	t->label_sets[index] = is_cacheable ? labels : 0;
	return labels;
}

static _always_inline_ struct sample translate_metadata(struct translation *t,
							const struct segment_sample *from)
{
	const struct segment *s = t->segment;
	const struct segment_thread *thread = &s->threads.items[from->thread];
	if (!t->processes[thread->process])
		t->processes[thread->process] = add_process(t, thread->process);
	if (!t->thread_names[from->thread] && !t->options.omits_threads)
		t->thread_names[from->thread] = profile_add_string(t->p, thread->name);
	uint32_t labels = t->label_sets[from->labels];
	if (from->labels && !labels && !t->options.omits_labels)
		labels = add_labels(t, from->labels, thread->process);

	return (struct sample){
		.process = t->processes[thread->process],
		.tid = t->options.omits_threads ? 0 : thread->tid,
		.thread_name = t->thread_names[from->thread],
		.labels = labels,
		.kind = from->kind,
		.baseline = t->p->adding_baseline,
		.truncated = from->truncated,
		.count = 1 + from->extra_count,
	};
}

static uint32_t translate_stack(struct translation *t, uint32_t node)
{
	if (node && !t->stacks[node])
		t->stacks[node] = add_stack(t, node);
	return t->stacks[node];
}

static uint32_t translate_sample_stack(struct translation *t, const struct segment_sample *from)
{
	struct waker_split split = { translate_stack(t, from->stack) };
	if (!from->waker_type)
		return split.waiter;
	split.marker = profile_add_waker_marker(t->p, from->waker_type, from->waker_truncated);
	split.waker = translate_stack(t, from->waker_stack);
	return profile_join_waker(t->p, split);
}

static void add_batch(struct translation *t, const struct segment_sample *const *from,
		      struct event *events, size_t count)
{
	struct profile *p = t->p;
	const struct profile_indexes *x = p->indexes;
	struct sample samples[BATCH_SIZE];
	const uint32_t *slots[BATCH_SIZE];
	struct rows rows = ROWS(&x->stack_cache, sizeof(struct fingerprint));
	for (size_t i = 0; i < count; i++)
		__builtin_prefetch(&t->fingerprints[from[i]->stack]);
	for (size_t i = 0; i < count; i++)
		slots[i] = row_index_prefetch_slot(&x->fingerprints, rows,
						   &t->fingerprints[from[i]->stack]);
	for (size_t i = 0; i < count; i++)
		row_index_prefetch_row(rows, slots[i]);

	rows = ROWS(&p->samples, SAMPLE_KEY_SIZE);
	for (size_t i = 0; i < count; i++) {
		samples[i] = translate_metadata(t, from[i]);
		samples[i].stack = translate_sample_stack(t, from[i]);
		samples[i].value = events[i].value;
		slots[i] = row_index_prefetch_slot(&x->samples, rows, &samples[i]);
	}
	for (size_t i = 0; i < count; i++)
		row_index_prefetch_row(rows, slots[i]);
	for (size_t i = 0; i < count; i++) {
		events[i].sample = profile_add_sample(p, &samples[i]);
		if (p->keep_events)
			profile_check_index(p, vec_push(&p->events, events[i]));
	}
}

// Loss counters have no timestamps: they are included if the segment overlaps `range`, or if it is
// too damaged to have a time range.
static void add_totals(struct profile *p, const struct segment *s, const struct time_range *range)
{
	uint64_t start = MAX(s->start_unix_ns, range->since_unix_ns);
	uint64_t end = MIN(s->end_unix_ns, range->until_unix_ns ?: UINT64_MAX);
	if (s->end_unix_ns && start > end)
		return;
	if (s->end_unix_ns)
		profile_extend_time_range(p, start, end);
	p->period_ns = p->period_ns ?: s->period_ns;
	profile_add_losses(p, s->lost, s->incidents);
}

static struct segment_import complete_options(const struct segment_import *from)
{
	static const struct time_range unbounded;
	struct segment_import options = *from;
	options.range = options.range ?: &unbounded;

	// These two labels are derived from labels with other keys.
	const char *key = options.label_key ?: "";
	if (strcasecmp(key, LABEL_TRACE_ID) == 0 || strcasecmp(key, LABEL_SPAN_ID) == 0)
		options.label_key = NULL;
	return options;
}

int profile_import_segment(struct profile *p, const struct segment *s,
			   const struct segment_import *options)
{
	_cleanup_(translation_deinit) struct translation t = { p, s, complete_options(options) };
	add_totals(p, s, t.options.range);
	if (!s->samples.count ||
	    (options->selected && !memchr(options->selected, true, s->samples.count)))
		return 0;

	if (translation_allocate(&t) < 0)
		return -ENOMEM;
	mark_used(&t);
	resolve_frames(&t);
	compute_fingerprints(&t);
	process_contexts_read(p, s, t.contexts);

	const struct segment_sample *batch[BATCH_SIZE];
	struct event events[BATCH_SIZE];
	for (size_t next = 0; next < s->samples.count && !p->failed;) {
		size_t count = 0;
		for (; next < s->samples.count && count < BATCH_SIZE; next++)
			if (select_sample(&t, next, &events[count]))
				batch[count++] = &s->samples.items[next];
		add_batch(&t, batch, events, count);
	}
	return p->failed ? -ENOMEM : 0;
}

int profile_add_segment_metadata(struct profile *p, const struct segment *s,
				 const struct segment_import *options, uint32_t *ret_indexes)
{
	_cleanup_(translation_deinit) struct translation t = { p, s, complete_options(options) };
	// By thread: the result for its samples without labels.
	_cleanup_free_ uint32_t *unlabeled = calloc(s->threads.count + 1, sizeof(*unlabeled));
	if (!unlabeled || translation_allocate(&t) < 0)
		return -ENOMEM;
	process_contexts_read(p, s, t.contexts);

	for (size_t i = 0; i < s->samples.count && !p->failed; i++) {
		const struct segment_sample *from = &s->samples.items[i];
		if (!select_sample(&t, i, &(struct event){}))
			continue;
		bool has_labels = from->labels && !options->omits_labels;
		if (!has_labels && unlabeled[from->thread]) {
			ret_indexes[i] = unlabeled[from->thread];
			p->samples.items[ret_indexes[i] - 1].count += 1 + from->extra_count;
			continue;
		}
		struct sample sample = translate_metadata(&t, from);
		ret_indexes[i] = 1 + profile_add_sample(p, &sample);
		if (!has_labels)
			unlabeled[from->thread] = ret_indexes[i];
	}
	return p->failed ? -ENOMEM : 0;
}
