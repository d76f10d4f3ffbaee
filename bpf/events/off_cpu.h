// Off-CPU samples: the stack and the duration of each interval that a thread spends off the CPU.
//
// Switching out only stores a timestamp. When the thread resumes, the duration is known and its
// stack is unchanged. A scan samples the elapsed part of the intervals that have not ended.
#pragma once

#include "bpf/events/off_cpu_account.h"
#include "bpf/events/sample.h"
#include "bpf/events/scan.h"
#include "bpf/events/wait_details.h"

#define TRACING_FRAMES_MAX 8

static __always_inline bool task_is_on_cpu(struct task_struct *task)
{
	return BPF_CORE_READ_BITFIELD_PROBED(
		task, on_cpu); // the member's size depends on the kernel version
}

// This runs under the scheduler's lock, so it must not allocate.
SEC("tp_btf/sched_switch")
int on_switch(__u64 *args)
{
	struct task_struct *task = (void *)args[1];
	struct task_state *state = task->mm ? bpf_task_storage_get(&tasks, task, NULL, 0) : NULL;
	bool is_preempted = args[0];
	if (state)
		off_cpu_begin(&state->off_cpu, task, is_preempted ? 0 : task->__state,
			      off_cpu_get_time_ns(task));
	return 0;
}

// Removes the tracing frames, which precede the first frame in the range from `start` to `end`,
// from the `size` bytes of kernel stack in w->words. Returns the new size.
BPF_GLOBAL_FUNC int drop_tracing_frames(struct walk *w, int size, __u64 start, __u64 end)
{
	__u64 skip = 0;
	while (w && skip < TRACING_FRAMES_MAX && w->words[skip] - start >= end - start)
		skip++;
	if (!w || skip == TRACING_FRAMES_MAX || size <= 8 * (int)skip ||
	    size >= 8 * (int)settings.kernel_frames_max)
		return size;
	__u64 remaining = size - 8 * skip;
	barrier_var(remaining);
	if (remaining <= 8 * KERNEL_FRAMES_MAX) // the helper copies in ascending order
		bpf_probe_read_kernel(w->words, remaining, w->words + skip);
	return remaining;
}

// Sends a sample for each state that has a weight in w->off_cpu_ns. If the blocked part was sampled
// when the thread was woken, it is sent now.
static __noinline void off_cpu_send(struct walk *w, struct task_struct *task)
{
	struct task_state *state = bpf_task_storage_get(&tasks, task, NULL, 0);
	if (!state)
		return;
	struct off_cpu_account *account = &state->off_cpu;
	union {
		struct wait_details details;
		struct sample_trailer trailer;
	} wait;
	wait_describe(w, task, account->task_state, &wait.details);
	__u64 woken_ns =
		settings.wakers ? __sync_lock_test_and_set(&account->blocked_weight_ns, 0) : 0;
	if (woken_ns) {
		w->off_cpu_ns[OFF_CPU_BLOCKED] += woken_ns;
		wait.details.waker_type = account->waker_type;
		wait.details.waker_serial = account->waker_serial;
		__u8 timed_out = account->waker_type == WAKER_INTERRUPT &&
						 is_futex_call(wait.details.system_call)
					 ? WAIT_TIMED_OUT
					 : 0;
		wait.details.flags |= account->wait_flags | timed_out;
		account->wait_flags = timed_out;
	}
#pragma nounroll
	for (int detail = 0; detail < OFF_CPU_STATE_COUNT; detail++) {
		w->record.detail = detail;
		w->record.value = w->off_cpu_ns[detail];
		if (w->off_cpu_ns[detail])
			sample_send_with_trailer(w, wait.trailer.count, wait.trailer.key);
	}
}

// Returns a walk that is complete except for the user stack, or NULL.
static __noinline struct walk *off_cpu_begin_sample(void *ctx, struct task_struct *task,
						    struct task_state *state, __u64 blocked_ns,
						    __u64 runnable_ns)
{
	bool is_target = shared.started_boot_ns && !state->before_exec && task_passes_filter(task);
	struct walk *w = is_target ? walk_acquire() : NULL;
	if (!w) {
		state->off_cpu.blocked_weight_ns = 0;
		return NULL;
	}
	sample_begin(w, task, state, SAMPLE_OFF_CPU);
	w->off_cpu_ns[OFF_CPU_BLOCKED] = blocked_ns;
	w->off_cpu_ns[OFF_CPU_RUNNABLE] = runnable_ns;
	long size = bpf_get_stack(ctx, w->words, 8 * KERNEL_FRAMES_MAX, 0);
	size = drop_tracing_frames(w, size, shared.scheduler_start, shared.scheduler_end);
	sample_add_kernel_stack(w, size, 0);
	return w;
}

