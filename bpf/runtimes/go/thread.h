// Finds the Go runtime's structures for the sampled thread: its m (thread) and g (goroutine).
#pragma once

#include "bpf/abi/runtimes/go.h"
#include "bpf/arch/cpu.h"
#include "bpf/unwind/context.h"

#if defined(__TARGET_ARCH_x86)
#include "bpf/runtimes/go/x86_64.h"
#else
#include "bpf/runtimes/go/aarch64.h"
#endif

// The first members of g, which are the same in all releases. The first member of m is g0.
struct go_g {
	__u64 stack_low, stack_high;
	__u64 unused[4];
	__u64 m;
	__u64 sched_sp, sched_pc, sched_g;
};

// Returns NULL for a Go release that the examiner does not support.
static __always_inline const struct go_layout *go_get_layout(const struct mapping *mapping)
{
	const struct go_layout *layout = mapping_get_layout(mapping);
	return layout && layout->g_location != GO_G_UNKNOWN ? layout : NULL;
}

// Returns 0 for a thread that the Go runtime does not manage.
static __always_inline __u64 go_get_current_m(const struct walk *w, const struct mapping *mapping,
					      const struct go_layout *layout)
{
	__u64 offset = layout->g_offset;
	if (layout->g_location == GO_G_TLS_SLOT)
		offset = user_read_word(mapping_get_base(mapping) + offset);
	__u64 g = layout->g_location == GO_G_REGISTER
			  ? go_cpu_get_g_register(w)
			  : user_read_word(cpu_get_thread_pointer() + offset);
	return g ? user_read_word(g + offsetof(struct go_g, m)) : 0;
}
