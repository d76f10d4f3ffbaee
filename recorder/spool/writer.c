// Each unsealed segment occupies an I/O slot, and changes state as its requests complete. A sample
// is accounted for in exactly one of: an encoder, an in-flight block, a segment's file name, or a
// loss counter.
#include "recorder/spool/writer.h"

#include <fcntl.h>
#include <sys/random.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/units.h"
#include "recorder/spool/async_io.h"
#include "recorder/spool/directory.h"
#include "recorder/spool/interruption_marker.h"
#include "recorder/spool/metrics.h"
#include "recorder/spool/segment_builder.h"

#define SEGMENT_DURATION_NS (9500 * NS_PER_MS) // expires on the tenth tick, even an early one
#define RESOLVE_TIMEOUT_NS (60 * NS_PER_S)
#define CLOCK_STEP_NS (100 * NS_PER_MS)
#define WARNING_INTERVAL_NS (600 * NS_PER_S)

enum {
	SEGMENT_SLOTS = ASYNC_IO_SLOTS - 1,
	READY_SLOT = SEGMENT_SLOTS, // for syncing the ready/ directory
	SEGMENT_TARGET_BYTES = 4 * MIB,
	SAMPLES_PER_SIZE_CHECK = 32,
	BLOCK_OVERHEAD = 1024, // upper bound for header, position, host and counters
};

enum segment_state {
	STATE_FREE,
	STATE_RECORDING,
	STATE_WAITING, // for its files to be resolved
	STATE_ENDED,   // its last block is written or in flight, or a write failed
	STATE_SYNCING,
	STATE_SYNCED,
};

struct open_segment {
	enum segment_state state;
	struct segment_builder builder;
	uint64_t start_boot_ns, end_boot_ns;
	bool needs_flush; // write a block without waiting for the next tick

	int fd; // -1 until the first block is written
	uint64_t size;
	struct spool_entry entry; // counts the samples and losses written

	struct buffer block; // the block in flight
	size_t block_bytes_written;
	struct segment_counts block_counts;
};

struct spool_writer {
	struct spool_options options;
	uint64_t (*clock)(clockid_t clock);
	struct spool *spool;
	int lock_fd;
	struct spool_quota quota;
	struct async_io io;
	ZSTD_CCtx *zstd;
	uint64_t seed;

	struct open_segment segments[SEGMENT_SLOTS];
	struct open_segment *current; // NULL while all slots are occupied
	uint64_t sequence;
	uint64_t end_boot_ns; // when sampling ended, or 0
	struct segment_recording recording;
	uint64_t marker_sequence; // reserved for the interruption marker
	bool is_marked_running, ready_changed, finishing;
	int last_error, metrics_error;

	struct segment_counts unwritten; // losses and incidents, for the next block
	struct eviction_markers markers;
	struct spool_totals totals, published;
	uint64_t next_publish_ns, next_warning_ns;
};

static unsigned get_slot_index(const struct spool_writer *w, const struct open_segment *s)
{
	return s - w->segments;
}

static void move_counters(struct segment_counts *from, struct segment_counts *to)
{
	counts_add(to->lost, from->lost, LOSS_COUNT);
	counts_add(to->incidents, from->incidents, INCIDENT_COUNT);
	*from = (struct segment_counts){};
}

static bool has_unwritten(const struct spool_writer *w)
{
	return memcmp(&w->unwritten, &(struct segment_counts){}, sizeof(w->unwritten)) != 0;
}

void spool_writer_count_lost(struct spool_writer *w, enum loss reason, uint64_t samples)
{
	w->unwritten.lost[reason] += samples;
	w->totals.lost[reason] += samples;
}

void spool_writer_count_incident(struct spool_writer *w, enum incident incident, uint64_t count)
{
	w->unwritten.incidents[incident] += count;
	w->totals.incidents[incident] += count;
}

static void log_rate_limited_warning(struct spool_writer *w, const char *action, int error)
{
	uint64_t now = w->clock(CLOCK_BOOTTIME);
	if (now < w->next_warning_ns)
		return;
	w->next_warning_ns = now + WARNING_INTERVAL_NS;
	if (error == -ENOSPC)
		log_warning(
			"no space in %s (size limit %s, minimum free disk space %s); samples are counted as lost. Free some disk space, or raise --max-size",
			w->options.path, format_size(w->quota.max_bytes).text,
			format_size(w->quota.min_free_bytes).text);
	else
		log_warning("cannot %s in %s: %s", action, w->options.path, strerror(-error));
}

