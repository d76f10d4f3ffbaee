#include "uploader/export/sender.h"

#include <inttypes.h>
#include <malloc.h>

#include "common/clock.h"
#include "common/log.h"
#include "uploader/export/fanout.h"

#define WARNING_INTERVAL_NS (300 * NS_PER_S)
#define LOGGED_REJECTIONS_MAX 3

// How long the service retries a rate-limited batch before it releases the segments.
#define THROTTLED_BATCH_TIMEOUT_NS (30 * NS_PER_S)
#define SHUTDOWN_RETRY_DELAY_US 250000

// After this many consecutive unexplained errors, the service defers the request's segment.
#define ERRORS_BEFORE_DEFERRAL 4
// Deferring a segment of which some parts are stored would duplicate them at each retry. So the
// service rejects it instead, but only after this many errors, which take over two minutes.
#define ERRORS_BEFORE_REFUSING_PART 14
// --once and a replay assume an outage after deferring this many segments in a row.
#define DEFERRED_SEGMENTS_MAX 8

// Pyroscope's default ingestion window.
#define AGE_MAX_NS (3600 * NS_PER_S)
#define FUTURE_SKEW_MAX_NS (600 * NS_PER_S)

// The contents of the request in flight.
struct request_contents {
	size_t entry_count;
	bool is_cpu;
	bool is_partly_accepted; // see fanout_is_partly_accepted()
};

static void set_receiver(struct sender *s, const struct receiver *receiver)
{
	s->receiver = *receiver;
	s->otlp.dialect = receiver->dialect;
	if (!s->shifts_to_now)
		return;
	time_shift_init(&s->otlp.shift, s->input_start_unix_ns, s->input_end_unix_ns,
			receiver->max_age_ns, clock_ns(CLOCK_REALTIME));
	if (s->otlp.shift.divisor > 1)
		log_info(
			"%s accepts only recent data, so the time axis is compressed by a factor of "
			"%" PRIu64 "; totals are unchanged",
			receiver->name, s->otlp.shift.divisor);
}

void sender_shift_to_now(struct sender *s, uint64_t start_unix_ns, uint64_t end_unix_ns)
{
	s->shifts_to_now = true;
	s->input_start_unix_ns = start_unix_ns;
	s->input_end_unix_ns = end_unix_ns;
	set_receiver(s, &s->receiver);
}

int sender_init(struct sender *s, const struct upload_settings *settings,
		struct shutdown_monitor *shutdown_monitor)
{
	s->settings = settings;
	s->shutdown_monitor = shutdown_monitor;
	s->backoff = backoff_init(settings->request_size);
	s->exporter.interrupted = shutdown_monitor_should_abort_request;
	s->exporter.context = shutdown_monitor;
	s->exporter.dry_run = settings->dry_run;
	s->otlp = settings->otlp;
	s->is_receiver_identified = settings->receiver.name || settings->dry_run;
	set_receiver(s, &settings->receiver);
	if (otlp_writer_new(&s->otlp, &s->writer) < 0)
		return log_errno(-ENOMEM, "cannot start uploading");
	return batch_clear(&s->batch, true)
		       ?: symbolizer_new(&settings->symbols, &s->symbolizer)
		       ?: exporter_init(&s->exporter, &settings->destination);
}

void sender_deinit(struct sender *s)
{
	progress_clear(&s->progress);
	batch_deinit(&s->batch);
	symbolizer_free(s->symbolizer);
	otlp_writer_free(s->writer);
	exporter_deinit(&s->exporter);
	deferral_deinit(&s->kind_deferral);
	deferral_deinit(&s->segment_deferral);
	buffer_deinit(&s->request);
	buffer_deinit(&s->body.bytes);
}

int sender_release_memory(struct sender *s)
{
	if (s->is_memory_released)
		return 0;
	s->is_memory_released = true;
	otlp_writer_release_memory(s->writer);
	symbolizer_release_memory(s->symbolizer);
	buffer_deinit(&s->request);
	buffer_deinit(&s->body.bytes);
	int r = batch_clear(&s->batch, true);
	malloc_trim(0);
	return r;
}

