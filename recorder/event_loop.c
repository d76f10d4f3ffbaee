// The event loop. It drains the ring buffer, and never blocks on a profiled file.
#include <poll.h>
#include <sys/signalfd.h>

#include "common/clock.h"
#include "common/io.h"
#include "common/log.h"
#include "recorder/recorder.h"
#include "recorder/sampler/attach.h"
#include "recorder/sampler/runtime_loader.h"
#include "recorder/summary.h"
#include "recorder/system/syscalls.h"

#define TICK_NS (950 * NS_PER_MS)   // so that each sample is flushed within one second
#define RECORDS_PER_ITERATION 65536 // bounds a drain, so that a busy ring cannot starve other work
#define SHUTDOWN_TIMEOUT_NS (20 * NS_PER_S)
#define TICKS_PER_SEGMENT 10
#define OFF_CPU_SCAN_MIN_AGE_NS NS_PER_S // shorter intervals are reported when they end
#define SCAN_TIMEOUT_NS (5 * NS_PER_S)
#define SIGNAL_GRACE_PERIOD_NS (3 * NS_PER_S)

enum source {
	SOURCE_WORKERS,
	SOURCE_SIGNAL,
	SOURCE_TARGET,
	SOURCE_EXAMINER,
	SOURCE_LOADER,
	SOURCE_RING,
	SOURCE_COUNT,
};

// Polls the first `source_count` sources until `deadline_ns`, and finishes completed worker tasks.
// Returns a bit mask of the ready sources.
static unsigned poll_sources(struct recorder *r, int source_count, uint64_t deadline_ns)
{
	size_t target_count = r->target_pidfds.count;
	struct pollfd fds[SOURCE_COUNT] = {
		[SOURCE_WORKERS] = { r->workers.done_fds[0], POLLIN },
		[SOURCE_SIGNAL] = { r->signal_fd, POLLIN },
		[SOURCE_TARGET] = { target_count ? r->target_pidfds.items[target_count - 1] : -1,
				    POLLIN },
		[SOURCE_EXAMINER] = { r->examiner.pidfd, POLLIN },
		[SOURCE_LOADER] = { sampler_get_loader(r->worker_context.sampler)->pidfd, POLLIN },
		[SOURCE_RING] = { sampler_get_ring_fd(r->worker_context.sampler), POLLIN },
	};
	uint64_t timeout_ns = deadline_ns - MIN(deadline_ns, clock_ns(CLOCK_MONOTONIC));
	ppoll(fds, source_count, &(struct timespec){ timeout_ns / NS_PER_S, timeout_ns % NS_PER_S },
	      NULL);

	unsigned ready = 0;
	for (int i = 0; i < source_count; i++)
		ready |= (fds[i].revents != 0) << i;
	if (ready & 1 << SOURCE_WORKERS)
		workers_collect(&r->workers);
	if (ready & 1 << SOURCE_TARGET && target_count > 1) {
		close(r->target_pidfds.items[--r->target_pidfds.count]);
		ready &= ~(1 << SOURCE_TARGET);
	}
	return ready;
}

void recorder_wait_for_workers(struct recorder *r, uint64_t timeout_ns)
{
	uint64_t start = clock_ns(CLOCK_MONOTONIC);
	for (uint64_t elapsed_ns = 0; r->workers.running.count && elapsed_ns < timeout_ns;) {
		// A stop signal is often delivered twice, to the process and to its process group,
		// so signals are ignored during the grace period.
		if (elapsed_ns < SIGNAL_GRACE_PERIOD_NS)
			poll_sources(r, SOURCE_WORKERS + 1,
				     start + MIN(timeout_ns, SIGNAL_GRACE_PERIOD_NS));
		else if (poll_sources(r, SOURCE_SIGNAL + 1, start + timeout_ns) &
			 1 << SOURCE_SIGNAL)
			return;
		elapsed_ns = clock_ns(CLOCK_MONOTONIC) - start;
	}
}

