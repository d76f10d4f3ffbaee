// Decodes a segment, and salvages a damaged one.
//
// Records refer to table entries by id. A damaged block leaves a gap in the ids, whose size the
// next valid block states, so each table has a map from stored ids to decoded indexes.
#include "format/block.h"
#include "format/records.h"
#include "format/salvage.h"
#include "format/segment.h"

// As a map value: the declaration was lost. As a flag on a node index: the node's root was lost.
#define MISSING (UINT32_C(1) << 31)

// These limits bound the memory and the output that a small file can cause. The recorder ends a
// segment before it reaches any of them.
#define LABELS_MAX (UINT32_C(1) << 20)
#define LABELS_PER_SET_MAX 1024

static const struct {
	uint32_t count;
	const char *description;
} TABLE_LIMITS[TABLE_COUNT] = {
	[TABLE_FILES] = { 1 << 14, "16,384 files" },
	[TABLE_PROCESSES] = { 1 << 18, "262,144 processes" },
	[TABLE_THREADS] = { 1 << 18, "262,144 threads" },
	[TABLE_LABEL_SETS] = { 1 << 18, "262,144 label sets" },
	[TABLE_FRAMES] = { 1 << 21, "2,097,152 distinct frames" },
	[TABLE_NODES] = { 1 << 22, "4,194,304 stack nodes" },
	[TABLE_CODES] = { 1 << 18, "262,144 code records" },
	[TABLE_EXTENDED_FRAMES] = { 1 << 21, "2,097,152 distinct frames" },
	[TABLE_EXTENDED_NODES] = { 1 << 22, "4,194,304 stack nodes" },
};

struct segment_storage {
	VEC(void *) blocks; // decompressed; the strings point into them
};

// Maps stored ids to indexes. The first `identity_count` ids, before any gap, map to themselves.
struct id_map {
	uint32_t count, identity_count;
	VEC(uint32_t) indexes;
};

struct decoder {
	struct segment *segment;
	struct id_map maps[TABLE_COUNT];
	uint32_t unknown_thread; // MISSING until a sample needs it
	VEC(uint16_t) depths;	 // by node index
	uint64_t raw_bytes, stack_frame_count;
	uint64_t gap_budget;	   // ids that gaps may still consume; bounds work by input size
	uint64_t samples_consumed; // decoded or skipped
	uint64_t accounted;	   // samples and losses, according to the block headers
	uint64_t header_samples;   // the samples in `accounted`
	uint64_t start_us;	   // from the block's position record
	size_t block_first_sample; // index of the block's first basic sample
	enum stream stream;	   // of the samples record being read
	VEC(struct segment_sample) extended_samples;
	bool has_header, has_position;
};

const char *bundle_state_name(enum bundle_state state)
{
	static const char *const names[BUNDLE_STATE_COUNT] = {
		"unfinished", "full",	  "names",  "unreachable", "not_elf",
		"failed",     "no_space", "hidden", "function",
	};
	return names[state];
}

int segment_new(struct segment **ret)
{
	_cleanup_(segment_freep) struct segment *s = calloc(1, sizeof(*s));
	if (!s || !(s->storage = calloc(1, sizeof(*s->storage))) ||
	    vec_push(&s->nodes, (struct segment_node){}) < 0 ||
	    vec_push(&s->label_sets, (struct segment_label_set){}) < 0)
		return -ENOMEM;
	s->host = (struct segment_host){ "", "", "", "", "", "" };
	*ret = take_ptr(&s);
	return 0;
}

void segment_free(struct segment *s)
{
	if (!s)
		return;
	if (s->storage) {
		vec_foreach(block, &s->storage->blocks)
			free(*block);
		vec_deinit(&s->storage->blocks);
		free(s->storage);
	}
	vec_deinit(&s->files);
	vec_deinit(&s->processes);
	vec_deinit(&s->threads);
	vec_deinit(&s->codes);
	vec_deinit(&s->frames);
	vec_deinit(&s->nodes);
	vec_deinit(&s->labels);
	vec_deinit(&s->label_sets);
	vec_deinit(&s->samples);
	free(s);
}

static void decoder_deinit(struct decoder *d)
{
	segment_free(d->segment);
	vec_deinit(&d->depths);
	vec_deinit(&d->extended_samples);
	for (int table = 0; table < TABLE_COUNT; table++)
		vec_deinit(&d->maps[table].indexes);
}

