#include "uploader/export/queue.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/inotify.h>
#include <sys/stat.h>

#include "common/clock.h"
#include "common/log.h"

#define ATTEMPTS_MAX 4
#define RESCAN_NS (5 * NS_PER_S) // detects a crashed recorder or uploader
#define BUSY_POLL_NS (50 * NS_PER_MS)
#define SYMBOLS_LIFETIME_NS (600 * NS_PER_S) // picks up newly installed debug files

int queue_open(struct queue *q, struct sender *sender, const char *path)
{
	*q = (struct queue){ .sender = sender, .path = path };
	int r = spool_open(path, &q->spool);
	if (r == -EMEDIUMTYPE || r == -ENOTDIR) {
		log_error(
			"%s is not a spool directory; pass files to 'bobbin upload' without --spool",
			path);
		return r;
	}
	if (r < 0) {
		log_errno(r, "cannot open the spool %s", path);
		if (r == -EACCES)
			log_info(
				"a spool is accessible only to its owner and to the group set with `bobbin record --group`");
		return r;
	}
	if (!sender->settings->dry_run) {
		spool_restore_directory(q->spool, SPOOL_SENT);
		spool_restore_directory(q->spool, SPOOL_REJECTED);
	}
	return input_open(path, &q->bundles);
}

void queue_close(struct queue *q)
{
	// The claims refer to the spool.
	if (q->sender)
		batch_deinit(&q->sender->batch);
	spool_free(q->spool);
	input_free(q->bundles);
	vec_deinit(&q->list);
}

static int list_area(struct queue *q, enum spool_area area)
{
	q->list.count = q->busy_count = q->unreadable_count = q->deferred_count = 0;
	int r = spool_list(q->spool, area, &q->list);
	return r < 0 ? log_errno(r, "cannot list %s/%s", q->path, spool_area_name(area)) : 0;
}

static int scan_ready(struct queue *q)
{
	q->unsealed_count = q->sender->settings->dry_run ? 0 : spool_recover(q->spool);
	int r = list_area(q, SPOOL_READY);
	struct upload_counters *counters = &q->sender->counters;
	counters->waiting_segments = q->list.count;
	counters->waiting_samples = 0;
	vec_foreach(entry, &q->list)
		counters->waiting_samples += spool_entry_unsent(entry);
	return r;
}

// Returns whether the segment was claimed.
static bool try_claim(struct queue *q, const struct spool_entry *entry, struct claim *ret)
{
	int r = claim_take(q->spool, entry, ret);
	if (r == -EWOULDBLOCK || r == -ENOENT) {
		q->busy_count++;
	} else if (r < 0) {
		q->unreadable_count++;
		if (!q->warned_unreadable)
			log_errno(r, "cannot read %s/%s/%s", q->path, spool_area_name(entry->area),
				  spool_entry_name(entry).text);
		q->warned_unreadable = true;
	}
	return r == 0;
}

int queue_restore_rejected(struct queue *q)
{
	int r = list_area(q, SPOOL_REJECTED);
	vec_foreach(entry, &q->list) {
		_cleanup_(claim_release) struct claim claim = {};
		if (r == 0 && try_claim(q, entry, &claim) &&
		    (r = claim_move(&claim, SPOOL_READY)) < 0)
			log_errno(r, "cannot move %s to ready/", spool_entry_name(entry).text);
	}
	return r;
}

// Returns NULL on success, and otherwise the reason for rejecting the segment.
static const char *decode_segment(const struct claim *claim, struct segment **ret)
{
	if (claim->entry.attempts > ATTEMPTS_MAX)
		return "the uploader died several times while working on it";
	int r = spool_entry_decode(&claim->entry, &claim->file, ret);
	if (r == -EPROTONOSUPPORT)
		return "it needs a later release of Bobbin";
	if (r < 0)
		return strerror(-r);
	return !(*ret)->samples.count && (*ret)->lost[LOST_DAMAGED] ? "it is damaged throughout"
								    : NULL;
}

// The attempt count is incremented before the segment is read, and the sender resets it once it has
// encoded a request. A growing count therefore identifies a poison segment, which crashes the
// uploader.
static int record_attempt(struct queue *q, struct claim *claim)
{
	uint8_t attempts = MIN(claim->entry.attempts, ATTEMPTS_MAX) + 1;
	int r = claim_record_progress(claim, claim->entry.done, attempts);
	if (r == 0 || r == -ENOSPC)
		return 0;
	log_errno(r, "cannot modify %s/ready", q->path);
	log_info("'bobbin upload %s', without --spool, sends a spool without modifying it",
		 q->path);
	return r;
}