static uint64_t get_boot_to_unix_ns(const struct spool_writer *w)
{
	uint64_t unix_ns = w->clock(CLOCK_REALTIME);
	return unix_ns - w->clock(CLOCK_BOOTTIME);
}

static void update_unsealed_range(struct spool_writer *w)
{
	uint64_t oldest = w->sequence;
	for (struct open_segment *s = w->segments; s < w->segments + SEGMENT_SLOTS; s++)
		if (s->state != STATE_FREE)
			oldest = MIN(oldest, s->entry.sequence);
	spool_quota_set_unsealed(&w->quota, oldest, w->sequence);
}

static uint64_t clamp_to_recording(const struct spool_writer *w, uint64_t boot_ns)
{
	return MIN(boot_ns, w->end_boot_ns ?: UINT64_MAX);
}

static void start_window(struct spool_writer *w, struct open_segment *s, uint64_t now)
{
	now = clamp_to_recording(w, now);
	s->start_boot_ns = now;
	s->builder.boot_to_unix_ns = get_boot_to_unix_ns(w);
	s->builder.encoder.start_unix_ns = now + s->builder.boot_to_unix_ns;
}

static struct encoder make_encoder(const struct spool_writer *w, uint64_t sequence)
{
	return (struct encoder){
		.sequence = sequence,
		.period_ns = w->options.period_ns,
		.host = &w->options.host,
		.recording = w->recording,
	};
}

// Every sample before `written_unix_ns` is in a file. A failed write is retried by the next call.
static void update_interruption_marker(struct spool_writer *w, uint64_t written_unix_ns)
{
	struct encoder metadata = make_encoder(w, w->marker_sequence);
	metadata.start_unix_ns = written_unix_ns;
	if (w->is_marked_running && !w->finishing)
		interruption_marker_write(w->lock_fd, &metadata, w->zstd);
}

void spool_writer_mark_running(struct spool_writer *w)
{
	w->is_marked_running = true;
	update_interruption_marker(w, w->clock(CLOCK_REALTIME));
}

static void begin_segment(struct spool_writer *w, uint64_t now)
{
	for (struct open_segment *s = w->segments; s < w->segments + SEGMENT_SLOTS; s++) {
		if (w->current || s->state != STATE_FREE)
			continue;
		*s = (struct open_segment){
			.state = STATE_RECORDING,
			.builder = { .quota = &w->quota, .seed = w->seed },
			.entry.sequence = ++w->sequence,
			.fd = -1,
		};
		s->builder.encoder = make_encoder(w, w->sequence);
		start_window(w, s, now);
		w->current = s;
		update_unsealed_range(w);
	}
}

static void stop_recording(struct spool_writer *w, uint64_t now)
{
	w->current->state = STATE_WAITING;
	w->current->end_boot_ns = now;
	w->current->needs_flush = true;
	segment_builder_release_indexes(&w->current->builder);
	w->current = NULL;
}

static void release_segment(struct spool_writer *w, struct open_segment *s)
{
	if (s->fd >= 0)
		async_io_set_file(&w->io, get_slot_index(w, s), -1);
	closep(&s->fd);
	segment_builder_deinit(&s->builder);
	buffer_deinit(&s->block);
	s->state = STATE_FREE;
	update_unsealed_range(w);
}

static enum loss classify_loss(int error)
{
	if (error == -ENOSPC || error == -EDQUOT)
		return LOST_DISK_FULL;
	return error == -ENOMEM ? LOST_NO_MEMORY : LOST_WRITE_FAILED;
}

// Ends the segment at its last complete block, because later blocks would reference the failed one.
static void abort_segment(struct spool_writer *w, struct open_segment *s, int error)
{
	struct segment_counts *pending = &s->builder.encoder.pending;
	spool_writer_count_lost(w, classify_loss(error),
				s->block_counts.samples + pending->samples);
	move_counters(&s->block_counts, &w->unwritten);
	move_counters(pending, &w->unwritten);
	eviction_markers_end_block(&w->markers, w->spool, s->entry.sequence, false);
	if (s->fd >= 0 && ftruncate(s->fd, s->size) < 0)
		log_rate_limited_warning(w, "truncate a segment", -errno);
	log_rate_limited_warning(w, "write a segment", error);
	w->last_error = error;
	s->state = STATE_ENDED;
	if (w->current == s)
		w->current = NULL;
}

