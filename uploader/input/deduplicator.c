#include "uploader/input/deduplicator.h"

#include "common/log.h"
#include "format/encoder.h"
#include "uploader/input/recordings.h"

struct segment_copy {
	uint32_t previous; // with the same sequence number: 1 more than its index, or 0
	uint32_t path;	   // id in `paths`
	struct spool_entry entry;
	uint64_t host_hash, recording_start_unix_ns; // 0 if unknown
	uint64_t start_unix_ns, end_unix_ns;
	uint64_t sample_count, sample_digest;
	uint64_t stream_counts[STREAM_COUNT]; // of samples
	uint64_t accounted_count;	      // its samples and losses
	bool is_damaged;

	// What remained after filtering. lost[LOST_DAMAGED] wraps below 0 for a recovery.
	struct segment_counts added;
};

// Identifies a sample. It excludes files, which are resolved only in later blocks.
struct sample_key {
	uint64_t time_unix_ns, value, leaf_file_off;
	uint32_t tid, kind;
};

void deduplicator_deinit(struct deduplicator *d)
{
	interner_deinit(&d->sequences);
	interner_deinit(&d->paths);
	vec_deinit(&d->newest_copies);
	vec_deinit(&d->copies);
	input_free(d->reopened);
	*d = (struct deduplicator){};
}

static struct segment_copy describe_copy(const struct input *in, const struct segment *s)
{
	struct segment_copy copy = {
		.entry = *input_get_entry(in),
		.host_hash = segment_hash_host(s, true),
		.recording_start_unix_ns = s->recording.start_unix_ns,
		.start_unix_ns = s->start_unix_ns,
		.end_unix_ns = s->end_unix_ns,
		.sample_count = s->samples.count,
		.accounted_count = s->samples.count + counts_sum(s->lost, LOSS_COUNT),
		.is_damaged = s->damaged_bytes || s->lost[LOST_DAMAGED],
	};
	vec_foreach(sample, &s->samples) {
		uint64_t mixed = sample->time_unix_ns * UINT64_C(0x9e3779b97f4a7c15) +
				 sample->value + s->threads.items[sample->thread].tid;
		copy.stream_counts[get_stream(sample->kind)]++;
		copy.sample_digest += mixed ^ mixed >> 32;
	}
	return copy;
}

// A damaged copy can lack a sample's thread and stack, so `is_exact` must then be false.
static struct sample_key make_sample_key(const struct segment *s,
					 const struct segment_sample *sample, bool is_exact)
{
	struct sample_key key = { sample->time_unix_ns, sample->value, .kind = sample->kind };
	if (is_exact)
		key.tid = s->threads.items[sample->thread].tid;
	if (is_exact && sample->stack)
		key.leaf_file_off = s->frames.items[s->nodes.items[sample->stack].frame].file_off;
	return key;
}

// Marks in `duplicates` the samples of `s` that `earlier` has, and returns their number.
static int mark_common_samples(const struct segment *earlier, const struct segment *s,
			       bool is_exact, bool *duplicates)
{
	_cleanup_(interner_deinit) struct interner keys = {};
	_cleanup_free_ uint32_t *counts = calloc(earlier->samples.count + 1, sizeof(*counts));
	uint32_t id;
	vec_foreach(sample, &earlier->samples) {
		struct sample_key key = make_sample_key(earlier, sample, is_exact);
		if (!counts || interner_add(&keys, &key, sizeof(key), &id) < 0)
			return -ENOMEM;
		counts[id]++;
	}
	int common_count = 0;
	for (size_t i = 0; counts && i < s->samples.count; i++) {
		struct sample_key key = make_sample_key(s, &s->samples.items[i], is_exact);
		if (!interner_find(&keys, &key, sizeof(key), &id) || !counts[id])
			continue;
		counts[id]--;
		duplicates[i] = true;
		common_count++;
	}
	return common_count;
}

