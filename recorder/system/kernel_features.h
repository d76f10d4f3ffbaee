// Detects the running kernel's BPF features from its BTF. The release number does not determine
// them, because distributions backport features: RHEL 9 reports 5.14.
#pragma once

#include "common/base.h"

#define KERNEL_BTF_PATH "/sys/kernel/btf/vmlinux"

// The comments give the first upstream version.
enum kernel_feature {
	// Required
	KERNEL_TASK_STORAGE,	  // 5.11
	KERNEL_FOR_EACH_MAP_ELEM, // 5.13
	KERNEL_SNPRINTF,	  // 5.13
	KERNEL_SYSCALL_PROGRAMS,  // 5.14
	KERNEL_ATTACH_COOKIE,	  // 5.15
	KERNEL_TASK_PT_REGS,	  // 5.15
	KERNEL_REQUIRED_FEATURE_COUNT,

	// Optional
	KERNEL_KALLSYMS_LOOKUP = KERNEL_REQUIRED_FEATURE_COUNT, // 5.16
	KERNEL_LOOP,						// 5.17
	KERNEL_COPY_FROM_USER_TASK,				// 5.18, as are sleepable iterators
	KERNEL_RDONLY_CAST,					// 6.2
	KERNEL_FILE_LOCK_CORE,	      // 6.9; the newest type that the programs name
	KERNEL_SCHED_EXIT_TRACEPOINT, // 6.15
	KERNEL_FEATURE_COUNT,
};

// Reads the kernel's BTF. Logs an error and fails if it is unreadable or lacks a required feature.
int kernel_features_detect(void);

// Valid after kernel_features_detect(), also in a forked child.
bool kernel_has_feature(enum kernel_feature feature);