static int reclaim_space(struct spool_writer *w, uint64_t bytes)
{
	struct eviction_counts evicted;
	int r = spool_quota_reclaim(&w->quota, bytes, &evicted, &w->markers);
	for (int reason = 0; reason < LOSS_COUNT; reason++)
		spool_writer_count_lost(w, reason, evicted.samples[reason]);
	w->unwritten.lost[LOST_EVICTED] += evicted.losses; // already included in `totals`
	return r;
}

static int create_file(struct spool_writer *w, struct open_segment *s)
{
	int r = directory_create_file(w->spool->area_fds[SPOOL_OPEN],
				      spool_entry_name(&s->entry).text);
	if (r < 0)
		return r;
	s->fd = r;
	return async_io_set_file(&w->io, get_slot_index(w, s), s->fd);
}

static uint64_t get_footprint_growth(const struct open_segment *s, uint64_t bytes)
{
	return spool_quota_round_size(s->size + bytes) - spool_quota_round_size(s->size);
}

static void submit_block_write(struct spool_writer *w, struct open_segment *s)
{
	async_io_submit(&w->io, get_slot_index(w, s), s->block.data + s->block_bytes_written,
			s->block.size - s->block_bytes_written, s->size + s->block_bytes_written);
}

// Evicts before encoding, so that this block includes the eviction counts.
static int start_block(struct spool_writer *w, struct open_segment *s, uint64_t now, bool is_last)
{
	struct encoder *e = &s->builder.encoder;
	size_t bytes = encoder_pending_bytes(e);
	int r = reclaim_space(w,
			      get_footprint_growth(s, ZSTD_compressBound(bytes) + BLOCK_OVERHEAD));
	if (w->finishing && !bytes)
		r = 0; // exceed the budget by one page to record the final loss counts
	if (r == 0 && s->fd < 0)
		r = create_file(w, s);
	if (r < 0)
		return r;

	move_counters(&w->unwritten, &e->pending);
	s->block_counts = e->pending;
	s->block.size = s->block_bytes_written = 0;
	uint64_t end_boot_ns =
		clamp_to_recording(w, s->state == STATE_RECORDING ? now : s->end_boot_ns);
	r = encoder_write_block(e, end_boot_ns + s->builder.boot_to_unix_ns, is_last, w->zstd,
				&s->block);
	if (r < 0)
		return r;
	spool_quota_charge(&w->quota, get_footprint_growth(s, s->block.size));
	eviction_markers_begin_block(&w->markers, w->spool, s->entry.sequence,
				     s->size + s->block.size);
	submit_block_write(w, s);
	return 0;
}

static void finish_write(struct spool_writer *w, struct open_segment *s, int result)
{
	if (result <= 0) {
		abort_segment(w, s, result ?: -EIO);
		return;
	}
	s->block_bytes_written += result;
	if (s->block_bytes_written < s->block.size) {
		submit_block_write(w, s);
		return;
	}
	eviction_markers_end_block(&w->markers, w->spool, s->entry.sequence, true);
	s->size += s->block.size;
	s->entry.samples += s->block_counts.samples;
	s->entry.lost += counts_sum(s->block_counts.lost, LOSS_COUNT);
	w->totals.samples += s->block_counts.samples;
	w->totals.segment_bytes += s->block.size;
	s->block_counts = (struct segment_counts){};
}

// A segment is sealed even if its sync failed: the counts in its file name account for missing
// data.
static void finish_request(struct spool_writer *w, unsigned slot, int result)
{
	if (slot != READY_SLOT && w->segments[slot].state != STATE_SYNCING) {
		finish_write(w, &w->segments[slot], result);
		return;
	}
	if (slot != READY_SLOT)
		w->segments[slot].state = STATE_SYNCED;
	if (result < 0) {
		log_rate_limited_warning(w, "sync a segment", result);
		w->totals.failed_syncs++;
	}
}