static void drain_ring(struct recorder *r)
{
	r->consumer.records_left = RECORDS_PER_ITERATION;
	sampler_drain_ring(r->worker_context.sampler);
	jit_symbolizer_probe_new_processes(&r->consumer.jit_symbolizer);
}

// Reads a pending signal and forwards it to the child command, unless the terminal generated it
// (SI_KERNEL), in which case the command has already received it.
static void forward_signal(struct recorder *r)
{
	struct signalfd_siginfo info;
	if (read_exact(r->signal_fd, sizeof(info), &info) == 0 && r->config->command &&
	    info.ssi_code != SI_KERNEL)
		sys_pidfd_send_signal(r->command.pidfd, (int)info.ssi_signo);
}

static void scan_run(struct task *task)
{
	struct off_cpu_scan *scan = (struct off_cpu_scan *)task;
	sampler_scan_off_cpu(scan->sampler, scan->min_age_ns);
}

static void scan_finish(struct task *task)
{
	((struct off_cpu_scan *)task)->sampler = NULL;
}

// The scan runs on a worker thread, because copying a thread's stack can block.
static void start_off_cpu_scan(struct recorder *r, uint64_t min_age_ns)
{
	if (!r->config->off_cpu || !attach_uses_scans(r->config) || r->scan.sampler)
		return;
	r->scan = (struct off_cpu_scan){ { scan_run, scan_finish },
					 r->worker_context.sampler,
					 min_age_ns };
	if (workers_start(&r->workers, &r->scan.task) < 0)
		r->scan.sampler = NULL;
}

static void wait_for_scans(struct recorder *r)
{
	uint64_t deadline = clock_ns(CLOCK_MONOTONIC) + SCAN_TIMEOUT_NS;
	for (uint64_t now;
	     (r->scan.sampler || r->resident_scan.sampler || r->goroutine_scan.is_running ||
	      allocation_tracker_is_scanning(&r->allocations)) &&
	     (now = clock_ns(CLOCK_MONOTONIC)) < deadline;) {
		poll_sources(r, SOURCE_WORKERS + 1, now + 5 * NS_PER_MS);
		drain_ring(r);
	}
}

static void take_last_snapshots(struct recorder *r)
{
	r->consumer.resident.is_last_round = true;
	wait_for_scans(r);
	resident_scan_start(&r->resident_scan, &r->registry);
	wait_for_scans(r);
}

static int handle_tick(struct recorder *r)
{
	if (++r->ticks % TICKS_PER_SEGMENT == TICKS_PER_SEGMENT - 1)
		start_off_cpu_scan(r, OFF_CPU_SCAN_MIN_AGE_NS);
	if (r->config->memory)
		resident_scan_tick(&r->resident_scan, &r->registry);
	if (r->ticks % TICKS_PER_SEGMENT == TICKS_PER_SEGMENT - 1)
		allocation_tracker_snapshot_heaps(&r->allocations);
	allocation_tracker_tick(&r->allocations);
	file_registry_tick(&r->registry);
	jit_symbolizer_tick(&r->consumer.jit_symbolizer);
	off_cpu_writer_flush_expired(&r->consumer.off_cpu, clock_ns(CLOCK_BOOTTIME));
	ring_consumer_flush_counters(&r->consumer);
	spool_writer_tick(r->worker_context.spool);
	notifier_keep_alive(&r->notifier);
	return sampler_tick(r->worker_context.sampler);
}