static int load_segment(struct queue *q, const struct spool_entry *entry)
{
	struct sender *s = q->sender;
	_cleanup_(claim_release) struct claim claim = {};
	bool is_deferred = sender_has_deferred_segment(s, entry->sequence);
	q->deferred_count += is_deferred;
	if (is_deferred || !try_claim(q, entry, &claim))
		return 0;
	int r = s->settings->dry_run ? 0 : record_attempt(q, &claim);
	if (r < 0)
		return r;

	_cleanup_(segment_freep) struct segment *segment = NULL;
	const char *reject_reason = decode_segment(&claim, &segment);
	if (s->settings->dry_run) {
		claim_release(&claim);
		claim.spool = NULL;
	}
	struct spool_name name = spool_entry_name(entry);
	if (reject_reason)
		return sender_reject(s, name.text, &claim, spool_entry_unsent(entry),
				     reject_reason);
	r = batch_add_segment(&s->batch, name.text, &claim, segment, NULL);
	if (r == 0)
		claim = (struct claim){};
	return r;
}

// Loads the entries [*index, end) until the batch is full. A segment with earlier attempts gets its
// own batch, so that a crash is not attributed to other segments.
static int fill_batch(struct queue *q, size_t *index, size_t end, bool is_backlog)
{
	struct sender *s = q->sender;
	int r = 0;
	while (r == 0 && *index < end && !shutdown_monitor_should_stop(s->shutdown_monitor)) {
		const struct spool_entry *entry = &q->list.items[*index];
		bool is_full =
			is_backlog ? sender_backlog_batch_is_full(s) : batch_is_full(&s->batch);
		if (s->batch.entries.count && (is_full || entry->attempts))
			break;
		r = load_segment(q, entry);
		++*index;
		if (entry->attempts && s->batch.entries.count)
			break;
	}
	return r;
}

static int send_list(struct queue *q)
{
	struct sender *s = q->sender;
	int r = 0;
	for (size_t index = 0; r == 0 && index < q->list.count;) {
		shutdown_monitor_sleep_until(s->shutdown_monitor, s->backlog_not_before_ns, -1);
		if (shutdown_monitor_should_stop(s->shutdown_monitor))
			return -EINTR;
		r = fill_batch(q, &index, q->list.count, true)
			    ?: sender_deliver_backlog(s, q->bundles);
	}
	return r;
}

// Also waits for segments that another uploader has claimed, because that uploader may still fail
// or crash.
static int send_until_empty(struct queue *q, uint64_t last_sequence)
{
	struct sender *s = q->sender;
	uint64_t deadline_ns = 0;
	for (size_t previous_busy_count = SIZE_MAX;;) {
		int r = send_list(q);
		if (r < 0 || !q->busy_count || s->settings->dry_run)
			return r;
		uint64_t now_ns = clock_ns(CLOCK_MONOTONIC);
		if (q->busy_count < previous_busy_count)
			deadline_ns = now_ns + s->settings->retry_timeout_ns;
		previous_busy_count = q->busy_count;
		if (now_ns > deadline_ns) {
			log_error("another uploader holds %zu of the segments",
				  previous_busy_count);
			return -EAGAIN;
		}
		shutdown_monitor_sleep_until(s->shutdown_monitor, now_ns + BUSY_POLL_NS, -1);
		r = scan_ready(q);
		if (r < 0)
			return r;
		while (q->list.count && q->list.items[q->list.count - 1].sequence > last_sequence)
			q->list.count--;
	}
}

int queue_drain(struct queue *q)
{
	struct sender *s = q->sender;
	int r = scan_ready(q);
	s->progress = progress_begin("Uploading", s->counters.waiting_samples);
	if (r == 0 && q->list.count)
		r = send_until_empty(q, q->list.items[q->list.count - 1].sequence);
	progress_clear(&s->progress);
	if (r == 0 && q->unreadable_count)
		r = -EIO;
	r = r ?: sender_check_deferred(s);

	if (scan_ready(q) == 0 && r < 0)
		log_info("%" PRIu64 " samples stay in %s/ready", s->counters.waiting_samples,
			 q->path);
	if (r == 0 && q->unsealed_count) {
		log_error("a recorder died and left samples in %s/open, which this user cannot "
			  "move; the next recorder will",
			  q->path);
		return -EAGAIN;
	}
	return r;
}

