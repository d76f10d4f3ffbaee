// Readiness and watchdog messages for the service manager, as sd_notify(3) describes them.
//
// Without a service manager every call does nothing. A message is one write() that never blocks.
#pragma once

#include "common/base.h"

struct notifier {
	int fd;			     // -1: there is no service manager
	uint64_t interval_ns;	     // between keep-alives; 0: there is no watchdog
	uint64_t last_keep_alive_ns; // CLOCK_MONOTONIC
};

// Connects to $NOTIFY_SOCKET, so call it before sandboxing. Unsets the service manager's
// environment variables, so that child processes do not inherit them.
void notifier_init(struct notifier *n);
void notifier_deinit(struct notifier *n);

// `state` is an sd_notify(3) assignment such as "READY=1" or "STOPPING=1".
void notifier_send(const struct notifier *n, const char *state);

// Sends a watchdog keep-alive if one is due. It is cheap enough for every loop iteration. Call it
// at least every 15 s, also while waiting.
void notifier_keep_alive(struct notifier *n);