static void seal_segment(struct spool_writer *w, struct open_segment *s)
{
	const int *fds = w->spool->area_fds;
	struct spool_entry sealed = s->entry;
	sealed.area = SPOOL_READY;
	struct spool_name name = spool_entry_name(&(struct spool_entry){ s->entry.sequence });
	if (!s->size && !sealed.lost) {
		unlinkat(fds[SPOOL_OPEN], name.text, 0);
	} else if (renameat(fds[SPOOL_OPEN], name.text, fds[SPOOL_READY],
			    spool_entry_name(&sealed).text) == 0) {
		w->ready_changed = true;
		if (s->end_boot_ns) // 0 after a failed write
			update_interruption_marker(w, s->end_boot_ns + s->builder.boot_to_unix_ns);
	} else {
		int error = -errno;
		log_rate_limited_warning(w, "seal a segment", error);
		if (classify_loss(error) == LOST_DISK_FULL && !w->finishing)
			return; // retry later
	}
	release_segment(w, s);
}

// Waits for unresolved files, but stops after RESOLVE_TIMEOUT_NS or before the slots run out.
static bool can_write_last_block(const struct spool_writer *w, const struct open_segment *s,
				 uint64_t now)
{
	return w->finishing || segment_builder_is_resolved(&s->builder) ||
	       now - s->end_boot_ns >= RESOLVE_TIMEOUT_NS ||
	       w->sequence - s->entry.sequence >= SEGMENT_SLOTS - 3;
}

// Starts the next write, sync or rename of a segment whose I/O slot is idle.
static void advance_segment(struct spool_writer *w, struct open_segment *s, uint64_t now)
{
	bool is_last = s->state == STATE_WAITING && can_write_last_block(w, s, now);
	if (is_last ||
	    (s->needs_flush && (s->state == STATE_RECORDING || s->state == STATE_WAITING))) {
		s->needs_flush = false;
		int r = start_block(w, s, now, is_last);
		if (r < 0)
			abort_segment(w, s, r);
		else if (is_last)
			s->state = STATE_ENDED;
		if (r == 0)
			return;
	}
	if (s->state == STATE_ENDED && s->size) {
		s->state = STATE_SYNCING;
		async_io_submit(&w->io, get_slot_index(w, s), NULL, 0, 0);
	} else if (s->state == STATE_ENDED || s->state == STATE_SYNCED) {
		seal_segment(w, s);
	}
}

// Advances all segments and reaps completions until further progress would block.
static void advance_segments(struct spool_writer *w, uint64_t now)
{
	for (bool again = true; again;) {
		for (struct open_segment *s = w->segments; s < w->segments + SEGMENT_SLOTS; s++)
			if (!w->io.slots[get_slot_index(w, s)].busy)
				advance_segment(w, s, now);
		if (w->ready_changed && !w->io.slots[READY_SLOT].busy) {
			w->ready_changed = false;
			async_io_submit(&w->io, READY_SLOT, NULL, 0, 0);
		}

		unsigned slot;
		int result;
		again = async_io_reap(&w->io, &slot, &result);
		if (again)
			finish_request(w, slot, result);
	}
	if (!w->finishing)
		begin_segment(w, now);
}

// A segment is limited to 1/16 of the budget, so that eviction is fine-grained.
static bool segment_is_full(const struct spool_writer *w, const struct open_segment *s)
{
	return segment_builder_is_full(&s->builder) ||
	       s->size + encoder_pending_bytes(&s->builder.encoder) >=
		       MIN(SEGMENT_TARGET_BYTES, w->quota.max_bytes / 16);
}

static void rotate_segment(struct spool_writer *w, uint64_t now)
{
	stop_recording(w, now);
	begin_segment(w, now);
}

void spool_writer_add_samples(struct spool_writer *w, const struct spool_sample *samples,
			      size_t count)
{
	struct open_segment *s = w->current;
	if (s && (count > 1 || s->builder.encoder.pending.samples % SAMPLES_PER_SIZE_CHECK == 0) &&
	    segment_is_full(w, s)) {
		uint64_t now = w->clock(CLOCK_BOOTTIME);
		rotate_segment(w, now);
		advance_segments(w, now);
	}
	for (const struct spool_sample *sample = samples; sample < samples + count; sample++) {
		if (!w->current)
			spool_writer_count_lost(w, LOST_DISK_SLOW, 1);
		else if (segment_builder_add_sample(&w->current->builder, sample) < 0)
			spool_writer_count_lost(w, LOST_NO_MEMORY, 1);
		else
			w->totals.truncated[sample->truncated] +=
				sample->truncated != TRUNCATED_NOT;
	}
}

