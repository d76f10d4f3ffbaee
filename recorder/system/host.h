// Identifies the host, and checks that it supports recording.
#pragma once

#include <sys/utsname.h>

#include "format/segment.h"

struct host_identity {
	struct segment_host metadata; // points into the other members
	struct utsname utsname;
	char id[64], boot_id[64];
};

void host_identify(struct host_identity *ret);

// Also detects the kernel's features. On failure, logs the unmet requirement with a hint.
int host_check(const struct host_identity *host, uint64_t frequency_hz);

// `release` and `version` are the output of `uname -r` and `uname -v`.
bool kernel_can_deadlock(const char *release, const char *version);

// Returns the value of /proc/sys/kernel/`name`, or UINT64_MAX on failure.
uint64_t host_read_sysctl(const char *name);

// Reads the first line of `path`, or "" on failure, into `ret`. Returns `ret`.
char *read_first_line(const char *path, size_t size, char *ret);
