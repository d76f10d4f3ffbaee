// Interruptible sleep: handles SIGTERM and SIGINT, and sends systemd watchdog keep-alives.
//
// Times are on CLOCK_MONOTONIC, so steps of the wall clock have no effect.
#pragma once

#include "common/notify.h"

struct shutdown_monitor {
	struct notifier notifier;
	uint64_t stop_observed_ns;
};

// Installs the signal handlers. The first signal requests a shutdown; a second one terminates the
// process.
void shutdown_monitor_init(struct shutdown_monitor *monitor);
void shutdown_monitor_deinit(struct shutdown_monitor *monitor);

// Also sends a watchdog keep-alive.
bool shutdown_monitor_should_stop(struct shutdown_monitor *monitor);

// Returns early if shutdown is requested, or if `fd` is readable. `fd` may be -1.
void shutdown_monitor_sleep_until(struct shutdown_monitor *monitor, uint64_t monotonic_ns, int fd);

// The `interrupted` callback of struct http_request; `context` is the monitor. A request in flight
// gets a grace period, so that it need not be sent twice.
bool shutdown_monitor_should_abort_request(void *context);