static int exceed_limit(struct decoder *d, const char *description)
{
	d->segment->exceeded_limit = d->segment->exceeded_limit ?: description;
	return -EBADMSG;
}

// Assigns the table's next id to `index`.
static inline int assign_id(struct decoder *d, enum table table, uint32_t index)
{
	struct id_map *map = &d->maps[table];
	if (map->count >= TABLE_LIMITS[table].count)
		return exceed_limit(d, TABLE_LIMITS[table].description);
	if (map->count++ != map->identity_count || index != map->identity_count)
		return vec_push(&map->indexes, index);
	map->identity_count++;
	return 0;
}

// Returns the index for the id `stored`. An id that was never assigned fails `c`.
static inline uint32_t lookup_index(const struct decoder *d, enum table table, uint64_t stored,
				    struct cursor *c)
{
	const struct id_map *map = &d->maps[table];
	if (stored < map->count)
		return stored < map->identity_count
			       ? stored
			       : map->indexes.items[stored - map->identity_count];
	cursor_fail(c);
	return MISSING;
}

static inline uint32_t read_reference(const struct decoder *d, enum table table, struct cursor *c)
{
	return lookup_index(d, table, cursor_uleb(c), c);
}

static bool has_one_based_ids(enum table table)
{
	return table == TABLE_NODES || table == TABLE_EXTENDED_NODES || table == TABLE_LABEL_SETS ||
	       table == TABLE_CODES;
}

struct position {
	uint64_t start_unix_ns, duration_ns, period_ns;
	uint64_t samples_before, counts[TABLE_COUNT];
	struct segment_recording recording;
};

static int parse_position(struct cursor *c, struct position *ret)
{
	*ret = (struct position){ .start_unix_ns = cursor_uleb(c) };
	ret->duration_ns = cursor_uleb(c);
	ret->period_ns = cursor_uleb(c);
	ret->samples_before = cursor_uleb(c);
	for (int table = 0; table < TABLE_EXTENDED_FRAMES; table++)
		ret->counts[table] = cursor_uleb(c) + has_one_based_ids(table);
	if (c->left) { // Release 0.1.0 wrote no further fields.
		ret->recording.start_unix_ns = cursor_uleb(c);
		ret->recording.is_interrupted = c->left && cursor_uleb(c) & POSITION_INTERRUPTED;
	}
	for (int table = TABLE_EXTENDED_FRAMES; table < TABLE_COUNT; table++)
		ret->counts[table] = (c->left ? cursor_uleb(c) : 0) + has_one_based_ids(table);
	bool overflows =
		ret->start_unix_ns > INT64_MAX || ret->duration_ns > INT64_MAX - ret->start_unix_ns;
	return c->failed || overflows ? -EBADMSG : 0;
}

static int read_position(struct decoder *d, struct cursor *c)
{
	struct position position;
	if (parse_position(c, &position) < 0 || position.samples_before < d->samples_consumed)
		return -EBADMSG;
	for (int table = 0; table < TABLE_COUNT; table++) {
		if (position.counts[table] < d->maps[table].count)
			return -EBADMSG;
		if (position.counts[table] > TABLE_LIMITS[table].count)
			return exceed_limit(d, TABLE_LIMITS[table].description);
	}
	for (int table = 0; table < TABLE_COUNT; table++)
		for (; d->maps[table].count < position.counts[table]; d->gap_budget--) {
			int r = d->gap_budget ? assign_id(d, table, MISSING) : -EBADMSG;
			if (r < 0)
				return r;
		}

	struct segment *s = d->segment;
	uint64_t start = position.start_unix_ns;
	s->start_unix_ns = d->has_position ? MIN(s->start_unix_ns, start) : start;
	s->end_unix_ns = MAX(s->end_unix_ns, start + position.duration_ns);
	s->period_ns = position.period_ns;
	s->recording = position.recording;
	d->samples_consumed = position.samples_before;
	d->start_us = start / NS_PER_US;
	d->block_first_sample = s->samples.count;
	d->has_position = true;
	return 0;
}