void sender_publish_metrics(struct sender *s, bool force)
{
	const char *path = s->settings->metrics_path;
	uint64_t now_ns = clock_ns(CLOCK_MONOTONIC);
	if (!path || (!force && now_ns - s->last_metrics_ns < NS_PER_S))
		return;
	if (s->last_metrics_ns && !s->metrics_failed &&
	    memcmp(&s->published, &s->counters, sizeof(s->counters)) == 0 &&
	    access(path, F_OK) == 0)
		return;
	s->last_metrics_ns = now_ns;
	s->published = s->counters;
	int r = upload_counters_publish(&s->counters, path, s->settings->metrics_mode);
	if (r < 0 && !s->metrics_failed)
		log_warning("cannot write counters to %s: %s; set another path with --metrics-file",
			    path, strerror(-r));
	s->metrics_failed = r < 0;
}

// Stores entry->done in the segment's file name, and resets its attempt count. ENOSPC is ignored: a
// full disk must not stop the program that frees it.
static int persist_progress(struct batch_entry *entry)
{
	const struct spool_entry *stored = &entry->claim.entry;
	if (!entry->claim.spool || (stored->done == entry->done && !stored->attempts))
		return 0;
	int r = claim_record_progress(&entry->claim, entry->done, 0);
	return r < 0 && r != -ENOSPC ? log_errno(r, "cannot rename %s", entry->name) : 0;
}

int sender_reject(struct sender *s, const char *name, struct claim *claim, uint64_t samples,
		  const char *reason)
{
	int r = claim->spool ? claim_reject(claim, reason) : 0;
	if (r < 0)
		return log_errno(r, "cannot move %s to rejected/", name);
	s->counters.rejected_samples += samples;
	s->counters.rejected_segments++;
	progress_advance(&s->progress, samples);

	if (s->consecutive_rejections <= LOGGED_REJECTIONS_MAX)
		progress_clear(&s->progress);
	if (s->consecutive_rejections < LOGGED_REJECTIONS_MAX)
		log_error("%s was rejected: %s",
			  claim->spool ? spool_entry_name(&claim->entry).text : name, reason);
	else if (s->consecutive_rejections == LOGGED_REJECTIONS_MAX)
		log_error("more segments are being rejected; they are counted, but not listed");
	s->consecutive_rejections++;
	return 0;
}

static int finish_entry(struct sender *s, struct batch_entry *entry)
{
	struct claim *claim = &entry->claim;
	uint64_t unreadable_count = entry->window.lost[LOST_DAMAGED];
	if (claim->spool) {
		// Keep a damaged segment: after a transient I/O error, another read may recover
		// more.
		int r = s->settings->keep || unreadable_count ? claim_move(claim, SPOOL_SENT)
							      : claim_delete(claim);
		if (r < 0)
			return log_errno(r, "cannot remove %s from the queue", entry->name);
	}
	if (claim->spool && unreadable_count) {
		progress_clear(&s->progress);
		log_warning("%s is damaged: %" PRIu64 " of its samples could not be read. The rest "
			    "were delivered, and it is kept in sent/",
			    spool_entry_name(&claim->entry).text, unreadable_count);
	}
	entry->is_finished = true;
	s->counters.delivered_segments++;
	s->counters.damaged_segments += unreadable_count > 0;
	for (size_t i = 0; i < LOSS_COUNT; i++)
		s->counters.lost[i] += entry->window.lost[i];
	return 0;
}

// Advances `entry` by `points`, and adds their samples to `counter`.
static int advance_entry(struct sender *s, struct batch_entry *entry, size_t points,
			 uint64_t *counter)
{
	uint64_t samples = batch_entry_count_samples(entry, entry->done, entry->done + points);
	*counter += samples;
	entry->done += points;
	progress_advance(&s->progress, samples);

	size_t end = entry->window.point_count;
	if (entry->done < end && s->settings->cpu_only &&
	    entry->window.points[entry->done].kind != SAMPLE_CPU) {
		s->counters.skipped_samples += batch_entry_count_samples(entry, entry->done, end);
		entry->done = end;
	}
	return entry->done == end ? finish_entry(s, entry) : points ? persist_progress(entry) : 0;
}

