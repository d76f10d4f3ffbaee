// Wakers: the thread or the interrupt that ends a blocked interval.
//
// sched_waking fires in the waker's context, before the sleeper can run. The blocked time is known
// by then, so the interval is accounted here, and only the waker of a sampled interval is unwound.
// Its stack is sent as a RECORD_WAKER, which the sleeper's sample later refers to by serial number.
#pragma once

#include "bpf/events/off_cpu.h"

#define SOFTIRQ_OFFSET 0x100 // the bit of a preemption count that is set in a softirq handler
#define ENTRY_STUB_BYTES_MAX 64
#define WAKE_FUNCTION_BYTES_MAX 16384

#define RETRY_RUNTIME_NS_MAX 500000 // of CPU time between a timeout and its retry
#define SHORT_RETRIES_MAX 2	    // HotSpot's timeouts are 1, 8 and 64 ms

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct thread_info___softirq {
	__u64 preempt_count; // not on x86-64
};

struct task_struct___softirq {
	struct thread_info___softirq thread_info;
	void *stack;
	int softirq_disable_cnt; // with CONFIG_PREEMPT_RT
};
#pragma clang attribute pop

DEFINE_TAIL_CALL_ARRAY(waking_programs, 1)

struct {
	// The kernel's interrupt entry code. On x86-64 it includes the entries of exceptions.
	__u64 entry_start, entry_end, page_fault_entry;
	__u64 wake_function; // the caller of the tracepoint
	__u32 serial;
} wakers = {};

static __always_inline void wakers_init(void)
{
	char start[] = "__irqentry_text_start", end[] = "__irqentry_text_end";
	char page_fault[] = "asm_exc_page_fault", wake[] = "try_to_wake_up";
	bpf_kallsyms_lookup_name(wake, sizeof(wake), 0, &wakers.wake_function);
	bpf_kallsyms_lookup_name(start, sizeof(start), 0, &wakers.entry_start);
	bpf_kallsyms_lookup_name(end, sizeof(end), 0, &wakers.entry_end);
	bpf_kallsyms_lookup_name(page_fault, sizeof(page_fault), 0, &wakers.page_fault_entry);
}

// Returns the number of the `size` bytes of kernel stack in w->words up to and including the
// innermost interrupt entry, 0 if there is no entry, or -1 if it is that of a page fault.
BPF_GLOBAL_FUNC int kernel_stack_find_interrupt(struct walk *w, int size)
{
	for (int i = 0; w && i < KERNEL_FRAMES_MAX && 8 * i < size; i++)
		if (w->words[i] - wakers.entry_start < wakers.entry_end - wakers.entry_start)
			return w->words[i] - wakers.page_fault_entry < ENTRY_STUB_BYTES_MAX
				       ? -1
				       : 8 * (i + 1);
	return 0;
}

// Returns whether the code that called the tracepoint with the arguments `ctx` runs in an interrupt
// or a softirq. `entry` is the result of kernel_stack_find_interrupt().
//
// x86-64 has its preemption count in a per-CPU variable, which BPF can locate only with
// CONFIG_KALLSYMS_ALL. Its handlers run on a separate stack, unless they interrupted user code.
static __always_inline bool is_in_interrupt(void *ctx, struct task_struct *current, int entry)
{
	struct task_struct___softirq *task = (void *)current;
	struct pt_regs___syscall *registers = (void *)bpf_task_pt_regs(current);
	if (!current->pid || entry > 0 || ctx < task->stack || ctx >= (void *)registers)
		return true;
	if (bpf_core_field_exists(task->softirq_disable_cnt) &&
	    task->softirq_disable_cnt & SOFTIRQ_OFFSET)
		return true;
	if (bpf_core_field_exists(task->thread_info.preempt_count))
		return task->thread_info.preempt_count & SOFTIRQ_OFFSET;
	return !entry && !(current->flags & (PF_KTHREAD | PF_IO_WORKER)) &&
	       (__s32)registers->CPU_SYSCALL_NUMBER < 0;
}

// Returns whether an interval of `duration_ns` is sampled regardless of the threshold, because it
// retries a sampled wait that timed out. Its waker may be the only one that names a lock's holder.
static __always_inline bool waker_check_retry(struct off_cpu_account *account,
					      struct task_struct *sleeper, __u64 duration_ns)
{
	__u32 runtime_ns = sleeper->se.sum_exec_runtime;
	bool is_retry = account->wait_flags & WAIT_TIMED_OUT &&
			runtime_ns - account->runtime_ns < RETRY_RUNTIME_NS_MAX;
	bool is_sampled = is_retry && account->short_retry_count < SHORT_RETRIES_MAX;
	account->runtime_ns = runtime_ns;
	account->wait_flags = is_retry ? WAIT_RETRY : 0;
	account->short_retry_count =
		is_sampled && duration_ns < settings.period_ns ? account->short_retry_count + 1 : 0;
	return is_sampled;
}