struct service {
	int watch_fd;
	uint64_t first_recent_sequence; // older segments are backlog
	bool receiver_reachable;
	uint64_t symbols_expiry_ns;
};

// Sends one batch of recent segments or, if there are none, of backlog. Returns 1 if a batch was
// sent, and 0 if none was due.
static int send_next_batch(struct queue *q, struct service *service)
{
	struct sender *s = q->sender;
	size_t count = q->list.count;
	if (!service->receiver_reachable || !count)
		service->first_recent_sequence = count ? q->list.items[count - 1].sequence : 0;
	service->receiver_reachable = true;

	size_t backlog_count = count, index;
	while (backlog_count &&
	       q->list.items[backlog_count - 1].sequence >= service->first_recent_sequence)
		backlog_count--;
	index = backlog_count;
	int r = fill_batch(q, &index, count, false);
	if (r < 0 || s->batch.entries.count)
		return r ?: sender_deliver(s, q->bundles) ?: 1;

	if (clock_ns(CLOCK_MONOTONIC) < s->backlog_not_before_ns)
		return 0;
	index = 0;
	r = fill_batch(q, &index, backlog_count, true);
	return r ?: !s->batch.entries.count ? 0 : sender_deliver_backlog(s, q->bundles) ?: 1;
}

// inotify events only wake the service: the work comes from listing ready/.
static int rescan_spool(struct queue *q, struct service *service)
{
	char events[4096];
	while (read(service->watch_fd, events, sizeof(events)) > 0)
		continue;

	struct stat st;
	if (fstat(q->spool->area_fds[SPOOL_READY], &st) == 0 && !st.st_nlink) {
		log_error("%s/ready has been removed", q->path);
		return -ESTALE;
	}
	uint64_t now_ns = clock_ns(CLOCK_MONOTONIC);
	bool reset_profile = now_ns >= service->symbols_expiry_ns;
	if (reset_profile)
		service->symbols_expiry_ns = now_ns + SYMBOLS_LIFETIME_NS;
	return batch_clear(&q->sender->batch, reset_profile) ?: scan_ready(q);
}

static int watch_ready_directory(const struct queue *q, int *ret_fd)
{
	_cleanup_(buffer_deinit) struct buffer path = {};
	buffer_printf(&path, "%s/%s", q->path, spool_area_name(SPOOL_READY));
	*ret_fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
	if (path.failed || *ret_fd < 0 ||
	    inotify_add_watch(*ret_fd, (const char *)path.data, IN_MOVED_TO) < 0)
		return log_errno(-errno, "cannot watch %s/ready with inotify", q->path);
	return 0;
}

int queue_serve(struct queue *q)
{
	struct sender *s = q->sender;
	_cleanup_close_ int watch_fd = -1;
	int r = watch_ready_directory(q, &watch_fd);
	struct service service = { watch_fd };
	while (r >= 0 && !shutdown_monitor_should_stop(s->shutdown_monitor)) {
		r = rescan_spool(q, &service) ?: send_next_batch(q, &service);
		if (r == -EAGAIN || r == -EKEYREJECTED) {
			// No claim is held during the backoff, so the recorder can evict any
			// segment.
			sender_publish_metrics(s, true);
			r = sender_release_memory(s);
			shutdown_monitor_sleep_until(s->shutdown_monitor, s->backoff.not_before_ns,
						     -1);
			service.receiver_reachable = false;
		} else if (r == 0) {
			sender_publish_metrics(s, true);
			uint64_t wake_ns = clock_ns(CLOCK_MONOTONIC) + RESCAN_NS;
			if (q->list.count > q->busy_count + q->unreadable_count + q->deferred_count)
				wake_ns = MIN(wake_ns, s->backlog_not_before_ns);
			else
				r = sender_release_memory(s);
			shutdown_monitor_sleep_until(s->shutdown_monitor, wake_ns, watch_fd);
		}
	}
	return r >= 0 || r == -EINTR ? scan_ready(q) : r;
}