static int read_host(struct decoder *d, struct cursor *c)
{
	struct segment_host host;
	host.id = cursor_string(c);
	host.name = cursor_string(c);
	host.arch = cursor_string(c);
	host.kernel_release = cursor_string(c);
	host.boot_id = cursor_string(c);
	host.recorder_version = cursor_string(c);
	if (!c->failed)
		d->segment->host = host;
	return 0;
}

static int read_identity(struct cursor *c, struct file_identity *id)
{
	cursor_copy(c, id->htlhash, HTLHASH_SIZE);
	uint64_t gnu_size = cursor_uleb(c);
	if (gnu_size > GNU_BUILD_ID_MAX)
		return -EBADMSG;
	id->gnu_build_id_size = gnu_size;
	cursor_copy(c, id->gnu_build_id, gnu_size);

	const char *go_build_id = cursor_string(c);
	uint64_t code_count = cursor_uleb(c);
	if (strlen(go_build_id) > GO_BUILD_ID_MAX || code_count > CODE_RANGES_MAX)
		return -EBADMSG;
	memcpy(id->go_build_id, go_build_id, strlen(go_build_id) + 1);
	id->code_count = code_count;
	for (uint32_t i = 0; i < id->code_count; i++) {
		id->code[i].file_off = cursor_uleb(c);
		id->code[i].elf_vaddr = cursor_uleb(c);
		id->code[i].size = cursor_uleb(c);
	}
	return c->failed ? -EBADMSG : 0;
}

static int read_file(struct decoder *d, struct cursor *c)
{
	uint64_t stored = cursor_uleb(c);
	struct segment_file file = { .path = cursor_string(c) };
	uint64_t bundle = cursor_uleb(c);
	file.bundle = bundle < BUNDLE_STATE_COUNT ? bundle : BUNDLE_UNFINISHED;
	cursor_copy(c, file.content_id.bytes, CONTENT_ID_SIZE);
	if (read_identity(c, &file.identity) < 0 || stored > d->maps[TABLE_FILES].count)
		return -EBADMSG;

	struct segment *s = d->segment;
	struct id_map *map = &d->maps[TABLE_FILES];
	if (stored == map->count)
		return assign_id(d, TABLE_FILES, s->files.count) ?: vec_push(&s->files, file);
	uint32_t index = lookup_index(d, TABLE_FILES, stored, c);
	if (index != MISSING) {
		s->files.items[index] = file;
		return 0;
	}
	map->indexes.items[stored - map->identity_count] = s->files.count;
	return vec_push(&s->files, file);
}

static int read_process(struct decoder *d, struct cursor *c)
{
	struct segment_process process;
	process.pid = cursor_uleb(c);
	process.exec_count = cursor_uleb(c);
	process.start_boot_ns = cursor_uleb(c);
	process.name = cursor_string(c);
	process.executable = cursor_string(c);
	process.cgroup = cursor_string(c);
	process.service_name = cursor_string(c);
	process.invoked_path = c->left ? cursor_string(c) : "";
	process.title = c->left ? cursor_string(c) : "";
	process.pod_directory = c->left ? cursor_string(c) : "";
	process.container_log = c->left ? cursor_string(c) : "";
	if (c->failed)
		return -EBADMSG;
	return assign_id(d, TABLE_PROCESSES, d->segment->processes.count)
		       ?: vec_push(&d->segment->processes, process);
}

static int read_thread(struct decoder *d, struct cursor *c)
{
	struct segment_thread thread;
	thread.process = read_reference(d, TABLE_PROCESSES, c);
	thread.tid = cursor_uleb(c);
	thread.name = cursor_string(c);
	if (c->failed || thread.process == MISSING)
		return assign_id(d, TABLE_THREADS, MISSING);
	return assign_id(d, TABLE_THREADS, d->segment->threads.count)
		       ?: vec_push(&d->segment->threads, thread);
}

static int read_labels(struct decoder *d, struct cursor *c)
{
	struct segment *s = d->segment;
	uint64_t count = cursor_uleb(c);
	if (count > LABELS_PER_SET_MAX)
		return exceed_limit(d, "1,024 labels in a sample");
	if (count > LABELS_MAX - s->labels.count)
		return exceed_limit(d, "1,048,576 labels");
	struct segment_label_set set = { .first = s->labels.count, .count = count };
	for (uint32_t i = 0; i < set.count; i++) {
		struct segment_label label;
		label.key = cursor_string(c);
		label.value = cursor_string(c);
		label.cut = cursor_uleb(c) & 1;
		int r = c->failed ? -EBADMSG : vec_push(&s->labels, label);
		if (r < 0)
			return r;
	}
	return assign_id(d, TABLE_LABEL_SETS, s->label_sets.count) ?: vec_push(&s->label_sets, set);
}