void spool_writer_add_sample(struct spool_writer *w, const struct spool_sample *sample)
{
	spool_writer_add_samples(w, sample, 1);
}

// If written samples reference `file`, its metadata is flushed immediately, so that they can be
// symbolized even if the recorder is killed.
void spool_writer_resolve_file(struct spool_writer *w, struct spool_file *file)
{
	for (struct open_segment *s = w->segments; s < w->segments + SEGMENT_SLOTS; s++)
		if (s->state == STATE_RECORDING || s->state == STATE_WAITING)
			s->needs_flush |= segment_builder_resolve_file(&s->builder, file);
	advance_segments(w, w->clock(CLOCK_BOOTTIME));
}

static int publish_metrics(struct spool_writer *w)
{
	const char *path = w->options.metrics_path;
	w->published = w->totals;
	return spool_metrics_publish(&w->totals, w->quota.max_bytes, path ? AT_FDCWD : w->spool->fd,
				     path ?: "recorder.prom", path ? 0644 : SPOOL_FILE_MODE);
}

static void update_metrics(struct spool_writer *w, uint64_t now)
{
	w->totals.object_bytes = spool_quota_get_object_bytes(&w->quota);
	if (!w->finishing && w->next_publish_ns &&
	    (now < w->next_publish_ns || memcmp(&w->totals, &w->published, sizeof(w->totals)) == 0))
		return;
	w->next_publish_ns = now + SEGMENT_DURATION_NS;
	int r = publish_metrics(w);
	if (r < 0 && w->options.metrics_path && r != w->metrics_error)
		log_warning("cannot write %s: %s", w->options.metrics_path, strerror(-r));
	w->metrics_error = r;
}

// A segment has one CLOCK_BOOTTIME to CLOCK_REALTIME offset, so a wall clock step also ends it.
static bool rotation_is_due(const struct spool_writer *w, const struct open_segment *s,
			    uint64_t now)
{
	uint64_t step_ns = llabs((int64_t)(get_boot_to_unix_ns(w) - s->builder.boot_to_unix_ns));
	return now - s->start_boot_ns >= SEGMENT_DURATION_NS || step_ns >= CLOCK_STEP_NS;
}

void spool_writer_mark_start(struct spool_writer *w)
{
	if (w->current && !w->current->size)
		start_window(w, w->current, w->clock(CLOCK_BOOTTIME));
}

void spool_writer_mark_end(struct spool_writer *w)
{
	w->end_boot_ns = w->clock(CLOCK_BOOTTIME);
}

void spool_writer_tick(struct spool_writer *w)
{
	uint64_t now = w->clock(CLOCK_BOOTTIME);
	struct open_segment *s = w->current;
	reclaim_space(w, 0);
	if (s)
		s->needs_flush = encoder_pending_bytes(&s->builder.encoder) || has_unwritten(w);
	if (s && rotation_is_due(w, s, now)) {
		if (s->needs_flush || s->fd >= 0) {
			rotate_segment(w, now);
		} else {
			start_window(w, s, now); // an idle period creates no file
			update_interruption_marker(w, s->builder.encoder.start_unix_ns);
		}
	}
	advance_segments(w, now);
	update_metrics(w, now);
}

static void flush_all_segments(struct spool_writer *w, uint64_t now)
{
	if (w->current)
		stop_recording(w, now);
	do
		advance_segments(w, now);
	while (async_io_wait(&w->io));
}

// Stores the loss count in the name of an empty segment, which may succeed when no data can be
// written.
static void write_loss_only_segment(struct spool_writer *w)
{
	struct spool_entry entry = {
		.sequence = ++w->sequence,
		.lost = counts_sum(w->unwritten.lost, LOSS_COUNT),
		.area = SPOOL_READY,
	};
	int dir_fd = w->spool->area_fds[SPOOL_READY];
	_cleanup_close_ int fd =
		entry.lost ? directory_create_file(dir_fd, spool_entry_name(&entry).text) : -1;
	if (fd < 0)
		return;
	eviction_markers_end_block(&w->markers, w->spool, 0, true);
	fsync(dir_fd);
}

