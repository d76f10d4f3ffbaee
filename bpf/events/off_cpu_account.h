// Measures off-CPU intervals, and selects those to sample. This code runs at every context switch.
//
// An interval at least as long as the threshold is sampled with its exact duration. Shorter
// intervals are accumulated, and the one that crosses the threshold is sampled with the threshold
// as its weight, which is unbiased. The threshold is the sampling period, doubled on a CPU for as
// long as that CPU would otherwise exceed the rate limit.
#pragma once

#include "bpf/core/maps.h"

#define RATE_WINDOW_NS 100000000
#define SAMPLES_PER_WINDOW 100
#define THRESHOLD_NS_MAX 1000000000

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct rq___clock {
	__u64 clock;
};

struct cfs_rq___clock {
	struct rq___clock *rq;
};

struct sched_entity___clock {
	struct cfs_rq___clock *cfs_rq; // with CONFIG_FAIR_GROUP_SCHED, for any scheduling class
};

struct task_struct___clock {
	struct sched_entity___clock se;
};
#pragma clang attribute pop

struct off_cpu_rate {
	__u64 window_end_ns;
	__u32 sent; // in this window
	__u32 doublings;
};

DEFINE_SCRATCH(off_cpu_rates, struct off_cpu_rate)

// Returns the time by which intervals are measured. `current` must be running on this CPU.
//
// The scheduler has just updated its run queue's clock at a context switch, and loading that is
// much cheaper than reading a hardware clock. Elsewhere it is up to a tick out of date, which
// suffices for a scan, but not for the time of a wake-up.
static __always_inline __u64 off_cpu_get_time_ns(struct task_struct *current)
{
	struct task_struct___clock *task = (void *)current;
	if (!settings.wakers && bpf_core_field_exists(task->se.cfs_rq))
		return task->se.cfs_rq->rq->clock;
	return bpf_ktime_get_boot_ns();
}

static __always_inline __u64 task_get_run_delay_ns(struct task_struct *task)
{
	return bpf_core_field_exists(task->sched_info.run_delay) ? task->sched_info.run_delay : 0;
}

// `task_state` is 0 if the task stays runnable. The task may already be off the CPU.
static __always_inline void off_cpu_begin(struct off_cpu_account *account, struct task_struct *task,
					  __u32 task_state, __u64 now)
{
	account->run_delay_before_ns = task_get_run_delay_ns(task);
	account->task_state = task_state;
	account->is_woken = false;
	account->since_ns = now;
}

// Returns the part of the interval from `since` to `now` that follows the start of recording. An
// interval that is shorter than the period is not clipped, which saves reading the clock.
static __always_inline __u64 off_cpu_get_duration_ns(__u64 since, __u64 now)
{
	__u64 duration = now > since ? now - since : 0;
	if (!unlikely(duration >= settings.period_ns))
		return duration;
	__u64 start = READ_ONCE(shared.started_boot_ns);
	__u64 recorded = start ? bpf_ktime_get_boot_ns() - start : 0;
	return duration < recorded ? duration : recorded;
}

static __always_inline void off_cpu_adapt_rate(struct off_cpu_rate *rate, __u64 now)
{
	if (rate->sent > SAMPLES_PER_WINDOW &&
	    settings.period_ns << rate->doublings < THRESHOLD_NS_MAX / 2)
		rate->doublings++;
	else if (now < rate->window_end_ns)
		return;
	else if (rate->sent < SAMPLES_PER_WINDOW / 3 && rate->doublings)
		rate->doublings--;
	rate->sent = 0;
	rate->window_end_ns = now + RATE_WINDOW_NS;
}

// Returns the weight of an interval of `duration_ns`, or 0 if it is not sampled.
static __always_inline __u64 off_cpu_get_weight(const struct off_cpu_rate *rate, __u32 *credit_ns,
						__u64 duration_ns)
{
	__u32 doublings = rate->doublings % 32;
	__u64 scaled = duration_ns >> doublings;
	if (unlikely(scaled >= settings.period_ns))
		return duration_ns;
	// A random phase, or threads shorter than the threshold would be missed.
	if (unlikely(!*credit_ns))
		*credit_ns = 1 + bpf_get_prandom_u32() % (__u32)settings.period_ns;
	*credit_ns += scaled;
	if (!unlikely(*credit_ns > settings.period_ns))
		return 0;
	*credit_ns -= settings.period_ns;
	return settings.period_ns << doublings;
}