// An open segment may have grown since `copy` was read.
static void remove_appended_samples(struct segment *s, const struct segment_copy *copy)
{
	uint64_t seen_counts[STREAM_COUNT] = {};
	size_t count = 0;
	vec_foreach(sample, &s->samples) {
		enum stream stream = get_stream(sample->kind);
		if (seen_counts[stream]++ < copy->stream_counts[stream])
			s->samples.items[count++] = *sample;
	}
	s->samples.count = count;
}

static int reread_copy(struct deduplicator *d, const struct segment_copy *copy,
		       struct segment **ret)
{
	const char *path = interner_key(&d->paths, copy->path);
	if (d->reopened && !streq(input_get_path(d->reopened), path))
		input_free(take_ptr(&d->reopened));
	int r = d->reopened ? 0 : input_require(path, &d->reopened);
	if (r < 0)
		return r;
	r = input_read_segment(d->reopened, &copy->entry, ret);
	if (r < 0 && r != -ENOMEM)
		log_errno(r,
			  "run the command again: cannot reread %s of %s to compare it with a copy",
			  spool_entry_name(&copy->entry).text, path);
	if (r == 0)
		remove_appended_samples(*ret, copy);
	return r;
}

// Like mark_common_samples(), where `copy` describes `s`. Reads `earlier` only if necessary.
static int mark_duplicates(struct deduplicator *d, const struct segment_copy *earlier,
			   const struct segment_copy *copy, const struct segment *s,
			   bool *duplicates)
{
	if (!earlier->sample_count || !copy->sample_count ||
	    earlier->end_unix_ns <= copy->start_unix_ns ||
	    copy->end_unix_ns <= earlier->start_unix_ns)
		return 0;
	if (earlier->sample_count == copy->sample_count &&
	    earlier->sample_digest == copy->sample_digest) {
		memset(duplicates, true, s->samples.count);
		return (int)s->samples.count;
	}
	_cleanup_(segment_freep) struct segment *earlier_segment = NULL;
	bool is_exact = !earlier->is_damaged && !copy->is_damaged;
	return reread_copy(d, earlier, &earlier_segment)
		       ?: mark_common_samples(earlier_segment, s, is_exact, duplicates);
}

static bool differ_if_known(uint64_t a, uint64_t b)
{
	return a && b && a != b;
}

// Decides for two copies without a common sample, and with the same sequence number.
static bool is_same_segment(const struct segment_copy *a, const struct segment_copy *b)
{
	if (a->recording_start_unix_ns && b->recording_start_unix_ns)
		return true;
	if (!a->end_unix_ns || !b->end_unix_ns) // Only the file name is readable.
		return a->accounted_count == b->accounted_count;
	return a->end_unix_ns == b->start_unix_ns || b->end_unix_ns == a->start_unix_ns ||
	       (a->start_unix_ns == b->start_unix_ns && !(a->sample_count && b->sample_count));
}

// The totals of the earlier copies of one segment.
struct earlier_copies {
	size_t count;
	uint64_t accounted_count; // the maximum
	struct segment_counts added;
};

static int compare_with_earlier_copies(struct deduplicator *d, const struct segment_copy *copy,
				       const struct segment *s, bool *duplicates,
				       struct earlier_copies *ret)
{
	for (uint32_t next = copy->previous; next; next = d->copies.items[next - 1].previous) {
		const struct segment_copy *earlier = &d->copies.items[next - 1];
		if (differ_if_known(earlier->host_hash, copy->host_hash) ||
		    differ_if_known(earlier->recording_start_unix_ns,
				    copy->recording_start_unix_ns))
			continue;
		int r = mark_duplicates(d, earlier, copy, s, duplicates);
		if (r < 0)
			return r;
		if (!r && !is_same_segment(earlier, copy))
			continue;
		ret->count++;
		ret->accounted_count = MAX(ret->accounted_count, earlier->accounted_count);
		ret->added.samples += earlier->added.samples;
		counts_add(ret->added.lost, earlier->added.lost, LOSS_COUNT);
		counts_add(ret->added.incidents, earlier->added.incidents, INCIDENT_COUNT);
	}
	return 0;
}

