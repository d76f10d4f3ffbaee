// Schedules the scans of resident memory, which run on a worker thread.
#pragma once

#include "recorder/files/registry.h"

// A zeroed struct is idle.
struct resident_scan {
	struct task task;
	struct sampler *sampler; // NULL unless a scan is in progress
	uint64_t sequence;	 // of the segment during which the last scan started
	uint32_t tick_count;	 // since then
};

// Does nothing while a scan is in progress.
void resident_scan_start(struct resident_scan *scan, struct file_registry *registry);

// Starts a scan in the first tick of each segment. Call it once per second.
void resident_scan_tick(struct resident_scan *scan, struct file_registry *registry);
