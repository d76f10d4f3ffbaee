// Global variables and maps, and the only function that writes to the ring buffer.
#pragma once

#include "bpf/abi/shared_state.h"
#include "bpf/core/compiler.h"
#include "bpf/core/kernel_types.h"
#include "bpf/core/loop.h"

const volatile struct settings settings = {};
struct shared shared = {};

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
} ring SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_TASK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct task_state);
} tasks SEC(".maps");

struct slab {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__uint(key_size, 4);
	__uint(value_size, 4 * SLAB_WORDS);
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, SLABS_MAX);
	__type(key, __u32);
	__array(values, struct slab);
} slabs SEC(".maps");

// Defines a per-CPU scratch map and NAME_get(context), which returns its value for this CPU.
// Programs can interrupt each other, so each uses a separate context. The recorder raises
// max_entries to CONTEXTS_MAX when programs other than on_timer take samples.
#define DEFINE_SCRATCH(name, scratch_type)                             \
	struct {                                                       \
		__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);               \
		__uint(max_entries, 1);                                \
		__uint(key_size, 4);                                   \
		__uint(value_size, sizeof(scratch_type));              \
	} name SEC(".maps");                                           \
	static __always_inline scratch_type *name##_get(__u32 context) \
	{                                                              \
		return bpf_map_lookup_elem(&name, &context);           \
	}

// Like DEFINE_SCRATCH, for a type that exceeds the 32 KiB limit of a per-CPU map's value. The
// recorder sets max_entries of every array that leaves it 0. BPF_F_MMAPABLE and the rounded size
// align each value to a cache line.
#define DEFINE_LARGE_SCRATCH(name, scratch_type)                                             \
	struct {                                                                             \
		__uint(type, BPF_MAP_TYPE_ARRAY);                                            \
		__uint(map_flags, BPF_F_MMAPABLE);                                           \
		__uint(key_size, 4);                                                         \
		__uint(value_size, (sizeof(scratch_type) + 63) / 64 * 64);                   \
	} name SEC(".maps");                                                                 \
	static __always_inline scratch_type *name##_get(__u32 context)                       \
	{                                                                                    \
		__u32 index = bpf_get_smp_processor_id() * settings.context_count + context; \
		return bpf_map_lookup_elem(&name, &index);                                   \
	}

static __always_inline void counter_increment(enum counter counter)
{
	__sync_fetch_and_add(&shared.counters[counter], 1);
}

// A wakeup costs more than a sample, so the recorder is woken only if the record is `urgent` or the
// ring holds at least settings.wake_bytes.
static __always_inline bool ring_send(void *record, __u64 size, bool urgent)
{
	__u64 pending_bytes = bpf_ringbuf_query(&ring, BPF_RB_AVAIL_DATA);
	bool wake = urgent || pending_bytes >= settings.wake_bytes;
	return !bpf_ringbuf_output(&ring, record, size,
				   wake ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP);
}
