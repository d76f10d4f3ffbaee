// Copies the pprof labels of the sampled goroutine into the sample.
#pragma once

#include "bpf/runtimes/common/labels.h"
#include "bpf/runtimes/go/thread.h"

#define GO_KEY_MAX 128
#define GO_VALUE_MAX 512
#define GO_LABELS_MAX 32
#define GO_LABEL_SIZE_MAX (1 + GO_KEY_MAX + 1 + GO_VALUE_MAX + 1)

// A label with this key and the truncated flag represents the labels that did not fit.
#define GO_MORE_LABELS "\1[more labels]\0"

struct go_string {
	__u64 address, size;
};

// Up to Go 1.23, a map[string]string is this header (runtime/map.go) and buckets of eight.
struct go_map {
	__u64 count;
	__u8 flags, log2_buckets;
	__u64 buckets, old_buckets; // while the map grows, some entries are still in the old ones
};

struct go_bucket {
	__u8 tags[8];
	struct go_string keys[8], values[8];
	__u64 overflow;
};

#define GO_TAG_FIRST_LIVE 5 // lower tags mark empty or evacuated slots
#define GO_SAME_SIZE_GROWTH 8
#define GO_BUCKET_VISITS_MAX 128

struct go_label_search {
	struct walk *w;
	__u64 found; // labels copied
	__u64 list;  // of a slice

	struct go_map map;
	__u64 bucket, tags;
	__u32 buckets_started;
};

// Copies at most `limit` bytes of `from`. Returns the number of bytes written, including the NUL,
// and sets *truncated if the copy is incomplete.
static __always_inline __u64 go_copy_string(char *to, const struct go_string *from, __u64 limit,
					    char *truncated)
{
	__u64 size = from->size;
	barrier_var(size);
	if (size > limit)
		size = limit;
	*to = 0;
	__u64 length = size ? user_read_string(to, size + 1, (void *)from->address) - 1 : 0;
	barrier_var(length);
	if (length > limit) // the read failed, and the helper has zeroed the destination
		length = 0;
	*truncated |= length != from->size;
	return length + 1;
}

// `key_address` and `value_address` point at Go strings. Returns whether the label was added.
// Global, because the verifier of Linux 6.7 and later explores the callbacks for each value of
// `found`.
BPF_GLOBAL_FUNC int go_copy_label(struct walk *w, __u64 key_address, __u64 value_address)
{
	struct go_string key, value;
	char *label = w ? label_reserve(w, GO_LABEL_SIZE_MAX + sizeof(GO_MORE_LABELS)) : NULL;
	if (!label || user_read(&key, sizeof(key), (void *)key_address) ||
	    user_read(&value, sizeof(value), (void *)value_address))
		return false;

	char truncated = false;
	__u64 size = 1 + go_copy_string(label + 1, &key, GO_KEY_MAX, &truncated);
	size += go_copy_string(label + size, &value, GO_VALUE_MAX, &truncated);
	*label = truncated;
	if (truncated && !has_pending_page_copies())
		counter_increment(COUNT_LABEL_TRUNCATED);
	w->record.label_bytes += size;
	return true;
}

static __always_inline long go_visit_label(struct go_label_search *s, __u64 key, __u64 value)
{
	bool added = s->found < GO_LABELS_MAX && go_copy_label(s->w, key, value);
	s->found += added;
	return !added || s->found == s->map.count;
}

static long go_slice_callback(__u32 index, struct go_label_search *s)
{
	__u64 pair = s->list + 2 * sizeof(struct go_string) * index;
	return go_visit_label(s, pair, pair + sizeof(struct go_string));
}

// Returns the current bucket's overflow bucket, else the next bucket, else the next old bucket,
// else 0.
static __always_inline __u64 go_get_next_bucket(struct go_label_search *s)
{
	__u64 overflow =
		s->bucket ? user_read_word(s->bucket + offsetof(struct go_bucket, overflow)) : 0;
	if (overflow)
		return overflow;
	__u64 index = s->buckets_started++, count = 1ULL << (s->map.log2_buckets & 63);
	if (index < count)
		return s->map.buckets + index * sizeof(struct go_bucket);
	index -= count;
	if (!s->map.old_buckets ||
	    index >= (s->map.flags & GO_SAME_SIZE_GROWTH ? count : count / 2))
		return 0;
	return s->map.old_buckets + index * sizeof(struct go_bucket);
}

static long go_map_callback(__u32 index, struct go_label_search *s)
{
	__u64 slot = index % 8;
	if (!slot) {
		s->bucket = go_get_next_bucket(s);
		if (!s->bucket)
			return true;
		s->tags = user_read_word(s->bucket);
	}
	if ((__u8)(s->tags >> 8 * slot) < GO_TAG_FIRST_LIVE)
		return false;
	__u64 address = s->bucket + slot * sizeof(struct go_string);
	return go_visit_label(s, address + offsetof(struct go_bucket, keys),
			      address + offsetof(struct go_bucket, values));
}

static __always_inline __u64 go_get_labels(const struct walk *w, const struct mapping *mapping,
					   const struct go_layout *layout)
{
	if (settings.goroutines && w->record.kind == SAMPLE_GOROUTINE)
		return w->go.parked_labels;
	__u64 m = go_get_current_m(w, mapping, layout);
	__u64 goroutine = m ? user_read_word(m + layout->m_curg) : 0;
	return goroutine ? user_read_word(goroutine + layout->g_labels) : 0;
}

// Returns false if the layout of w->mappings[mapping_index] does not locate the labels.
BPF_GLOBAL_FUNC int go_add_labels(struct walk *w, __u64 mapping_index)
{
	if (!w || mapping_index >= WALK_MAPPINGS_MAX)
		return false;
	const struct go_layout *layout = go_get_layout(&w->mappings[mapping_index]);
	if (!layout || layout->label_form == GO_LABELS_NONE)
		return false;
	__u64 labels = go_get_labels(w, &w->mappings[mapping_index], layout);
	if (!labels)
		return true;

	struct go_label_search s = { .w = w, .list = user_read_word(labels) };
	if (layout->label_form == GO_LABELS_SLICE) {
		s.map.count = user_read_word(labels + 8);
		bpf_loop(s.map.count ? GO_LABELS_MAX : 0, go_slice_callback, &s, 0);
	} else {
		user_read(&s.map, sizeof(s.map), (void *)s.list);
		bpf_loop(s.map.count ? 8 * GO_BUCKET_VISITS_MAX : 0, go_map_callback, &s, 0);
	}

	char *label = label_reserve(w, sizeof(GO_MORE_LABELS));
	if (s.found < s.map.count && label) {
		__builtin_memcpy(label, GO_MORE_LABELS, sizeof(GO_MORE_LABELS));
		w->record.label_bytes += sizeof(GO_MORE_LABELS);
		if (!has_pending_page_copies())
			counter_increment(COUNT_LABEL_TRUNCATED);
	}
	return true;
}