// Returns 0, or EXIT_TRY_AGAIN if the recorder must be restarted to continue recording.
static int run_event_loop(struct recorder *r, uint64_t end_ns)
{
	struct sampler *sampler = r->worker_context.sampler;
	for (uint64_t next_tick = clock_ns(CLOCK_MONOTONIC) + TICK_NS;;) {
		// The tick is independent of the timers' schedule: work that always followed an
		// expiration would never be sampled.
		uint64_t goroutine_scan_ns = goroutine_scan_get_due_time(&r->goroutine_scan);
		uint64_t deadline_ns = MIN(MIN(next_tick, end_ns), goroutine_scan_ns);
		unsigned ready = poll_sources(
			r, SOURCE_COUNT, MIN(deadline_ns, sampler_get_reschedule_time(sampler)));
		sampler_reschedule_timers(sampler);
		if (!ready && clock_ns(CLOCK_MONOTONIC) < deadline_ns)
			continue;
		drain_ring(r);
		if (ready & 1 << SOURCE_SIGNAL)
			forward_signal(r);

		uint64_t now = clock_ns(CLOCK_MONOTONIC);
		bool stop_requested = ready & 1 << SOURCE_SIGNAL && !r->config->command;
		if (stop_requested || ready & 1 << SOURCE_TARGET || now >= end_ns)
			return 0;
		if (ready & (1 << SOURCE_EXAMINER | 1 << SOURCE_LOADER)) {
			log_error(
				"%s was killed, and a confined recorder cannot respawn it; start the recorder again",
				ready & 1 << SOURCE_LOADER ? "bobbin-load" : "bobbin-examine");
			return EXIT_TRY_AGAIN;
		}
		if (now >= goroutine_scan_ns)
			goroutine_scan_start(&r->goroutine_scan);
		if (now < next_tick)
			continue;
		next_tick = now + TICK_NS;
		if (handle_tick(r) < 0)
			return EXIT_TRY_AGAIN;
	}
}

static int shut_down(struct recorder *r)
{
	notifier_send(&r->notifier, "STOPPING=1");
	wait_for_scans(r);
	allocation_tracker_snapshot_heaps(&r->allocations);
	start_off_cpu_scan(r, 0);
	goroutine_scan_start(&r->goroutine_scan);
	wait_for_scans(r);
	if (r->config->memory)
		take_last_snapshots(r);
	spool_writer_mark_end(r->worker_context.spool);
	sampler_stop(r->worker_context.sampler);
	allocation_tracker_stop(&r->allocations);
	__atomic_store_n(&r->worker_context.stopping, true, __ATOMIC_RELAXED);
	do
		drain_ring(r);
	while (!r->consumer.records_left);

	jit_symbolizer_tick(&r->consumer.jit_symbolizer);
	if (r->workers.running.count)
		spool_writer_tick(r->worker_context.spool);
	recorder_wait_for_workers(r, SHUTDOWN_TIMEOUT_NS);
	file_registry_finish(&r->registry);
	history_save(&r->history, r->config, &r->registry);
	jit_symbolizer_release_all(&r->consumer.jit_symbolizer);
	off_cpu_writer_flush_expired(&r->consumer.off_cpu, UINT64_MAX);
	resident_memory_finish(&r->consumer.resident);
	ring_consumer_flush_counters(&r->consumer);
	examiner_client_stop(&r->examiner, !r->workers.running.count);
	loader_stop(sampler_get_loader(r->worker_context.sampler));
	return spool_writer_finish(r->worker_context.spool);
}

int recorder_run(struct recorder *r)
{
	uint64_t start = clock_ns(CLOCK_MONOTONIC);
	if (r->config->goroutines)
		goroutine_scan_init(&r->goroutine_scan, r->worker_context.sampler, &r->workers);
	int status = run_event_loop(r, start + (r->config->duration_ns ?: INT64_MAX));
	uint64_t elapsed = clock_ns(CLOCK_MONOTONIC) - start;
	if (shut_down(r) < 0)
		status = status ?: EXIT_FAILURE;
	summary_print(spool_writer_get_totals(r->worker_context.spool), r->config->spool, elapsed);
	if (!r->config->command)
		return status;

	// Wait for the command to exit, even if recording ended early.
	for (unsigned ready = 0; !(ready & 1 << SOURCE_TARGET);) {
		ready = poll_sources(r, SOURCE_TARGET + 1, INT64_MAX);
		if (ready & 1 << SOURCE_SIGNAL)
			forward_signal(r);
	}
	return child_command_wait(&r->command) ?: status;
}