static int read_code(struct decoder *d, struct cursor *c)
{
	struct segment *s = d->segment;
	return assign_id(d, TABLE_CODES, s->codes.count + 1)
		       ?: vec_push(&s->codes, (struct segment_code){ c->pos, c->left });
}

static int read_frame(struct decoder *d, struct cursor *columns, uint32_t *ret)
{
	uint64_t stored = cursor_uleb(&columns[COLUMN_FRAME]);
	if (stored) {
		*ret = lookup_index(d, get_frame_table(d->stream), stored - 1,
				    &columns[COLUMN_FRAME]);
		return 0;
	}
	struct segment_frame frame;
	frame.file = read_reference(d, TABLE_FILES, &columns[COLUMN_FRAME_FILE]);
	uint64_t type = cursor_uleb(&columns[COLUMN_FRAME_TYPE]);
	frame.type = type < FRAME_TYPE_COUNT ? type : FRAME_UNKNOWN;
	frame.file_off = cursor_uleb(&columns[COLUMN_FRAME_OFFSET]);
	uint32_t code = read_reference(d, TABLE_CODES, &columns[COLUMN_FRAME_CODE]);
	frame.code = code;

	*ret = frame.file == MISSING || code == MISSING ? MISSING : d->segment->frames.count;
	int r = assign_id(d, get_frame_table(d->stream), *ret);
	return r < 0 || *ret == MISSING ? r : vec_push(&d->segment->frames, frame);
}

// Checks the limits for a new stack of `new_node_count` nodes below the node `prefix`, and reserves
// capacity for them.
static int reserve_stack(struct decoder *d, uint32_t prefix, uint64_t new_node_count)
{
	uint64_t depth = d->depths.items[prefix] + new_node_count;
	if (depth > SEGMENT_DEPTH_MAX)
		return exceed_limit(d, "8,192 frames in a stack");
	d->stack_frame_count += depth;
	if (d->stack_frame_count > SEGMENT_STACK_FRAMES_MAX)
		return exceed_limit(d, "67,108,864 frames in all distinct stacks");
	return vec_reserve(&d->depths, new_node_count)
		       ?: vec_reserve(&d->segment->nodes, new_node_count);
}

// A damaged stack retains the frames between its leaf and the first missing node or frame.
static int read_stack(struct decoder *d, struct cursor *columns, uint32_t *ret)
{
	struct segment *s = d->segment;
	uint32_t node = read_reference(d, get_node_table(d->stream), &columns[COLUMN_PREFIX_NODE]);
	uint64_t new_node_count = cursor_uleb(&columns[COLUMN_NEW_NODE_COUNT]);
	if (new_node_count > columns[COLUMN_FRAME].left)
		return -EBADMSG;
	int r = new_node_count ? reserve_stack(d, node & ~MISSING, new_node_count) : 0;
	if (r < 0)
		return r;
	for (; new_node_count; new_node_count--) {
		struct segment_node child = { .parent = node & ~MISSING };
		r = read_frame(d, columns, &child.frame);
		if (r < 0)
			return r;
		node = child.frame == MISSING ? MISSING : s->nodes.count | (node & MISSING);
		r = assign_id(d, get_node_table(d->stream), node);
		if (r < 0)
			return r;
		if (child.frame == MISSING)
			continue;
		s->nodes.items[s->nodes.count++] = child;
		d->depths.items[d->depths.count++] = d->depths.items[child.parent] + 1;
	}
	*ret = node;
	return 0;
}