// Accounts the interval that just ended. If it is to be sampled, returns its walk.
static __always_inline struct walk *off_cpu_end(void *ctx, struct task_struct *task)
{
	struct task_state *state = task->mm ? bpf_task_storage_get(&tasks, task, NULL, 0) : NULL;
	__u64 since = state ? READ_ONCE(state->off_cpu.since_ns) : 0;
	struct off_cpu_rate *rate = since ? off_cpu_rates_get(0) : NULL;
	if (!rate)
		return NULL;

	// A scan may claim the interval concurrently. Only the last scan claims short intervals, so
	// those need no atomic operation.
	struct off_cpu_account *account = &state->off_cpu;
	__u64 now = off_cpu_get_time_ns(task);
	if (unlikely(now - since >= settings.period_ns))
		since = __sync_lock_test_and_set(&account->since_ns, 0);
	account->since_ns = 0;

	__u64 total = off_cpu_get_duration_ns(since, now);
	__u64 runnable = task_get_run_delay_ns(task) - account->run_delay_before_ns;
	if (runnable > total || !account->task_state || account->is_woken)
		runnable = total;
	off_cpu_adapt_rate(rate, now);
	__u64 blocked = off_cpu_get_weight(rate, &account->blocked_credit_ns, total - runnable);
	runnable = off_cpu_get_weight(rate, &account->runnable_credit_ns, runnable);
	if (unlikely(blocked | runnable))
		rate->sent++;
	else if (!settings.wakers || !account->blocked_weight_ns)
		return NULL;
	return off_cpu_begin_sample(ctx, task, state, blocked, runnable);
}

static __always_inline int sample_resumed_thread(void *ctx)
{
	struct walk *w = off_cpu_end(ctx, bpf_get_current_task_btf());
	if (!w)
		return 0;
	struct task_struct *task = bpf_get_current_task_btf();
	sample_add_user_stack(w, task, true, NULL);
	off_cpu_send(w, task);
	walk_release(w);
	return 0;
}

// Both programs run in the thread that has just been switched in. The tracepoint requires Linux
// 6.15.
SEC("raw_tp/sched_exit_tp")
int on_resume(void *ctx)
{
	tail_call_reloaded_program(ctx, &raw_tp_programs, TAIL_CALL_RESUME);
	return sample_resumed_thread(ctx);
}

SEC("kprobe")
int on_resume_kprobe(void *ctx)
{
	tail_call_reloaded_program(ctx, &kprobe_programs, TAIL_CALL_RESUME);
	return sample_resumed_thread(ctx);
}

// If `task` has been off the CPU for at least shared.scan_age_ns, returns a walk that is complete
// except for the user stack. First copies the pages that the previous pass over the same interval
// requested.
static __noinline struct walk *off_cpu_scan_begin(struct task_struct *task)
{
	struct memory_copy *copy = memory_copy_get();
	if (!copy)
		return NULL;
	bool is_retry = copy->task == (__u64)task;
	copy->task = 0;
	struct task_state *state = task->mm ? target_get_state(task, true, NULL) : NULL;
	if (!state || state->before_exec || task_is_on_cpu(task))
		return NULL;
	__u64 since = READ_ONCE(state->off_cpu.since_ns);
	__u64 now = off_cpu_get_time_ns(bpf_get_current_task_btf());
	bool is_due = since && off_cpu_get_duration_ns(since, now) >= shared.scan_age_ns;
	struct walk *w = is_due && (!is_retry || since == copy->since_ns) ? walk_acquire() : NULL;
	if (!w)
		return NULL;

	if (!is_retry)
		scan_discard_pages(copy);
	copy->since_ns = w->off_cpu_since_ns = since;
	scan_begin_pass(copy, task);
	sample_begin(w, task, state, SAMPLE_OFF_CPU);
	sample_add_kernel_stack(w, bpf_get_task_stack(task, w->words, 8 * KERNEL_FRAMES_MAX, 0), 0);
	return w;
}

// Moves the elapsed part of the interval to `w`. Returns false if the thread has run in the
// meantime, in which case the stack is invalid, and the thread has accounted the interval itself.
static __noinline bool off_cpu_scan_claim(struct walk *w, struct task_struct *task)
{
	struct task_state *state = bpf_task_storage_get(&tasks, task, NULL, 0);
	__u64 since = w->off_cpu_since_ns, now = off_cpu_get_time_ns(bpf_get_current_task_btf());
	if (!state)
		return false;
	__u64 duration = off_cpu_get_duration_ns(since, now);
	bool is_blocked = task->__state && state->off_cpu.task_state;
	w->off_cpu_ns[OFF_CPU_BLOCKED] = is_blocked ? duration : 0;
	w->off_cpu_ns[OFF_CPU_RUNNABLE] = is_blocked ? 0 : duration;
	return __sync_val_compare_and_swap(&state->off_cpu.since_ns, since, now) == since;
}

// Every pass over a task but the last requests more pages, so the number of passes is bounded.
SEC("iter.s/task")
int scan_off_cpu(struct bpf_iter__task *ctx)
{
	struct task_struct *task = ctx->task;
	struct walk *w = task ? off_cpu_scan_begin(task) : NULL;
	if (!w)
		return 0;
	sample_add_user_stack(w, task, true, NULL);
	if (scan_end_pass(task)) {
		walk_release(w);
		return 1;
	}
	if (off_cpu_scan_claim(w, task))
		off_cpu_send(w, task);
	walk_release(w);
	return 0;
}