static const char *get_timestamp_hint(const struct sender *s, const struct batch_entry *entry)
{
	uint64_t start_ns = otlp_shift_time(&s->otlp.shift, entry->window.start_unix_ns);
	uint64_t now_ns = clock_ns(CLOCK_REALTIME);
	if (start_ns + AGE_MAX_NS < now_ns)
		return "; the data is over an hour old, which Pyroscope accepts only with a larger "
		       "-validation.reject-older-than, or replay it with --shift-to-now";
	if (start_ns > now_ns + FUTURE_SKEW_MAX_NS)
		return "; the data is dated in the future, which Pyroscope accepts only with a larger "
		       "-validation.reject-newer-than, or replay it with --shift-to-now";
	return "";
}

static int reject_entry(struct sender *s, struct batch_entry *entry,
			const struct export_result *result)
{
	char reason[2000];
	snprintf(reason, sizeof(reason), "%s%s%s%s",
		 exporter_format_result(&s->exporter, result).text,
		 result->outcome == OUTCOME_PARTIAL
			 ? "; resending it duplicates the accepted profiles"
			 : "",
		 get_timestamp_hint(s, entry),
		 entry->window.points[entry->done].kind == SAMPLE_CPU
			 ? ""
			 : "; its CPU samples were delivered, and --cpu-only sends no others");
	entry->is_finished = true;
	return sender_reject(
		s, entry->name, &entry->claim,
		batch_entry_count_samples(entry, entry->done, entry->window.point_count), reason);
}

// Returns the end index of the unsent points of `kind`. The points are sorted by kind.
static size_t find_end_of_kind(const struct batch_entry *entry, uint32_t kind)
{
	size_t end = entry->window.point_count;
	while (end > entry->done && entry->window.points[end - 1].kind > kind)
		end--;
	return entry->window.points[entry->done].kind == kind ? end : entry->done;
}

// All the CPU samples of a batch go first.
static uint32_t get_next_kind(const struct batch *b)
{
	uint32_t kind = SAMPLE_KIND_COUNT;
	vec_foreach(entry, &b->entries)
		if (!entry->is_finished)
			kind = MIN(kind, entry->window.points[entry->done].kind);
	return kind;
}

// Receivers need a time, so an input without one is dated at its upload.
static void update_times(struct sender *s)
{
	uint64_t now_ns = clock_ns(CLOCK_REALTIME);
	vec_foreach(entry, &s->batch.entries) {
		struct otlp_window *window = &entry->window;
		if (!window->start_unix_ns) {
			window->start_unix_ns = now_ns - s->otlp.shift.offset_ns;
			window->end_unix_ns += window->start_unix_ns;
		}
		if (s->shifts_to_now && !entry->is_finished)
			time_shift_keep_in_window(&s->otlp.shift, window->start_unix_ns,
						  s->receiver.max_age_ns, now_ns);
	}
}

// A request holds one kind of sample, because some receivers refuse all but CPU samples.
static int build_request(struct sender *s, struct request_contents *ret)
{
	uint32_t kind = get_next_kind(&s->batch);
	*ret = (struct request_contents){ .is_cpu = kind == SAMPLE_CPU };
	bool is_full = false;
	update_times(s);
	otlp_writer_start(s->writer, s->batch.profile, backoff_get_size_limit(&s->backoff));
	s->body.point_count = 0;
	vec_foreach(entry, &s->batch.entries) {
		entry->in_flight_count = 0;
		if (entry->is_finished || is_full)
			continue;
		size_t end = find_end_of_kind(entry, kind);
		entry->in_flight_count =
			otlp_writer_add(s->writer, &entry->window, entry->done, end);
		ret->entry_count += entry->in_flight_count > 0;
		s->body.point_count += entry->in_flight_count;
		is_full = (s->one_segment_per_request && ret->entry_count) ||
			  entry->done + entry->in_flight_count < end;
	}
	if (s->receiver.needs_one_profile_per_request)
		return 0;

	s->request.size = 0;
	s->body.profile_count = otlp_writer_count_profiles(s->writer);
	int r = otlp_writer_finish(s->writer, &s->request)
			?: exporter_prepare(&s->exporter, &s->request, &s->body);
	return r < 0 ? log_errno(r, "cannot encode a request") : 0;
}

