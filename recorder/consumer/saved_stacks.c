#include "recorder/consumer/saved_stacks.h"

#include <search.h>

#include "common/text.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#define HASH_SIZE sizeof(XXH128_hash_t)

struct saved_code {
	uint64_t hash[2];
	uint32_t reference_count;
	uint16_t generation;
	struct spool_code spool;
	uint8_t bytes[];
};

// Both trees hold structs that start with their hash.
static int compare_hashes(const void *left, const void *right)
{
	return memcmp(left, right, HASH_SIZE);
}

static void *find_by_hash(void *const *tree, XXH128_hash_t hash)
{
	void **node = tfind(&hash, tree, compare_hashes);
	return node ? *node : NULL;
}

// Returns a zeroed item of `size` bytes that starts with `hash`, or NULL.
static void *insert_item(struct saved_stacks *store, void **tree, XXH128_hash_t hash, size_t size)
{
	_cleanup_free_ void *item =
		store->bytes + size <= SAVED_STACKS_BYTES_MAX ? calloc(1, size) : NULL;
	if (!item || !tsearch(memcpy(item, &hash, HASH_SIZE), tree, compare_hashes))
		return NULL;
	store->bytes += size;
	return take_ptr(&item);
}

static void delete_item(struct saved_stacks *store, void **tree, void *item, size_t size)
{
	tdelete(item, tree, compare_hashes);
	store->bytes -= size;
	free(item);
}

// Makes `frame` refer to a copy of its code record.
static int acquire_code(struct saved_stacks *store, struct spool_frame *frame)
{
	const struct spool_code *original = frame->code;
	XXH128_hash_t hash = XXH3_128bits(original->bytes, original->size);
	struct saved_code *code = find_by_hash(&store->codes, hash);
	if (!code) {
		code = insert_item(store, &store->codes, hash, sizeof(*code) + original->size);
		if (!code)
			return -ENOMEM;
		code->generation = store->code_generation++;
		code->spool.bytes = memcpy(code->bytes, original->bytes, original->size);
		code->spool.size = original->size;
	}
	code->reference_count++;
	frame->code = &code->spool;
	frame->code_generation = code->generation;
	return 0;
}

static void release_code(struct saved_stacks *store, struct spool_code *spool)
{
	struct saved_code *code = (void *)((char *)spool - offsetof(struct saved_code, spool));
	if (--code->reference_count == 0)
		delete_item(store, &store->codes, code, sizeof(*code) + spool->size);
}

// Hashing file pointers is safe, because a saved stack holds a reference to each file.
static XXH128_hash_t hash_sample(const struct spool_sample *sample)
{
	XXH3_state_t state;
	XXH3_128bits_reset(&state);
	const uint64_t header[] = { sample->thread->tid, sample->truncated, sample->frame_count };
	XXH3_128bits_update(&state, header, sizeof(header));
	XXH3_128bits_update(&state, sample->thread->name, strlen(sample->thread->name) + 1);
	for (size_t i = 0; i < sample->frame_count; i++) {
		const struct spool_frame *frame = &sample->frames[i];
		const uint64_t words[] = { (uintptr_t)frame->file, frame->file_off, frame->type,
					   frame->code ? frame->code->size : 0 };
		XXH3_128bits_update(&state, words, sizeof(words));
		if (frame->code)
			XXH3_128bits_update(&state, frame->code->bytes, frame->code->size);
	}
	for (size_t i = 0; i < sample->label_count; i++) {
		const struct segment_label *label = &sample->labels[i];
		XXH3_128bits_update(&state, label->key, strlen(label->key) + 1);
		XXH3_128bits_update(&state, label->value, strlen(label->value) + 1);
	}
	return XXH3_128bits_digest(&state);
}

static size_t get_saved_size(const struct spool_sample *sample)
{
	size_t size = sizeof(struct saved_stack) + sample->frame_count * sizeof(*sample->frames) +
		      strlen(sample->thread->name) + 1;
	for (size_t i = 0; i < sample->label_count; i++)
		size += sizeof(*sample->labels) + strlen(sample->labels[i].key) +
			strlen(sample->labels[i].value) + 2;
	return size;
}

static int copy_sample(struct saved_stacks *store, const struct spool_sample *sample,
		       struct saved_stack *stack)
{
	stack->tid = sample->thread->tid;
	stack->truncated = sample->truncated;
	stack->label_count = sample->label_count;
	stack->labels = (void *)(stack->frames + sample->frame_count);
	char *end = (char *)(stack->labels + sample->label_count);
	stack->thread_name = text_copy_to(&end, sample->thread->name, CODE_BYTES_MAX);
	for (size_t i = 0; i < sample->label_count; i++) {
		stack->labels[i].key = text_copy_to(&end, sample->labels[i].key, CODE_BYTES_MAX);
		stack->labels[i].value =
			text_copy_to(&end, sample->labels[i].value, CODE_BYTES_MAX);
		stack->labels[i].cut = sample->labels[i].cut;
	}
	for (; stack->frame_count < sample->frame_count; stack->frame_count++) {
		struct spool_frame *frame = &stack->frames[stack->frame_count];
		*frame = sample->frames[stack->frame_count];
		if (frame->code && acquire_code(store, frame) < 0)
			return -ENOMEM;
		frame->file->reference_count++;
	}
	return 0;
}

struct saved_stack *saved_stacks_acquire(struct saved_stacks *store,
					 const struct spool_sample *sample)
{
	XXH128_hash_t hash = hash_sample(sample);
	struct saved_stack *stack = find_by_hash(&store->stacks, hash);
	if (stack) {
		stack->reference_count++;
		return stack;
	}
	size_t size = get_saved_size(sample);
	stack = insert_item(store, &store->stacks, hash, size);
	if (!stack)
		return NULL;
	stack->size = size;
	stack->reference_count = 1;
	if (copy_sample(store, sample, stack) == 0)
		return stack;
	saved_stacks_release(store, stack);
	return NULL;
}

void saved_stacks_release(struct saved_stacks *store, struct saved_stack *stack)
{
	if (--stack->reference_count)
		return;
	for (uint32_t i = 0; i < stack->frame_count; i++) {
		stack->frames[i].file->reference_count--;
		if (stack->frames[i].code)
			release_code(store, stack->frames[i].code);
	}
	delete_item(store, &store->stacks, stack, stack->size);
}
