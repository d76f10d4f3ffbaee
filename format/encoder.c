#include "format/encoder.h"

// The host record is written twice, so that it survives one damaged block.
enum {
	BLOCKS_WITH_HOST = 2
};

// The nodes that one sample adds form a branch: each except the first is the child of the previous
// node. Only the first therefore needs a hash table entry.
#define STARTS_BRANCH (UINT32_C(1) << 31)

struct branch_key {
	struct segment_frame frame;
	uint32_t parent;
};

#define BRANCH_KEY_SIZE (offsetof(struct branch_key, parent) + sizeof(uint32_t))

void encoder_release_tables(struct encoder *e)
{
	for (int stream = 0; stream < STREAM_COUNT; stream++) {
		vec_deinit(&e->streams[stream].nodes);
		vec_deinit(&e->streams[stream].branches);
	}
	for (int table = 0; table < TABLE_COUNT; table++)
		interner_deinit(&e->tables[table]);
}

void encoder_deinit(struct encoder *e)
{
	encoder_release_tables(e);
	for (int stream = 0; stream < STREAM_COUNT; stream++)
		for (int column = 0; column < COLUMN_COUNT; column++)
			buffer_deinit(&e->streams[stream].columns[column]);
	buffer_deinit(&e->records);
	buffer_deinit(&e->scratch);
}

static void put_string(struct buffer *b, const char *text)
{
	buffer_append(b, text, strlen(text) + 1);
}

// Appends `part` to `out` with a length prefix, and empties `part`.
static void put_sized(struct buffer *out, struct buffer *part)
{
	buffer_uleb(out, part->size);
	buffer_append(out, part->data, part->size);
	out->failed |= part->failed;
	part->size = 0;
}

static void put_record(struct buffer *out, enum record_type type, struct buffer *body)
{
	buffer_uleb(out, type);
	put_sized(out, body);
}

// Returns true if `key` was inserted.
static inline bool intern_key(struct encoder *e, enum table table, const void *key, size_t size,
			      uint32_t *ret_id)
{
	*ret_id = 0;
	int r = interner_add(&e->tables[table], key, size, ret_id);
	e->failed |= r < 0;
	e->counts[table] += r > 0;
	return r > 0;
}

// Writes the record in the scratch buffer, unless the segment has an identical one. Returns its id.
static uint32_t declare_record(struct encoder *e, enum table table, enum record_type type)
{
	uint32_t id;
	if (intern_key(e, table, e->scratch.data, e->scratch.size, &id))
		put_record(&e->records, type, &e->scratch);
	e->scratch.size = 0;
	return id;
}

void encoder_update_file(struct encoder *e, uint32_t index, const struct segment_file *file)
{
	const struct file_identity *id = &file->identity;
	struct buffer *b = &e->scratch;
	buffer_uleb(b, index);
	put_string(b, file->path);
	buffer_uleb(b, file->bundle);
	buffer_append(b, file->content_id.bytes, CONTENT_ID_SIZE);
	buffer_append(b, id->htlhash, HTLHASH_SIZE);
	buffer_uleb(b, id->gnu_build_id_size);
	buffer_append(b, id->gnu_build_id, id->gnu_build_id_size);
	put_string(b, id->go_build_id);
	buffer_uleb(b, id->code_count);
	for (uint32_t i = 0; i < id->code_count; i++) {
		buffer_uleb(b, id->code[i].file_off);
		buffer_uleb(b, id->code[i].elf_vaddr);
		buffer_uleb(b, id->code[i].size);
	}
	put_record(&e->records, RECORD_FILE, b);
}

uint32_t encoder_add_file(struct encoder *e, const struct segment_file *file)
{
	encoder_update_file(e, e->counts[TABLE_FILES], file);
	return e->counts[TABLE_FILES]++;
}

uint32_t encoder_add_thread(struct encoder *e, const struct segment_process *process, uint32_t tid,
			    const char *name)
{
	struct buffer *b = &e->scratch;
	buffer_uleb(b, process->pid);
	buffer_uleb(b, process->exec_count);
	buffer_uleb(b, process->start_boot_ns);
	put_string(b, process->name);
	put_string(b, process->executable);
	put_string(b, process->cgroup);
	put_string(b, process->service_name);
	put_string(b, process->invoked_path);
	put_string(b, process->title);
	put_string(b, process->pod_directory);
	put_string(b, process->container_log);
	uint32_t process_index = declare_record(e, TABLE_PROCESSES, RECORD_PROCESS);

	buffer_uleb(b, process_index);
	buffer_uleb(b, tid);
	put_string(b, name);
	return declare_record(e, TABLE_THREADS, RECORD_THREAD);
}