static bool should_log_warning(struct sender *s)
{
	uint64_t now_ns = clock_ns(CLOCK_MONOTONIC);
	if (s->last_warning_ns && now_ns - s->last_warning_ns < WARNING_INTERVAL_NS)
		return false;
	s->last_warning_ns = now_ns;
	progress_clear(&s->progress);
	return true;
}

static void record_success(struct sender *s, const struct export_result *result,
			   struct request_contents contents)
{
	s->consecutive_rejections = s->consecutive_deferred_segments = 0;
	if (!contents.is_cpu)
		deferral_deinit(&s->kind_deferral);
	if (*result->reason && should_log_warning(s))
		log_warning("%s", exporter_format_result(&s->exporter, result).text);
}

static int on_accepted(struct sender *s)
{
	int r = 0;
	vec_foreach(entry, &s->batch.entries)
		if (r == 0 && entry->in_flight_count)
			r = advance_entry(s, entry, entry->in_flight_count,
					  &s->counters.delivered_samples);
	return r;
}

// After a partial success nothing may be resent, not even to identify the rejected segment.
static int on_refused(struct sender *s, const struct export_result *result,
		      struct request_contents contents)
{
	if (result->outcome == OUTCOME_REFUSED && contents.entry_count > 1) {
		s->one_segment_per_request = true;
		return 0;
	}
	int r = 0;
	vec_foreach(entry, &s->batch.entries)
		if (r == 0 && entry->in_flight_count)
			r = reject_entry(s, entry, result);
	return r;
}

static int defer_entry(struct deferral *deferral, struct batch_entry *entry)
{
	if (entry->claim.spool)
		deferral_add_segment(deferral, entry->claim.entry.sequence);
	entry->is_finished = true;
	return persist_progress(entry);
}

// Call only when the batch has no CPU samples left.
static int defer_entries(struct sender *s)
{
	int r = 0;
	vec_foreach(entry, &s->batch.entries)
		if (r == 0 && !entry->is_finished)
			r = defer_entry(&s->kind_deferral, entry);
	return r;
}

// Returns whether the error may be due to the request's one segment, and has persisted for so long
// that the following segments should no longer wait.
static bool should_defer_segment(const struct sender *s, const struct export_result *result,
				 struct request_contents contents, bool is_past_deadline)
{
	if (!result->is_unexplained || contents.entry_count != 1 || !contents.is_cpu ||
	    contents.is_partly_accepted)
		return false;
	if (s->settings->retry_timeout_ns)
		return is_past_deadline && s->consecutive_deferred_segments < DEFERRED_SEGMENTS_MAX;
	return s->backoff.unexplained_error_count >= ERRORS_BEFORE_DEFERRAL;
}

static int defer_segment_in_flight(struct sender *s, const struct export_result *result)
{
	struct deferral *deferral = &s->segment_deferral;
	struct batch_entry *entry = s->batch.entries.items;
	while (!entry->in_flight_count)
		entry++;
	s->consecutive_deferred_segments++;
	if (s->settings->retry_timeout_ns) {
		progress_clear(&s->progress);
		log_error("cannot send %s to %s", entry->name,
			  exporter_format_result(&s->exporter, result).text);
		deferral->until_ns = DEFERRED_FOREVER;
		return defer_entry(deferral, entry);
	}
	if (!deferral_is_active(deferral)) {
		interner_clear(&deferral->sequences);
		deferral_extend(deferral, s->backoff.not_before_ns);
	}
	return defer_entry(deferral, entry) ?: -EAGAIN;
}