int spool_writer_finish(struct spool_writer *w)
{
	uint64_t now = w->clock(CLOCK_BOOTTIME);
	w->finishing = true;
	w->last_error = 0;
	flush_all_segments(w, now);
	if (has_unwritten(w)) {
		begin_segment(w, now);
		flush_all_segments(w, now);
	}
	if (has_unwritten(w))
		write_loss_only_segment(w);
	interruption_marker_remove(w->lock_fd);
	update_metrics(w, now);
	return has_unwritten(w) ? w->last_error : 0;
}

uint64_t spool_writer_get_sequence(const struct spool_writer *w)
{
	return w->sequence;
}

const struct spool_totals *spool_writer_get_totals(const struct spool_writer *w)
{
	return &w->totals;
}

int spool_writer_new(const struct spool_options *options, struct spool_writer **ret)
{
	_cleanup_(spool_writer_freep) struct spool_writer *w = calloc(1, sizeof(*w));
	if (!w)
		return log_errno(-ENOMEM, "cannot start the spool writer");
	w->options = *options;
	w->clock = options->clock ?: clock_ns;
	w->lock_fd = -1;
	async_io_init(&w->io, options->io_backend);

	int r = directory_prepare(options, &w->spool, &w->lock_fd);
	if (r < 0)
		return r;
	w->zstd = ZSTD_createCCtx();
	r = w->zstd ? spool_quota_init(&w->quota, w->spool, options->max_bytes) : -ENOMEM;
	if (r == 0)
		r = async_io_set_file(&w->io, READY_SLOT, w->spool->area_fds[SPOOL_READY]);
	if (r == 0 && getrandom(&w->seed, sizeof(w->seed), GRND_INSECURE) < 0)
		r = -errno;
	if (r < 0)
		return log_errno(r, "cannot start the spool writer in %s", options->path);

	// Starting at the current time keeps sequence numbers unique even after the uploader has
	// emptied the spool.
	w->recording.start_unix_ns = w->clock(CLOCK_REALTIME);
	w->sequence = MAX(w->quota.sequence + 1, w->recording.start_unix_ns / NS_PER_S);
	w->marker_sequence = w->sequence;
	w->totals.earlier_segments = w->quota.initial_segment_count;
	begin_segment(w, w->clock(CLOCK_BOOTTIME));
	*ret = take_ptr(&w);
	return 0;
}

void spool_writer_free(struct spool_writer *w)
{
	if (!w)
		return;
	async_io_deinit(&w->io);
	for (struct open_segment *s = w->segments; s < w->segments + SEGMENT_SLOTS; s++)
		if (s->state != STATE_FREE)
			release_segment(w, s);
	spool_quota_deinit(&w->quota);
	vec_deinit(&w->markers);
	ZSTD_freeCCtx(w->zstd);
	spool_free(w->spool);
	closep(&w->lock_fd);
	free(w);
}

enum bundle_state spool_bundle_find(struct spool_writer *w, const struct content_id *id)
{
	return spool_quota_pin_bundle(&w->quota, id, 1);
}

bool spool_bundle_is_intact(struct spool_writer *w, const struct content_id *id)
{
	struct file_range file;
	if (spool_bundle_find(w, id) == BUNDLE_UNFINISHED ||
	    spool_open_file(w->spool, SPOOL_OBJECTS, spool_bundle_name(id).text, &file) < 0)
		return false;
	_cleanup_close_ int fd = file.fd;
	int r = spool_verify_bundle(&file, id);
	file_range_drop_cache(&file);
	return r == 0;
}

int spool_bundle_begin(struct spool_writer *w, enum bundle_state kind, uint64_t bytes,
		       struct spool_bundle *ret)
{
	return spool_quota_begin_bundle(&w->quota, kind, bytes, ret);
}

int spool_bundle_end(struct spool_writer *w, struct spool_bundle *bundle, enum bundle_state kind,
		     const struct content_id *id)
{
	return spool_quota_end_bundle(&w->quota, bundle, kind, id);
}