uint32_t encoder_add_labels(struct encoder *e, const struct segment_label *labels, size_t count)
{
	if (!count)
		return 0;
	buffer_uleb(&e->scratch, count);
	for (size_t i = 0; i < count; i++) {
		put_string(&e->scratch, labels[i].key);
		put_string(&e->scratch, labels[i].value);
		buffer_uleb(&e->scratch, labels[i].cut);
	}
	return 1 + declare_record(e, TABLE_LABEL_SETS, RECORD_LABELS);
}

uint32_t encoder_add_code(struct encoder *e, const struct segment_code *code)
{
	buffer_append(&e->scratch, code->bytes, code->size);
	return 1 + declare_record(e, TABLE_CODES, RECORD_CODE);
}

// Returns the child of `parent` that has `frame`, or 0.
static uint32_t find_child(const struct encoder *e, enum stream stream, uint32_t parent,
			   const struct segment_frame *frame)
{
	const struct encoder_stream *s = &e->streams[stream];
	const struct interner *frames = &e->tables[get_frame_table(stream)];
	uint32_t next = parent < s->nodes.count ? s->nodes.items[parent] : STARTS_BRANCH;
	if (!(next & STARTS_BRANCH) &&
	    memcmp(interner_key(frames, next), frame, sizeof(*frame)) == 0)
		return parent + 1;

	struct branch_key key = { *frame, parent };
	uint32_t branch;
	return interner_find(&e->tables[get_node_table(stream)], &key, BRANCH_KEY_SIZE, &branch)
		       ? s->branches.items[branch]
		       : 0;
}

static uint32_t put_frame(struct encoder *e, enum stream stream, const struct segment_frame *frame)
{
	struct encoder_stream *s = &e->streams[stream];
	uint32_t id;
	bool is_new = intern_key(e, get_frame_table(stream), frame, sizeof(*frame), &id);
	buffer_uleb(&s->columns[COLUMN_FRAME], is_new ? 0 : id + 1);
	if (is_new) {
		buffer_uleb(&s->columns[COLUMN_FRAME_FILE], frame->file);
		buffer_uleb(&s->columns[COLUMN_FRAME_TYPE], frame->type);
		buffer_uleb(&s->columns[COLUMN_FRAME_OFFSET], frame->file_off);
		buffer_uleb(&s->columns[COLUMN_FRAME_CODE], frame->code);
	}
	return id;
}

static void add_branch(struct encoder *e, enum stream stream, uint32_t prefix_node,
		       const struct segment_frame *frames, size_t count)
{
	struct encoder_stream *s = &e->streams[stream];
	struct branch_key key = { frames[0], prefix_node };
	uint32_t id;
	e->failed =
		e->failed || vec_reserve(&s->nodes, count) < 0 ||
		vec_push(&s->branches, s->nodes.count + 1) < 0 ||
		interner_add(&e->tables[get_node_table(stream)], &key, BRANCH_KEY_SIZE, &id) < 0;
	for (size_t i = 0; i < count && !e->failed; i++) {
		uint32_t frame = put_frame(e, stream, &frames[i]);
		s->nodes.items[s->nodes.count++] =
			frame | (i == 0 || e->failed ? STARTS_BRANCH : 0);
	}
	e->counts[get_node_table(stream)] = s->nodes.count;
}

uint32_t encoder_add_sample(struct encoder *e, const struct segment_sample *sample,
			    const struct segment_frame *frames, size_t count, uint32_t *ret_nodes)
{
	enum stream stream = get_stream(sample->kind);
	struct encoder_stream *s = &e->streams[stream];
	uint32_t prefix_node = sample->stack;
	size_t prefix_length = 0;
	for (uint32_t child; prefix_length < count &&
			     (child = find_child(e, stream, prefix_node, &frames[prefix_length]));)
		prefix_node = ret_nodes[prefix_length++] = child;

	uint32_t node = prefix_node, new_node_count = count - prefix_length;
	for (uint32_t i = 0; i < new_node_count; i++)
		node = ret_nodes[prefix_length + i] = s->nodes.count + 1 + i;
	if (new_node_count)
		add_branch(e, stream, prefix_node, frames + prefix_length, new_node_count);

	uint64_t time_us = sample->time_unix_ns / NS_PER_US - e->start_unix_ns / NS_PER_US;
	struct buffer *columns = s->columns;
	buffer_uleb(&columns[COLUMN_TIME], zigzag_encode(time_us - s->time_us));
	bool is_waker = sample->kind == ROW_KIND_WAKER;
	buffer_uleb(&columns[COLUMN_VALUE],
		    is_waker ? e->streams[STREAM_BASIC].sample_count - 1 : sample->value);
	buffer_uleb(&columns[COLUMN_KIND], sample->kind);
	buffer_uleb(&columns[COLUMN_TRUNCATION], sample->truncated);
	buffer_uleb(&columns[COLUMN_THREAD], sample->thread);
	buffer_uleb(&columns[COLUMN_LABELS], sample->labels);
	buffer_uleb(&columns[COLUMN_PREFIX_NODE], prefix_node);
	buffer_uleb(&columns[COLUMN_NEW_NODE_COUNT], new_node_count);
	for (; sample->extra_count && s->extra_count_rows <= s->sample_count; s->extra_count_rows++)
		buffer_uleb(&columns[COLUMN_EXTRA_COUNT],
			    s->extra_count_rows == s->sample_count ? sample->extra_count : 0);
	s->time_us = time_us;
	s->sample_count++;
	e->pending.samples += !is_waker;
	return node;
}