// With --once or a replay: if only a non-CPU request failed, continues with the CPU samples, which
// the receiver may still accept.
static int abandon_retries(struct sender *s, const struct export_result *result,
			   struct request_contents contents, int error)
{
	bool can_continue = error == -EAGAIN && !contents.is_cpu &&
			    result->retry_after_ns < s->settings->retry_timeout_ns;
	progress_clear(&s->progress);
	log_error("cannot send %sto %s", can_continue ? "non-CPU samples " : "",
		  exporter_format_result(&s->exporter, result).text);
	if (!can_continue)
		return error;
	s->kind_deferral.until_ns = DEFERRED_FOREVER;
	shutdown_monitor_sleep_until(s->shutdown_monitor,
				     clock_ns(CLOCK_MONOTONIC) + result->retry_after_ns, -1);
	return 0;
}

static void log_failure(struct sender *s, const struct export_result *result,
			struct request_contents contents)
{
	bool is_throttled = result->outcome == OUTCOME_THROTTLED;
	if (!is_throttled && !s->is_receiver_unreachable)
		s->last_warning_ns = 0;
	s->is_receiver_unreachable |= !is_throttled;
	if (!should_log_warning(s))
		return;
	struct result_message message = exporter_format_result(&s->exporter, result);
	if (is_throttled)
		log_info("slowing down for the rate limit of %s", message.text);
	else
		log_warning("cannot send %sto %s; trying again",
			    contents.is_cpu ? "" : "non-CPU samples ", message.text);
}

// Returns whether the service retries without releasing the batch.
static bool should_retry_in_place(const struct sender *s, const struct export_result *result,
				  struct request_contents contents)
{
	return contents.is_partly_accepted ||
	       (result->is_unexplained &&
		s->backoff.unexplained_error_count < ERRORS_BEFORE_DEFERRAL) ||
	       (result->outcome == OUTCOME_THROTTLED &&
		s->backoff.not_before_ns < s->failing_since_ns + THROTTLED_BATCH_TIMEOUT_NS);
}

static int on_failure(struct sender *s, const struct export_result *result,
		      struct request_contents contents)
{
	if (shutdown_monitor_should_stop(s->shutdown_monitor)) {
		if (!contents.is_partly_accepted ||
		    shutdown_monitor_should_abort_request(s->shutdown_monitor))
			return -EINTR;
		usleep(SHUTDOWN_RETRY_DELAY_US);
		return 0;
	}
	uint64_t retry_timeout_ns = s->settings->retry_timeout_ns;
	int error = result->outcome == OUTCOME_MISCONFIGURED ? -EKEYREJECTED : -EAGAIN;
	uint64_t deadline_ns =
		retry_timeout_ns ? s->failing_since_ns + retry_timeout_ns : UINT64_MAX;
	bool is_past_deadline = clock_ns(CLOCK_MONOTONIC) + result->retry_after_ns >= deadline_ns;
	s->one_segment_per_request |= result->is_unexplained;
	if (should_defer_segment(s, result, contents, is_past_deadline))
		return defer_segment_in_flight(s, result);
	if (retry_timeout_ns && (error == -EKEYREJECTED || is_past_deadline))
		return abandon_retries(s, result, contents, error);

	log_failure(s, result, contents);
	if (retry_timeout_ns || should_retry_in_place(s, result, contents)) {
		shutdown_monitor_sleep_until(s->shutdown_monitor,
					     MIN(s->backoff.not_before_ns, deadline_ns), -1);
		return 0;
	}
	if (contents.is_cpu)
		return error;
	deferral_extend(&s->kind_deferral, s->backoff.not_before_ns);
	return defer_entries(s) ?: error;
}

// Waits for the pause that a rate limit has caused. Call it before each request.
static void begin_attempt(struct sender *s)
{
	shutdown_monitor_sleep_until(s->shutdown_monitor, s->backoff.paused_until_ns, -1);
	if (!s->backoff.consecutive_failures)
		s->failing_since_ns = clock_ns(CLOCK_MONOTONIC);
}

static void update_backoff(struct sender *s, const struct export_result *result, size_t size)
{
	uint64_t now_ns = clock_ns(CLOCK_MONOTONIC);
	backoff_update(&s->backoff, result, size, now_ns);
	if (s->backoff.consecutive_failures)
		return;
	s->failing_since_ns = now_ns;
	if (s->is_receiver_unreachable)
		log_info("%s is reachable again", s->settings->destination.name);
	s->is_receiver_unreachable = false;
}