static int mark_damaged(struct decoder *d, struct segment_sample *sample)
{
	struct segment *s = d->segment;
	if (sample->thread == MISSING && d->unknown_thread == MISSING) {
		d->unknown_thread = s->threads.count;
		if (vec_push(&s->threads, (struct segment_thread){ s->processes.count, 0, "" }) <
			    0 ||
		    vec_push(&s->processes, (struct segment_process){ 0, 0, 0, "", "", "", "", "",
								      "", "", "" }) < 0)
			return -ENOMEM;
	}
	if (sample->thread == MISSING)
		sample->thread = d->unknown_thread;
	sample->stack &= ~MISSING;
	sample->labels &= ~MISSING;
	sample->truncated = TRUNCATED_DAMAGED;
	return 0;
}

static int read_sample(struct decoder *d, struct cursor *columns, uint64_t *time_us,
		       struct segment_sample *ret)
{
	*time_us += zigzag_decode(cursor_uleb(&columns[COLUMN_TIME]));
	uint64_t kind = cursor_uleb(&columns[COLUMN_KIND]);
	uint64_t truncated = cursor_uleb(&columns[COLUMN_TRUNCATION]);
	uint64_t extra_count =
		columns[COLUMN_EXTRA_COUNT].left ? cursor_uleb(&columns[COLUMN_EXTRA_COUNT]) : 0;
	if (get_stream(kind) != d->stream || extra_count > SEGMENT_EXTRA_COUNT_MAX ||
	    *time_us > INT64_MAX / NS_PER_US)
		return -EBADMSG;
	*ret = (struct segment_sample){
		.time_unix_ns = *time_us * NS_PER_US,
		.value = cursor_uleb(&columns[COLUMN_VALUE]),
		.thread = read_reference(d, TABLE_THREADS, &columns[COLUMN_THREAD]),
		.labels = read_reference(d, TABLE_LABEL_SETS, &columns[COLUMN_LABELS]),
		.kind = kind == ROW_KIND_WAKER ? kind : MIN(kind, SAMPLE_KIND_COUNT),
		.truncated = truncated < TRUNCATION_COUNT ? truncated : TRUNCATED_DAMAGED,
		.extra_count = kind >= SAMPLE_PROBE ? extra_count : 0,
	};
	int r = read_stack(d, columns, &ret->stack);
	if (r == 0 && (ret->thread | ret->labels | ret->stack) & MISSING)
		r = mark_damaged(d, ret);
	return r;
}

// A waker of an unknown type is ignored.
static int attach_waker(struct decoder *d, const struct segment_sample *row)
{
	const struct segment *s = d->segment;
	if (row->value >= s->samples.count - d->block_first_sample)
		return -EBADMSG;
	struct segment_sample *wait = &s->samples.items[d->block_first_sample + row->value];
	if (wait->kind == SAMPLE_OFF_CPU && row->extra_count &&
	    row->extra_count < WAKER_TYPE_COUNT) {
		wait->waker_type = row->extra_count;
		wait->waker_truncated = row->truncated;
		wait->waker_stack = row->stack;
	}
	d->samples_consumed--;
	return 0;
}

// Moves `count` samples from the spare capacity of the segment's array to `d->extended_samples`. A
// kind from a later release is dropped, and so counts as damaged.
static int store_extended_samples(struct decoder *d, size_t count)
{
	const struct segment *s = d->segment;
	int r = vec_reserve(&d->extended_samples, count);
	for (size_t i = s->samples.count; i < s->samples.count + count && r == 0; i++)
		if (s->samples.items[i].kind == ROW_KIND_WAKER)
			r = attach_waker(d, &s->samples.items[i]);
		else if (s->samples.items[i].kind < SAMPLE_KIND_COUNT)
			r = vec_push(&d->extended_samples, s->samples.items[i]);
	return r;
}

static int read_samples(struct decoder *d, struct cursor *c)
{
	struct segment *s = d->segment;
	uint64_t count = cursor_uleb(c);
	struct cursor columns[COLUMN_COUNT];
	for (int column = 0; column < COLUMN_COUNT; column++)
		columns[column] = cursor_split(
			c, column == COLUMN_EXTRA_COUNT && !c->left ? 0 : cursor_uleb(c));
	if (c->failed || count > columns[COLUMN_TIME].left)
		return -EBADMSG;
	if (count > SEGMENT_SAMPLES_MAX - s->samples.count - d->extended_samples.count)
		return exceed_limit(d, "1,048,576 samples");

	int r = vec_reserve(&s->samples, count);
	uint64_t time_us = d->start_us;
	for (uint64_t i = 0; i < count && r == 0; i++)
		r = read_sample(d, columns, &time_us, &s->samples.items[s->samples.count + i]);
	for (int column = 0; column < COLUMN_COUNT && r == 0; column++)
		if (columns[column].failed)
			r = -EBADMSG;
	if (r < 0)
		return r;
	d->samples_consumed += count;
	if (d->stream == STREAM_EXTENDED)
		return store_extended_samples(d, count);
	s->samples.count += count;
	return 0;
}

