#include "uploader/input/last_snapshots.h"

#include "uploader/input/recordings.h"

struct retained_segment {
	struct segment *segment;
	VEC(struct segment_sample) samples; // its snapshots, which were removed from `segment`
	size_t reference_count;
};

struct snapshot_key {
	uint64_t host_hash, start_boot_ns;
	uint32_t pid, exec_count;
	uint64_t kind;
};

struct last_snapshot {
	uint64_t time_unix_ns;
	struct retained_segment *source; // NULL if the snapshot is empty
};

static void retained_segment_free(struct retained_segment *retained)
{
	segment_free(retained->segment);
	vec_deinit(&retained->samples);
	free(retained);
}

void last_snapshots_deinit(struct last_snapshots *l)
{
	vec_foreach(retained, &l->segments)
		retained_segment_free(*retained);
	vec_deinit(&l->segments);
	vec_deinit(&l->snapshots);
	interner_deinit(&l->keys);
	*l = (struct last_snapshots){};
}

static const struct segment_process *get_process(const struct segment *s,
						 const struct segment_sample *sample)
{
	return &s->processes.items[s->threads.items[sample->thread].process];
}

static struct snapshot_key make_key(const struct segment *s, uint64_t host_hash,
				    const struct segment_sample *sample)
{
	const struct segment_process *process = get_process(s, sample);
	return (struct snapshot_key){ host_hash, process->start_boot_ns, process->pid,
				      process->exec_count, sample->kind };
}

static int update_last_snapshot(struct last_snapshots *l, struct snapshot_key key,
				const struct segment_sample *sample,
				struct retained_segment *source)
{
	uint32_t id;
	int r = vec_reserve(&l->snapshots, 1) ?: interner_add(&l->keys, &key, sizeof(key), &id);
	if (r < 0)
		return r;
	if (r > 0)
		l->snapshots.items[l->snapshots.count++] = (struct last_snapshot){};
	struct last_snapshot *last = &l->snapshots.items[id];
	if (sample->time_unix_ns > last->time_unix_ns) {
		if (last->source)
			last->source->reference_count--;
		*last = (struct last_snapshot){ sample->time_unix_ns };
	}
	if (sample->time_unix_ns != last->time_unix_ns || !sample->value)
		return 0;
	if (!last->source) {
		last->source = source;
		source->reference_count++;
	}
	return vec_push(&source->samples, *sample);
}

static bool is_oom_victim(const struct segment *s, const struct segment_sample *sample)
{
	const struct segment_label_set *set = &s->label_sets.items[sample->labels];
	for (uint32_t i = set->first; i < set->first + set->count; i++)
		if (streq(s->labels.items[i].key, OOM_KILLED_KEY))
			return sample->kind == SAMPLE_RESIDENT;
	return false;
}

// The samples of one snapshot are adjacent.
static void count_oom_kills(struct oom_kills *kills, const struct segment *s,
			    const struct retained_segment *retained)
{
	const struct segment_sample *previous = NULL;
	vec_foreach(sample, &retained->samples) {
		if (!is_oom_victim(s, sample))
			continue;
		const struct segment_process *process = get_process(s, sample);
		bool is_first = !previous || get_process(s, previous) != process;
		previous = sample;
		kills->count += is_first;
		if (is_first && sample->time_unix_ns >= kills->time_unix_ns) {
			*kills = (struct oom_kills){ kills->count, process->pid,
						     .time_unix_ns = sample->time_unix_ns };
			snprintf(kills->name, sizeof(kills->name), "%s", process->name);
		}
		if (sample->time_unix_ns == kills->time_unix_ns && process->pid == kills->pid)
			kills->resident_bytes += sample->value;
	}
}

int last_snapshots_extract(struct last_snapshots *l, struct segment *s)
{
	size_t count = 0;
	while (count < s->samples.count && !sample_kind_is_snapshot(s->samples.items[count].kind))
		count++;
	if (count == s->samples.count)
		return 0;
	struct retained_segment *retained =
		vec_reserve(&l->segments, 1) == 0 ? calloc(1, sizeof(*retained)) : NULL;
	if (!retained)
		return -ENOMEM;
	l->segments.items[l->segments.count++] = retained;

	uint64_t host_hash = segment_hash_host(s, true);
	int r = 0;
	for (size_t i = count; i < s->samples.count && r == 0; i++) {
		const struct segment_sample *sample = &s->samples.items[i];
		if (!sample_kind_is_snapshot(sample->kind))
			s->samples.items[count++] = *sample;
		else if (time_range_contains(&l->range, sample->time_unix_ns))
			r = update_last_snapshot(l, make_key(s, host_hash, sample), sample,
						 retained);
	}
	s->samples.count = count;
	count_oom_kills(&l->oom_kills, s, retained);
	return r;
}

void last_snapshots_adopt(struct last_snapshots *l, struct segment **segment)
{
	if (!l->segments.count || l->segments.items[l->segments.count - 1]->segment)
		return;
	l->segments.items[l->segments.count - 1]->segment = take_ptr(segment);
	size_t count = 0;
	vec_foreach(retained, &l->segments) {
		if ((*retained)->reference_count)
			l->segments.items[count++] = *retained;
		else
			retained_segment_free(*retained);
	}
	l->segments.count = count;
}

unsigned last_snapshots_get_empty_kinds(const struct last_snapshots *l)
{
	unsigned kinds = 0, nonempty_kinds = 0;
	for (size_t id = 0; id < l->snapshots.count; id++) {
		struct snapshot_key key;
		memcpy(&key, interner_key(&l->keys, id), sizeof(key));
		kinds |= 1U << key.kind;
		nonempty_kinds |= (l->snapshots.items[id].source != NULL) << key.kind;
	}
	return kinds & ~nonempty_kinds;
}

const struct segment *last_snapshots_get_segment(struct last_snapshots *l, size_t index)
{
	if (index >= l->segments.count)
		return NULL;
	const struct retained_segment *retained = l->segments.items[index];
	struct segment *s = retained->segment;
	uint64_t host_hash = segment_hash_host(s, true);
	memset(s->lost, 0, sizeof(s->lost));
	memset(s->incidents, 0, sizeof(s->incidents));
	s->samples.count = 0; // The array has capacity for the samples that were removed from it.
	vec_foreach(sample, &retained->samples) {
		struct snapshot_key key = make_key(s, host_hash, sample);
		uint32_t id;
		if (interner_find(&l->keys, &key, sizeof(key), &id) &&
		    l->snapshots.items[id].source == retained &&
		    l->snapshots.items[id].time_unix_ns == sample->time_unix_ns)
			s->samples.items[s->samples.count++] = *sample;
	}
	return s;
}
