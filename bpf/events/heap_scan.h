// Snapshots of Go's live heap. The scan updates the recorder's live set of each Go process from the
// runtime's profile buckets (runtime/mprof.go), and then has the recorder write it.
//
// Buckets are only ever prepended to their list and never freed, and only their counts change, so
// they can be read while the process runs.
#pragma once

#include "bpf/events/allocations.h"
#include "bpf/events/scan.h"

#define GO_BUCKETS_MAX (1 << 17) // for each snapshot; the rest are the oldest
#define GO_BUCKETS_PER_PASS 1024
#define GO_BUCKET_FRAMES_MAX 1100 // above the runtime's limit
#define GO_BUCKET_DEPTH_MIN 32	  // the runtime's lowest default limit
#define GO_CYCLE_COUNT 4	  // the published counts, then those of three pending cycles
#define GO_CYCLE_WORDS_MAX 4

// Followed by `frame_count` return addresses, then by the cycles. Each cycle starts with the counts
// of allocated and of freed objects.
struct go_profile_bucket {
	__u64 next_in_hash, next, type, hash, object_size, frame_count;
};

struct {
	__uint(type, BPF_MAP_TYPE_TASK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct heap_source);
} heap_sources SEC(".maps");

struct heap_pass {
	struct walk *w;
	struct task_struct *task;
	const struct heap_source *source;
	struct heap_cursor *cursor;
	__u64 base, rate;
};

static __always_inline bool heap_copy(const struct heap_pass *pass, void *destination, __u64 size,
				      __u64 address)
{
	return !bpf_copy_from_user_task(destination, size, (void *)address, pass->task, 0);
}

// Converts the return address at `index` of w->words to a frame, in place.
static long go_bucket_frame_callback(__u32 index, struct heap_pass *pass)
{
	struct walk *w = pass->w;
	__u64 address = *(__u64 *)walk_get_frame(w, index) - 1;
	if ((address - w->mapping.start >= w->mapping.size && !mapping_find(w, address)) ||
	    w->mapping.file % FILE_SLOTS < FILE_FIRST_SLOT) {
		w->record.truncated = TRUNCATED_NO_MAPPING;
		return 1;
	}
	frame_push(w, w->mapping.file, address - mapping_get_base(&w->mapping));
	const struct go_heap_layout *layout = &pass->source->go;
	if (address - pass->base - layout->goexit_off < layout->goexit_size)
		w->record.truncated = TRUNCATED_NOT;
	return 0;
}

// Returns the number of sampled objects that are live, from the cycles at `address`.
static __always_inline __s64 go_bucket_count_objects(struct heap_pass *pass, __u64 address)
{
	__u64 *words = pass->w->stack.words;
	bool is_short = pass->source->go.cycle_words < GO_CYCLE_WORDS_MAX;
	__u64 stride = is_short ? 2 : GO_CYCLE_WORDS_MAX;
	if (!heap_copy(pass, words, 8 * GO_CYCLE_COUNT * stride, address))
		return 0;
	pass->cursor->has_published |= (words[0] | words[1]) != 0;
	__s64 count = words[0] - words[1];
	for (int i = 1; i < GO_CYCLE_COUNT && pass->cursor->reads_unpublished; i++)
		count += words[i * stride] - words[i * stride + 1];
	return count;
}

static __always_inline void go_bucket_send(struct heap_pass *pass,
					   const struct go_profile_bucket *bucket, __u64 address,
					   __u64 object_count)
{
	struct walk *w = pass->w;
	__u64 frame_count = bucket->frame_count;
	barrier_var(frame_count);
	if (frame_count > GO_BUCKET_FRAMES_MAX ||
	    !heap_copy(pass, w->words, 8 * frame_count, address + sizeof(*bucket)))
		frame_count = 0;
	__u64 bytes = object_count * go_get_sample_weight(bucket->object_size, pass->rate);
	w->record = (struct sample_record){
		.type = RECORD_SAMPLE,
		.kind = SAMPLE_HEAP,
		.thread = pass->cursor->thread,
		.time_boot_ns = bpf_ktime_get_boot_ns(),
		.value = bytes,
		.detail = HEAP_LOGICAL_FRAMES,
		.truncated =
			frame_count < GO_BUCKET_DEPTH_MIN ? TRUNCATED_RUNTIME : TRUNCATED_DEPTH,
	};
	w->ring_full = w->urgent = false;
	bpf_loop(frame_count, go_bucket_frame_callback, pass, 0);
	sample_send_with_trailer(w, (bytes + bucket->object_size / 2) / bucket->object_size,
				 address);
}

static __always_inline bool ring_is_half_full(void)
{
	return bpf_ringbuf_query(&ring, BPF_RB_AVAIL_DATA) >= 2 * settings.wake_bytes;
}