// Sends no samples: the request is built again for the identified receiver.
static int identify_receiver(struct sender *s)
{
	struct receiver receiver;
	struct export_result failure;
	begin_attempt(s);
	if (receiver_identify(&s->exporter, &receiver, &failure)) {
		s->is_receiver_identified = true;
		if (!streq(receiver.name, s->receiver.name ?: ""))
			set_receiver(s, &receiver);
		return 0;
	}
	s->counters.requests[failure.outcome]++;
	update_backoff(s, &failure, 0);
	return on_failure(s, &failure, (struct request_contents){ .is_cpu = true });
}

// A proxy can hide a receiver from receiver_identify(), or respond for it while it is down.
static void review_receiver(struct sender *s, const struct export_result *result)
{
	if (s->settings->receiver.name || result->outcome == OUTCOME_ACCEPTED)
		return;
	struct receiver receiver;
	if (receiver_match_error(result, &receiver))
		set_receiver(s, &receiver);
	else if (!s->counters.requests[OUTCOME_ACCEPTED] && outcome_is_transient(result->outcome))
		s->is_receiver_identified = false;
}

static int send_request(struct sender *s, struct request_contents contents)
{
	struct export_result result;
	begin_attempt(s);
	exporter_send(&s->exporter, &s->body, 1, &result);
	upload_counters_add_request(&s->counters, &s->body, result.outcome);
	update_backoff(s, &result, s->request.size);
	review_receiver(s, &result);
	// With one profile in a request, a rate limit refuses all of it, which can be retried.
	s->receiver.needs_one_profile_per_request |= result.throttled_profile_count > 0;

	switch (result.outcome) {
	case OUTCOME_ACCEPTED:
		record_success(s, &result, contents);
		return on_accepted(s);
	case OUTCOME_PARTIAL:
	case OUTCOME_REFUSED:
		return on_refused(s, &result, contents);
	case OUTCOME_TOO_LARGE:
		return 0;
	default:
		return on_failure(s, &result, contents);
	}
}

static void warn_if_outside_index_window(struct sender *s, const struct batch_entry *entry)
{
	uint64_t window_ns = s->receiver.index_window_ns;
	uint64_t start_ns = otlp_shift_time(&s->otlp.shift, entry->window.start_unix_ns);
	if (!window_ns || s->warned_index_window || start_ns + window_ns > clock_ns(CLOCK_REALTIME))
		return;
	s->warned_index_window = true;
	progress_clear(&s->progress);
	log_warning("the data is over a day old: Pyroscope 2 finds it only for a query whose range "
		    "ends at most a day before this upload, which needs a larger "
		    "-querier.max-query-length; --shift-to-now avoids that");
}

// Advances or rejects each entry that has no pending part left.
static int finish_fanout_entries(struct sender *s, struct fanout *f)
{
	int r = 0;
	for (size_t i = 0; r == 0 && i < s->batch.entries.count; i++) {
		struct batch_entry *entry = &s->batch.entries.items[i];
		struct fanout_entry *state = &f->entries[i];
		if (!entry->in_flight_count || state->pending_part_count)
			continue;
		if (state->has_accepted_part)
			warn_if_outside_index_window(s, entry);
		state->refusal.outcome =
			state->has_accepted_part ? OUTCOME_PARTIAL : OUTCOME_REFUSED;
		r = state->has_refused_part ? reject_entry(s, entry, &state->refusal)
					    : advance_entry(s, entry, entry->in_flight_count,
							    &s->counters.delivered_samples);
		entry->in_flight_count = 0;
	}
	return r;
}