// Accounts the blocked part of the interval that the wake-up of `sleeper` ends. Returns the account
// if that part is sampled.
static __always_inline struct off_cpu_account *waker_account_interval(struct task_struct *sleeper)
{
	struct task_state *state =
		sleeper->mm ? bpf_task_storage_get(&tasks, sleeper, NULL, 0) : NULL;
	if (!state)
		return NULL;
	struct off_cpu_account *account = &state->off_cpu;
	bool is_blocked = account->since_ns && account->task_state && !account->is_woken;
	struct off_cpu_rate *rate = is_blocked ? off_cpu_rates_get(0) : NULL;
	if (!rate)
		return NULL;

	__u64 now = bpf_ktime_get_boot_ns();
	__u64 since = __sync_lock_test_and_set(&account->since_ns, now);
	account->is_woken = true;
	off_cpu_adapt_rate(rate, now);
	__u64 weight = off_cpu_get_duration_ns(since, now);
	if (!waker_check_retry(account, sleeper, weight))
		weight = off_cpu_get_weight(rate, &account->blocked_credit_ns, weight);
	if (!weight || state->before_exec)
		return NULL;
	rate->sent++;
	account->waker_type = WAKER_NONE;
	account->waker_serial = 0;
	account->blocked_weight_ns = weight;
	return account;
}

// Identifies the waker in `account`. If it has a stack to report, returns a walk that is complete
// except for the user stack.
static __noinline struct walk *waker_begin(void *ctx, struct off_cpu_account *account)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct walk *w = walk_acquire();
	if (!w)
		return NULL;
	int size = bpf_get_stack(ctx, w->words, 8 * KERNEL_FRAMES_MAX, 0);
	size = drop_tracing_frames(w, size, wakers.wake_function,
				   wakers.wake_function + WAKE_FUNCTION_BYTES_MAX);
	int entry = kernel_stack_find_interrupt(w, size);
	struct task_state *state = bpf_task_storage_get(&tasks, task, NULL, 0);

	if (is_in_interrupt(ctx, task, entry)) {
		// The frames beyond the entry belong to the interrupted task.
		account->waker_type = WAKER_INTERRUPT;
		w->record = (struct sample_record){};
		w->ring_full = w->urgent = false;
		size = entry;
	} else if (state && !state->before_exec && task_passes_filter(task)) {
		account->waker_type = WAKER_THREAD;
		sample_begin(w, task, state, SAMPLE_OFF_CPU);
	} else {
		account->waker_type = task->flags & PF_KTHREAD ? WAKER_KERNEL : WAKER_EXTERNAL;
		size = 0;
	}
	if (size <= 0 && account->waker_type != WAKER_THREAD) {
		walk_release(w);
		return NULL;
	}
	sample_add_kernel_stack(w, size, 0);
	w->record.type = RECORD_WAKER;
	w->record.value = account->waker_serial = __sync_fetch_and_add(&wakers.serial, 1) + 1;
	return w;
}

static __noinline struct walk *waker_handle_wakeup(__u64 *args)
{
	struct task_struct *sleeper = (void *)args[0];
	struct off_cpu_account *account = waker_account_interval(sleeper);
	if (!account)
		return NULL;
	// The filter rejects every task while this thread scans another.
	if (!is_scanning() && !task_passes_filter(sleeper))
		return NULL;
	return waker_begin(args, account);
}

// A waker is not a sample, so its loss is not counted here, but when the recorder misses it.
static __noinline void waker_send(struct walk *w)
{
	__u64 size = sample_get_body_size(w);
	barrier_var(size);
	if (!w->ring_full && size <= sizeof(w->words))
		ring_send(&w->record, sizeof(w->record) + size, w->urgent);
}

// This runs under the sleeper's pi_lock, so it must not allocate.
SEC("tp_btf/sched_waking")
int on_waking(__u64 *args)
{
	tail_call_reloaded_program(args, &waking_programs, 0);
	struct walk *w = waker_handle_wakeup(args);
	if (!w)
		return 0;
	if (w->record.thread)
		sample_add_user_stack(w, bpf_get_current_task_btf(), true, NULL);
	waker_send(w);
	walk_release(w);
	return 0;
}
