#include "recorder/spool/segment_builder.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

enum {
	SAMPLES_MAX = 200000,
	FILES_MAX = 2000,
	TABLE_BYTES_MAX = 4 * MIB,
	STACK_HASH_SIZE = 15, // an interner would round 16 bytes up to 24
};

void segment_builder_release_indexes(struct segment_builder *builder)
{
	encoder_release_tables(&builder->encoder);
	interner_deinit(&builder->stack_hashes);
	vec_deinit(&builder->stack_nodes);
	vec_deinit(&builder->path);
	vec_deinit(&builder->path_nodes);
}

void segment_builder_deinit(struct segment_builder *builder)
{
	segment_builder_release_indexes(builder);
	encoder_deinit(&builder->encoder);
	vec_foreach(file, &builder->files)
		(*file)->reference_count--;
	vec_deinit(&builder->files);
}

// Returns false if the file's bundle was written but has since been evicted.
static bool pin_bundle(struct segment_builder *builder, const struct segment_file *metadata)
{
	return !bundle_was_written(metadata->bundle) ||
	       spool_quota_pin_bundle(builder->quota, &metadata->content_id, 0) !=
		       BUNDLE_UNFINISHED;
}

static int declare_file(struct segment_builder *builder, struct spool_file *file)
{
	if (vec_push(&builder->files, file) < 0)
		return -ENOMEM;
	file->reference_count++;
	file->sequence = builder->encoder.sequence;
	file->resolved = file->resolved && pin_bundle(builder, &file->metadata);
	struct segment_file unresolved = { file->metadata.path,
					   .identity = file->metadata.identity };
	file->index =
		encoder_add_file(&builder->encoder, file->resolved ? &file->metadata : &unresolved);
	return 0;
}

static uint32_t declare_code(struct encoder *e, struct spool_code *code)
{
	if (code->sequence != e->sequence) {
		code->sequence = e->sequence;
		code->index =
			encoder_add_code(e, &(struct segment_code){ code->bytes, code->size });
	}
	return code->index;
}

// Sets `builder->path` to the sample's stack, and stores the length of its common prefix with the
// previous path in `*ret_common_depth`.
static int update_path(struct segment_builder *builder, const struct spool_sample *sample,
		       size_t *ret_common_depth)
{
	enum stream stream = get_stream(sample->kind);
	size_t count = sample->frame_count, common_depth = 0;
	size_t previous_depth = stream == builder->path_stream ? builder->path.count : 0;
	builder->path_stream = stream;
	builder->path.count = 0;
	if (vec_reserve(&builder->path, count + 1) < 0 ||
	    vec_reserve(&builder->path_nodes, count + 1) < 0)
		return -ENOMEM;

	for (size_t i = 0; i < count; i++) {
		const struct spool_frame *from = &sample->frames[count - 1 - i];
		if (from->file->sequence != builder->encoder.sequence &&
		    declare_file(builder, from->file) < 0)
			return -ENOMEM;
		uint32_t code = from->code ? declare_code(&builder->encoder, from->code) : 0;
		struct segment_frame frame = { from->file->index, from->type, code,
					       from->file_off };
		if (i == common_depth && i < previous_depth &&
		    memcmp(&frame, &builder->path.items[i], sizeof(frame)) == 0)
			common_depth++;
		else
			builder->path.items[i] = frame;
	}
	builder->path.count = count;
	*ret_common_depth = common_depth;
	return 0;
}

static int add_row(struct segment_builder *builder, const struct spool_sample *sample)
{
	struct encoder *e = &builder->encoder;
	struct spool_thread *thread = sample->thread;
	if (thread->sequence != e->sequence) {
		thread->sequence = e->sequence;
		thread->index = encoder_add_thread(e, &thread->process, thread->tid, thread->name);
	}
	struct segment_sample stored = {
		.time_unix_ns = sample->time_boot_ns + builder->boot_to_unix_ns,
		.value = sample->value,
		.thread = thread->index,
		.labels = encoder_add_labels(e, sample->labels, sample->label_count),
		.kind = sample->kind,
		.truncated = sample->truncated,
		.extra_count = sample->extra_count,
	};

	// Hashing file pointers is safe, because this segment holds a reference to each file.
	XXH128_hash_t hash =
		XXH3_128bits_withSeed(sample->frames, sample->frame_count * sizeof(*sample->frames),
				      builder->seed + get_stream(sample->kind));
	uint32_t id;
	if (interner_find(&builder->stack_hashes, &hash, STACK_HASH_SIZE, &id)) {
		stored.stack = builder->stack_nodes.items[id];
		encoder_add_sample(e, &stored, NULL, 0, NULL);
		return 0;
	}

	builder->stack_frame_count += sample->frame_count;
	size_t common_depth;
	if (update_path(builder, sample, &common_depth) < 0)
		return -ENOMEM;
	stored.stack = common_depth ? builder->path_nodes.items[common_depth - 1] : 0;
	uint32_t leaf = encoder_add_sample(e, &stored, builder->path.items + common_depth,
					   builder->path.count - common_depth,
					   builder->path_nodes.items + common_depth);
	if (vec_reserve(&builder->stack_nodes, 1) == 0 &&
	    interner_add(&builder->stack_hashes, &hash, STACK_HASH_SIZE, &id) > 0)
		builder->stack_nodes.items[builder->stack_nodes.count++] = leaf;
	return 0;
}

int segment_builder_add_sample(struct segment_builder *builder, const struct spool_sample *sample)
{
	int r = add_row(builder, sample);
	if (r < 0 || !sample->waker)
		return r;
	struct spool_sample waker = *sample->waker;
	waker.kind = ROW_KIND_WAKER;
	waker.extra_count = waker.waker_type;
	waker.time_boot_ns = sample->time_boot_ns;
	waker.thread = sample->thread;
	add_row(builder, &waker); // on failure, the sample retains the waker's labels
	return 0;
}

bool segment_builder_resolve_file(struct segment_builder *builder, const struct spool_file *file)
{
	for (uint32_t index = 0; index < builder->files.count; index++) {
		if (builder->files.items[index] != file)
			continue;
		pin_bundle(builder, &file->metadata);
		encoder_update_file(&builder->encoder, index, &file->metadata);
		return index < builder->encoder.counts_written[TABLE_FILES];
	}
	return false;
}

bool segment_builder_is_resolved(const struct segment_builder *builder)
{
	vec_foreach(file, &builder->files)
		if (!(*file)->resolved)
			return false;
	return true;
}

bool segment_builder_is_full(const struct segment_builder *builder)
{
	const struct encoder *e = &builder->encoder;
	return e->written.samples + e->pending.samples >= SAMPLES_MAX ||
	       builder->files.count >= FILES_MAX ||
	       builder->stack_frame_count >= SEGMENT_STACK_FRAMES_MAX / 2 ||
	       encoder_table_bytes(e) + interner_memory(&builder->stack_hashes) >= TABLE_BYTES_MAX;
}
