#include "uploader/export/shutdown.h"

#include <poll.h>
#include <signal.h>

#include "common/clock.h"

#define REQUEST_GRACE_PERIOD_NS (2 * NS_PER_S)

static volatile sig_atomic_t stop_requested;

static void on_signal(int signal_number)
{
	stop_requested = true;
}

void shutdown_monitor_init(struct shutdown_monitor *monitor)
{
	*monitor = (struct shutdown_monitor){};
	notifier_init(&monitor->notifier);
	struct sigaction action = { .sa_handler = on_signal,
				    .sa_flags = SA_RESTART | SA_RESETHAND };
	sigaction(SIGTERM, &action, NULL);
	sigaction(SIGINT, &action, NULL);
}

void shutdown_monitor_deinit(struct shutdown_monitor *monitor)
{
	notifier_send(&monitor->notifier, "STOPPING=1");
	notifier_deinit(&monitor->notifier);
}

bool shutdown_monitor_should_stop(struct shutdown_monitor *monitor)
{
	notifier_keep_alive(&monitor->notifier);
	if (stop_requested && !monitor->stop_observed_ns)
		monitor->stop_observed_ns = clock_ns(CLOCK_MONOTONIC);
	return stop_requested;
}

void shutdown_monitor_sleep_until(struct shutdown_monitor *monitor, uint64_t monotonic_ns, int fd)
{
	struct pollfd poll_fd = { fd, POLLIN };
	while (!shutdown_monitor_should_stop(monitor)) {
		uint64_t now = clock_ns(CLOCK_MONOTONIC);
		if (now >= monotonic_ns)
			return;
		// The timeout bounds the delay for a signal that arrives just before poll().
		uint64_t timeout_ns = MIN(monotonic_ns - now, NS_PER_S);
		if (poll(&poll_fd, 1, (int)howmany(timeout_ns, NS_PER_MS)) > 0)
			return;
	}
}

bool shutdown_monitor_should_abort_request(void *context)
{
	struct shutdown_monitor *monitor = context;
	return shutdown_monitor_should_stop(monitor) &&
	       clock_ns(CLOCK_MONOTONIC) - monitor->stop_observed_ns >= REQUEST_GRACE_PERIOD_NS;
}
