// The baseline: the minimal profiler, for programs that have frame pointers.
#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

#define FRAMES_MAX 127

char LICENSE[] SEC("license") = "Dual MIT/GPL";

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 4 << 20); // large enough for an entire run
} ring SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__uint(key_size, 4);
	__uint(value_size, 8 * (2 + FRAMES_MAX));
} scratch SEC(".maps");

SEC("perf_event")
int on_timer(void *ctx)
{
	__u32 zero = 0;
	__u64 *record = bpf_map_lookup_elem(&scratch, &zero);
	if (!record)
		return 0;
	record[0] = bpf_get_current_pid_tgid();
	record[1] = bpf_ktime_get_boot_ns();
	long size = bpf_get_stack(ctx, record + 2, 8 * FRAMES_MAX, BPF_F_USER_STACK);
	if (size > 0)
		bpf_ringbuf_output(&ring, record, 16 + size, BPF_RB_NO_WAKEUP);
	return 0;
}