static long go_bucket_callback(__u32 index, struct heap_pass *pass)
{
	struct heap_cursor *cursor = pass->cursor;
	struct go_profile_bucket bucket;
	__u64 address = cursor->bucket;
	if (!address || ring_is_half_full())
		return 1;
	if (cursor->bucket_count++ >= GO_BUCKETS_MAX ||
	    !heap_copy(pass, &bucket, sizeof(bucket), address)) {
		counter_increment(COUNT_HEAP_INCOMPLETE);
		cursor->has_published = true;
		cursor->bucket = 0;
		return 1;
	}
	cursor->bucket = bucket.next;
	__s64 count =
		go_bucket_count_objects(pass, address + sizeof(bucket) + 8 * bucket.frame_count);
	if (count > 0)
		go_bucket_send(pass, &bucket, address, count);
	else
		heap_record_send(RECORD_HEAP_FREE, cursor->thread, address);
	return 0;
}

// Sets the base and the rate of `pass`. Returns false if the process has called exec since the
// recorder described it, or if it samples nothing.
static __always_inline bool go_heap_locate(struct heap_pass *pass)
{
	struct walk *w = pass->w;
	w->mm = (__u64)pass->task->mm;
	w->mapping_count = w->new_mapping_count = 0;
	w->file.key.size = 0;
	if (!mapping_find(w, pass->source->code_address) ||
	    w->file.key.size != pass->source->file_size)
		return false;
	pass->base = mapping_get_base(&w->mapping);
	__u64 rate;
	if (!heap_copy(pass, &rate, sizeof(rate), pass->base + pass->source->go.rate_off))
		return false;
	pass->rate = rate < ALLOCATION_BYTES_MAX ? rate : ALLOCATION_BYTES_MAX;
	if (!rate && !pass->cursor->reported_sampling_off)
		pass->cursor->reported_sampling_off =
			process_record_send(pass->task, PROCESS_GO_SAMPLING_OFF);
	return rate;
}

static __always_inline void go_heap_rewind(struct heap_pass *pass, bool reads_unpublished)
{
	struct heap_cursor *cursor = pass->cursor;
	heap_copy(pass, &cursor->bucket, sizeof(cursor->bucket),
		  pass->base + pass->source->go.buckets_off);
	cursor->bucket_count = cursor->has_published = 0;
	cursor->reads_unpublished = reads_unpublished;
}

// Returns whether the live set is complete. Before the first garbage collection no counts are
// published, and Go's own heap profile then uses the pending ones.
static __always_inline bool go_heap_update(struct heap_pass *pass, bool is_first_pass)
{
	struct heap_cursor *cursor = pass->cursor;
	if (!go_heap_locate(pass))
		return true;
	if (is_first_pass)
		go_heap_rewind(pass, false);
	bpf_loop(GO_BUCKETS_PER_PASS, go_bucket_callback, pass, 0);
	if (!cursor->bucket && !cursor->has_published && !cursor->reads_unpublished)
		go_heap_rewind(pass, true);
	return !cursor->bucket;
}

// Returns whether the snapshot is finished.
static __always_inline bool heap_run_pass(struct heap_pass *pass)
{
	struct heap_cursor *cursor = pass->cursor;
	struct walk *w = pass->w;
	bool is_first_pass = !cursor->thread;
	if (is_first_pass) {
		// The thread may be running, so its own task_state is left alone.
		w->fallback_state = (struct task_state){};
		sample_begin(w, pass->task, &w->fallback_state, SAMPLE_HEAP);
		cursor->thread = w->record.thread;
		if (!cursor->thread && has_pending_page_copies())
			return false;
	}
	if (cursor->thread && !go_heap_update(pass, is_first_pass))
		return false;
	heap_record_send(RECORD_HEAP_SNAPSHOT, cursor->thread, bpf_ktime_get_boot_ns());
	return true;
}

// Takes a snapshot of each process that has none from this shared.heap_generation. While the ring
// is half full a snapshot is paused, and the recorder's next scan resumes it.
SEC("iter.s/task")
int scan_heaps(struct bpf_iter__task *ctx)
{
	struct task_struct *task = ctx->task;
	struct memory_copy *copy = memory_copy_get();
	struct heap_pass pass = { .task = task };
	if (!task || !copy || !shared.started_boot_ns ||
	    !(pass.source = bpf_task_storage_get(&heap_sources, task, NULL, 0)))
		return 0;
	struct process_watch *watch = task->mm ? process_watch_get(task) : NULL;
	bool is_retry = copy->task == (__u64)task;
	copy->task = 0;
	if (!watch || watch->heap.generation == shared.heap_generation ||
	    !target_get_state(task, true, NULL) || !(pass.w = walk_acquire()))
		return 0;
	pass.cursor = &watch->heap;
	if (!is_retry)
		scan_discard_pages(copy);

	scan_begin_pass(copy, task);
	bool is_finished = heap_run_pass(&pass);
	bool needs_pages = scan_end_pass(task);
	walk_release(pass.w);
	if (is_finished) {
		watch->heap.generation = shared.heap_generation;
		watch->heap.thread = copy->task = 0;
		return 0;
	}
	if (needs_pages || !ring_is_half_full())
		return 1;
	shared.heap_scan_is_paused = true;
	return 0;
}