size_t encoder_pending_bytes(const struct encoder *e)
{
	size_t size = e->records.size;
	for (int stream = 0; stream < STREAM_COUNT; stream++)
		for (int column = 0; column < COLUMN_COUNT; column++)
			size += e->streams[stream].columns[column].size;
	return size;
}

size_t encoder_table_bytes(const struct encoder *e)
{
	size_t size = 0;
	for (const struct encoder_stream *s = e->streams; s < e->streams + STREAM_COUNT; s++)
		size += (s->nodes.count + s->branches.count) * sizeof(uint32_t);
	for (int table = 0; table < TABLE_COUNT; table++)
		size += interner_memory(&e->tables[table]);
	return size;
}

static void put_position(struct encoder *e, uint64_t end_unix_ns, struct buffer *raw)
{
	buffer_uleb(&e->scratch, e->start_unix_ns);
	buffer_uleb(&e->scratch, MAX(end_unix_ns, e->start_unix_ns) - e->start_unix_ns);
	buffer_uleb(&e->scratch, e->period_ns);
	buffer_uleb(&e->scratch, e->written.samples);
	for (int table = 0; table < TABLE_EXTENDED_FRAMES; table++)
		buffer_uleb(&e->scratch, e->counts_written[table]);
	buffer_uleb(&e->scratch, e->recording.start_unix_ns);
	buffer_uleb(&e->scratch, e->recording.is_interrupted ? POSITION_INTERRUPTED : 0);
	for (int table = TABLE_EXTENDED_FRAMES; table < TABLE_COUNT; table++)
		buffer_uleb(&e->scratch, e->counts_written[table]);
	put_record(raw, RECORD_POSITION, &e->scratch);
}

static void put_host(struct encoder *e, struct buffer *raw)
{
	put_string(&e->scratch, e->host->id);
	put_string(&e->scratch, e->host->name);
	put_string(&e->scratch, e->host->arch);
	put_string(&e->scratch, e->host->kernel_release);
	put_string(&e->scratch, e->host->boot_id);
	put_string(&e->scratch, e->host->recorder_version);
	put_record(raw, RECORD_HOST, &e->scratch);
}

static void put_samples(struct encoder *e, enum stream stream, struct buffer *raw)
{
	struct encoder_stream *s = &e->streams[stream];
	buffer_uleb(&e->scratch, s->sample_count);
	for (int column = 0; column < COLUMN_COUNT; column++)
		if (column != COLUMN_EXTRA_COUNT || s->extra_count_rows)
			put_sized(&e->scratch, &s->columns[column]);
	put_record(raw, stream == STREAM_BASIC ? RECORD_SAMPLES : RECORD_EXTENDED_SAMPLES,
		   &e->scratch);
	s->sample_count = s->time_us = s->extra_count_rows = 0;
}

// Returns the sum of `counters`.
static uint64_t put_counters(struct encoder *e, enum record_type type, const uint64_t *counters,
			     size_t count, struct buffer *raw)
{
	uint64_t sum = 0;
	for (size_t i = 0; i < count; i++) {
		if (!counters[i])
			continue;
		buffer_uleb(&e->scratch, i);
		buffer_uleb(&e->scratch, counters[i]);
		put_record(raw, type, &e->scratch);
		sum += counters[i];
	}
	return sum;
}

int encoder_write_block(struct encoder *e, uint64_t end_unix_ns, bool last, ZSTD_CCtx *zstd,
			struct buffer *out)
{
	_cleanup_(buffer_deinit) struct buffer raw = {};
	put_position(e, end_unix_ns, &raw);
	if (e->block_count++ < BLOCKS_WITH_HOST)
		put_host(e, &raw);
	buffer_append(&raw, e->records.data, e->records.size);
	for (int stream = 0; stream < STREAM_COUNT; stream++)
		if (e->streams[stream].sample_count)
			put_samples(e, stream, &raw);
	put_counters(e, RECORD_INCIDENT, e->pending.incidents, INCIDENT_COUNT, &raw);
	e->written.lost += put_counters(e, RECORD_LOSS, e->pending.lost, LOSS_COUNT, &raw);
	e->written.samples += e->pending.samples;
	e->written.sequence = e->sequence;
	e->written.last = last;

	memcpy(e->counts_written, e->counts, sizeof(e->counts));
	e->pending = (struct segment_counts){};
	e->records.size = 0;
	if (e->failed || e->records.failed)
		return -ENOMEM;
	return block_append(out, &e->written, &raw, zstd);
}