// Subtracts the counters of the earlier copies. The damage of all copies together is the largest
// total that one of them accounts for, less what was read from any. Returns the recovered count.
static uint64_t subtract_counters(struct segment *s, const struct earlier_copies *earlier,
				  uint64_t accounted_count)
{
	const struct segment_counts *added = &earlier->added;
	for (int i = 0; i < INCIDENT_COUNT; i++)
		s->incidents[i] -= MIN(s->incidents[i], added->incidents[i]);
	uint64_t read_count = s->samples.count + added->samples;
	for (int i = 0; i < LOSS_COUNT; i++) {
		s->lost[i] -= MIN(s->lost[i], added->lost[i]);
		read_count += i == LOST_DAMAGED ? 0 : s->lost[i] + added->lost[i];
	}
	uint64_t total = MAX(accounted_count, earlier->accounted_count);
	uint64_t damaged_count = total - MIN(total, read_count);
	uint64_t common_count = MIN(damaged_count, added->lost[LOST_DAMAGED]);
	s->lost[LOST_DAMAGED] = damaged_count - common_count;
	return added->lost[LOST_DAMAGED] - common_count;
}

// Returns the number of earlier copies.
static int remove_duplicates(struct deduplicator *d, const struct segment_copy *copy,
			     struct segment *s, uint64_t *ret_recovered_count)
{
	struct earlier_copies earlier = {};
	_cleanup_free_ bool *duplicates = calloc(s->samples.count + 1, sizeof(bool));
	int r = duplicates ? compare_with_earlier_copies(d, copy, s, duplicates, &earlier)
			   : -ENOMEM;
	if (r < 0 || !earlier.count)
		return r;

	size_t count = 0;
	for (size_t i = 0; i < s->samples.count; i++)
		if (!duplicates[i])
			s->samples.items[count++] = s->samples.items[i];
	s->samples.count = count;
	*ret_recovered_count = subtract_counters(s, &earlier, copy->accounted_count);
	return (int)earlier.count;
}

static int filter_segment(struct deduplicator *d, const struct input *in, struct segment *s)
{
	struct segment_copy copy = describe_copy(in, s);
	const char *path = input_get_path(in);
	uint32_t id;
	int r = interner_add(&d->sequences, &copy.entry.sequence, sizeof(uint64_t), &id);
	if (r < 0 || (r > 0 && vec_push(&d->newest_copies, 0) < 0) ||
	    interner_add(&d->paths, path, strlen(path), &copy.path) < 0)
		return -ENOMEM;
	copy.previous = d->newest_copies.items[id];

	uint64_t recovered_count = 0;
	r = copy.previous ? remove_duplicates(d, &copy, s, &recovered_count) : 0;
	if (r < 0)
		return r;
	if (r && d->logged_path_count <= copy.path) {
		d->logged_path_count = copy.path + 1;
		log_info(
			"%s has copies of segments that were already read; their samples count once",
			path);
	}
	copy.added.samples = s->samples.count;
	memcpy(copy.added.lost, s->lost, sizeof(s->lost));
	memcpy(copy.added.incidents, s->incidents, sizeof(s->incidents));
	copy.added.lost[LOST_DAMAGED] -= recovered_count;
	d->recovered_count += recovered_count;
	if (r && memcmp(&copy.added, &(struct segment_counts){}, sizeof(copy.added)) == 0)
		return 0;
	if (vec_push(&d->copies, copy) < 0)
		return -ENOMEM;
	d->newest_copies.items[id] = d->copies.count;
	return 1;
}

int deduplicator_filter_segment(struct deduplicator *d, const struct input *in, struct segment *s)
{
	if (s->end_unix_ns && !time_range_overlaps(&d->range, s->start_unix_ns, s->end_unix_ns))
		return 1;
	int r = filter_segment(d, in, s);
	return r == -ENOMEM ? log_errno(r, "cannot read %s", input_get_path(in)) : r;
}

void deduplicator_correct_losses(struct deduplicator *d, uint64_t lost[LOSS_COUNT])
{
	lost[LOST_DAMAGED] -= MIN(lost[LOST_DAMAGED], d->recovered_count);
	d->recovered_count = 0;
}