// Returns 1 to continue with the pending parts, and 0 if the next request must be built.
static int send_round(struct sender *s, struct fanout *f, struct request_contents contents)
{
	struct fanout_round round;
	begin_attempt(s);
	update_times(s);
	f->refuses_unexplained_errors =
		s->backoff.unexplained_error_count >= ERRORS_BEFORE_REFUSING_PART;
	int r = fanout_send_round(f, &s->exporter, backoff_get_size_limit(&s->backoff),
				  &s->counters, &round);
	if (r < 0)
		return log_errno(r, "cannot encode a request");
	if (round.has_accepted_part) {
		update_backoff(s, &round.success, 0);
		record_success(s, &round.success, contents);
	} else if (!round.has_failed_part) {
		update_backoff(s, &(struct export_result){ OUTCOME_REFUSED }, 0);
	}
	if (round.has_failed_part)
		update_backoff(s, &round.failure, round.failed_size);

	r = finish_fanout_entries(s, f);
	sender_publish_metrics(s, false);
	contents.is_partly_accepted = fanout_is_partly_accepted(f);
	if (r == 0 && round.has_failed_part && outcome_is_transient(round.failure.outcome))
		r = on_failure(s, &round.failure, contents);
	if (r < 0 || (!contents.is_cpu && deferral_is_active(&s->kind_deferral)))
		return r;
	if (round.has_failed_part || shutdown_monitor_should_stop(s->shutdown_monitor))
		return contents.is_partly_accepted;
	return fanout_has_pending_parts(f);
}

static int send_request_in_parts(struct sender *s, struct request_contents contents)
{
	_cleanup_(fanout_deinit) struct fanout fanout = {};
	if (fanout_init(&fanout, &s->batch, s->writer) < 0)
		return log_errno(-ENOMEM, "cannot encode a request");
	int r;
	do
		r = send_round(s, &fanout, contents);
	while (r > 0);
	if (fanout_is_partly_accepted(&fanout))
		log_warning("%s has accepted only a part of the last request; sending the request "
			    "again duplicates that part",
			    s->settings->destination.name);
	return r;
}

static int dispatch_request(struct sender *s, struct request_contents contents)
{
	if (shutdown_monitor_should_stop(s->shutdown_monitor))
		return -EINTR;
	if (!s->is_receiver_identified)
		return identify_receiver(s);
	return s->receiver.needs_one_profile_per_request ? send_request_in_parts(s, contents)
							 : send_request(s, contents);
}

static bool has_unfinished_entries(const struct batch *b)
{
	vec_foreach(entry, &b->entries)
		if (!entry->is_finished)
			return true;
	return false;
}

static int send_entries(struct sender *s)
{
	int r = 0;
	s->one_segment_per_request = s->backoff.unexplained_error_count >= ERRORS_BEFORE_DEFERRAL;
	vec_foreach(entry, &s->batch.entries)
		r = r ?: advance_entry(s, entry, 0, &s->counters.delivered_samples);

	while (r == 0 && has_unfinished_entries(&s->batch)) {
		if (deferral_is_active(&s->kind_deferral) && get_next_kind(&s->batch) != SAMPLE_CPU)
			return defer_entries(s);
		struct request_contents contents;
		r = build_request(s, &contents);
		// Reset the attempt counts first: being killed while waiting for the receiver must
		// not mark a segment as poison.
		vec_foreach(entry, &s->batch.entries)
			if (r == 0 && !entry->is_finished)
				r = persist_progress(entry);
		r = r ?: dispatch_request(s, contents);
		sender_publish_metrics(s, false);
	}
	return r;
}

int sender_deliver(struct sender *s, struct input *input)
{
	s->is_memory_released = false;
	int r = symbolizer_symbolize_profile(s->symbolizer, s->batch.profile, &input, input != NULL)
			?: send_entries(s);
	return batch_clear(&s->batch, false) ?: r;
}

int sender_deliver_backlog(struct sender *s, struct input *input)
{
	uint64_t rate = s->settings->backlog_rate, start_ns = clock_ns(CLOCK_MONOTONIC);
	uint64_t interval_ns = rate ? s->batch.point_count * NS_PER_S / rate : 0;
	int r = sender_deliver(s, input);
	if (r == 0)
		s->backlog_not_before_ns = start_ns + interval_ns;
	return r;
}

bool sender_backlog_batch_is_full(const struct sender *s)
{
	uint64_t rate = s->settings->backlog_rate;
	return batch_is_full(&s->batch) || (rate && s->batch.point_count >= rate);
}