// A counter that this release does not know is added to `fallback`, if that is below `count`.
static int read_counter(struct cursor *c, uint64_t *counters, size_t count, size_t fallback)
{
	uint64_t counter = cursor_uleb(c), amount = cursor_uleb(c);
	if (counter >= count)
		counter = fallback;
	if (counter >= count)
		return 0;
	if (amount > SEGMENT_LOST_MAX - counters[counter])
		return -EBADMSG;
	counters[counter] += amount;
	return 0;
}

static int read_record(struct decoder *d, uint64_t type, struct cursor *c)
{
	switch (type) {
	case RECORD_POSITION:
		return read_position(d, c);
	case RECORD_HOST:
		return read_host(d, c);
	case RECORD_FILE:
		return read_file(d, c);
	case RECORD_PROCESS:
		return read_process(d, c);
	case RECORD_THREAD:
		return read_thread(d, c);
	case RECORD_LABELS:
		return read_labels(d, c);
	case RECORD_CODE:
		return read_code(d, c);
	case RECORD_SAMPLES:
	case RECORD_EXTENDED_SAMPLES:
		d->stream = type == RECORD_SAMPLES ? STREAM_BASIC : STREAM_EXTENDED;
		return read_samples(d, c);
	case RECORD_LOSS:
		return read_counter(c, d->segment->lost, LOSS_COUNT, LOST_DAMAGED);
	case RECORD_INCIDENT:
		return read_counter(c, d->segment->incidents, INCIDENT_COUNT, INCIDENT_COUNT);
	}
	return 0;
}

// A malformed record invalidates the remainder of its block.
static int read_records(struct decoder *d, struct cursor c)
{
	for (bool first = true; c.left; first = false) {
		uint64_t type = cursor_uleb(&c);
		struct cursor body = cursor_split(&c, cursor_uleb(&c));
		if (c.failed || first != (type == RECORD_POSITION))
			return -EBADMSG;
		int r = read_record(d, type, &body);
		if (r < 0 || body.failed)
			return r < 0 ? r : -EBADMSG;
	}
	return 0;
}

// On success the caller frees *ret.
static int decompress_block(const struct block *block, void **ret)
{
	// Reused, because creating a context executes CPUID, which in a VM takes as long as
	// decoding a small segment.
	static _Thread_local ZSTD_DCtx *zstd;
	zstd = zstd ?: ZSTD_createDCtx();
	_cleanup_free_ void *raw = malloc(block->raw_size + 1);
	if (!zstd || !raw)
		return -ENOMEM;
	if (ZSTD_decompressDCtx(zstd, raw, block->raw_size, block->payload.pos,
				block->payload.left) != block->raw_size)
		return -EBADMSG;
	*ret = take_ptr(&raw);
	return 0;
}

static int read_block(struct decoder *d, const struct block *block)
{
	struct segment *s = d->segment;
	if (block->state == BLOCK_NEWER_VERSION)
		return -EPROTONOSUPPORT;

	// After a power failure, a file can contain stale blocks of another file.
	if (block->state == BLOCK_GARBAGE || (d->has_header && block->sequence != s->sequence) ||
	    block->samples + block->lost < d->accounted)
		return -EBADMSG;
	d->has_header = true;
	s->sequence = block->sequence;
	d->accounted = block->samples + block->lost;
	d->header_samples = block->samples;
	if (block->state == BLOCK_CORRUPT)
		return -EBADMSG;
	if (block->raw_size > SEGMENT_BYTES_MAX - d->raw_bytes)
		return exceed_limit(d, "64 MiB after decompression");
	d->raw_bytes += block->raw_size;

	void *raw;
	int r = vec_reserve(&s->storage->blocks, 1) ?: decompress_block(block, &raw);
	if (r < 0)
		return r;
	s->storage->blocks.items[s->storage->blocks.count++] = raw;
	s->finished = block->last;
	return read_records(d, cursor_of(raw, block->raw_size));
}

