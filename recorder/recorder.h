// The recorder's top-level state, its startup and its event loop.
//
// The single instance is never freed: a worker that is blocked on a file system may still reference
// it at exit.
#pragma once

#include "common/notify.h"
#include "recorder/consumer/ring_consumer.h"
#include "recorder/files/history.h"
#include "recorder/goroutine_scan.h"
#include "recorder/ipc/examiner_client.h"
#include "recorder/resident_scan.h"
#include "recorder/system/child_command.h"
#include "recorder/system/host.h"

struct off_cpu_scan {
	struct task task;
	struct sampler *sampler; // NULL unless a scan is in progress
	uint64_t min_age_ns;
};

struct recorder {
	const struct config *config;
	struct host_identity host;
	struct notifier notifier;
	struct child_command command;
	struct examiner_client examiner;
	struct worker_context worker_context;
	struct workers workers;
	struct file_registry registry;
	struct allocation_tracker allocations;
	struct history history;
	struct kernel_frames kernel;
	struct ring_consumer consumer;
	struct off_cpu_scan scan;
	struct resident_scan resident_scan;
	struct goroutine_scan goroutine_scan;
	uint32_t ticks;
	int signal_fd;
	// Of the command or each --pid. Only the last is polled; recording ends when all have
	// exited.
	VEC(int) target_pidfds;
};

// `r` must be zero-initialized. Performs all privileged setup, drops privileges and starts
// sampling; with --check it returns before sampling starts. Logs its own errors.
int recorder_start(struct recorder *r, const struct config *config);

// Returns when no worker task is running, after `timeout_ns`, or when a signal is pending after the
// grace period.
void recorder_wait_for_workers(struct recorder *r, uint64_t timeout_ns);

// Records until the target exits, --duration elapses or a stop signal arrives, then seals the
// spool. Returns the exit status.
int recorder_run(struct recorder *r);