static void finalize_segment(struct segment *s, uint64_t accounted)
{
	uint64_t decoded_count = s->samples.count + counts_sum(s->lost, LOSS_COUNT);
	if (accounted > decoded_count)
		s->lost[LOST_DAMAGED] += accounted - decoded_count;

	// A sample can be consumed just after the end of the segment during which it was taken.
	vec_foreach(sample, &s->samples) {
		s->start_unix_ns = MIN(s->start_unix_ns, sample->time_unix_ns);
		s->end_unix_ns = MAX(s->end_unix_ns, sample->time_unix_ns + 1);
	}
}

int segment_decode(const void *bytes, size_t size, uint64_t filename_count, struct segment **ret)
{
	_cleanup_(decoder_deinit) struct decoder d = {
		.unknown_thread = MISSING,
		.gap_budget = 16 * KIB + 64 * (uint64_t)size,
	};
	if (segment_new(&d.segment) < 0 || vec_push(&d.depths, 0) < 0)
		return -ENOMEM;
	for (int table = 0; table < TABLE_COUNT; table++)
		if (has_one_based_ids(table) && assign_id(&d, table, 0) < 0)
			return -ENOMEM;

	// Incremental growth would take as long as decoding. Unused capacity is never faulted in.
	size_t node_capacity = MIN(2 * size, TABLE_LIMITS[TABLE_NODES].count);
	if (vec_reserve(&d.segment->nodes, node_capacity) < 0 ||
	    vec_reserve(&d.depths, node_capacity) < 0 ||
	    vec_reserve(&d.segment->frames, MIN(size / 4, TABLE_LIMITS[TABLE_FRAMES].count)) < 0 ||
	    vec_reserve(&d.segment->samples, MIN(filename_count, size)) < 0)
		return -ENOMEM;

	struct cursor remainder = cursor_of(bytes, size), trailing_garbage = {};
	for (struct block block; block_next(&remainder, &block);) {
		int r = read_block(&d, &block);
		if (r == -EBADMSG)
			d.segment->damaged_bytes += block.size;
		else if (r < 0)
			return r;
		if (block.state == BLOCK_GARBAGE && !remainder.left)
			trailing_garbage = cursor_at(cursor_of(bytes, size), size - block.size);
	}
	uint64_t salvaged_count =
		salvage_count(trailing_garbage, d.segment->start_unix_ns, d.header_samples);
	if (!d.has_header && !salvaged_count)
		return -EBADMSG;

	// The order of the samples then does not depend on the block boundaries.
	vec_foreach(sample, &d.extended_samples)
		if (vec_push(&d.segment->samples, *sample) < 0)
			return -ENOMEM;

	// A file name that was assigned after a crash includes only the counts in the headers.
	finalize_segment(d.segment, salvaged_count ? MAX(filename_count, d.accounted + salvaged_count)
				   : filename_count ?: d.accounted);
	*ret = take_ptr(&d.segment);
	return 0;
}

int segment_peek(const void *bytes, size_t size, struct segment **ret)
{
	struct block last = {};
	struct cursor remainder = cursor_of(bytes, size);
	for (struct block block; block_next(&remainder, &block); last = block)
		if (block.state != BLOCK_VALID || (last.size && block.sequence != last.sequence))
			return -EBADMSG;
	_cleanup_free_ void *raw = NULL;
	if (!last.last || last.raw_size > SEGMENT_BYTES_MAX || decompress_block(&last, &raw) < 0)
		return -EBADMSG;

	struct cursor c = cursor_of(raw, last.raw_size);
	uint64_t type = cursor_uleb(&c);
	c = cursor_split(&c, cursor_uleb(&c));
	struct position position;
	int r = type == RECORD_POSITION ? parse_position(&c, &position) ?: segment_new(ret)
					: -EBADMSG;
	if (r < 0)
		return r;
	(*ret)->start_unix_ns = position.start_unix_ns;
	(*ret)->end_unix_ns = position.start_unix_ns + position.duration_ns;
	(*ret)->recording = position.recording;
	(*ret)->finished = true;
	return 0;
}
