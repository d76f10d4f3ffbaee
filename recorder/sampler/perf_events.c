#include "recorder/sampler/perf_events.h"

#include <bpf/libbpf.h>
#include <linux/perf_event.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include "common/clock.h"
#include "common/log.h"
#include "recorder/system/host.h"

static bool cpu_is_offline(int cpu)
{
	char path[64], state[8];
	snprintf(path, sizeof(path), "/sys/devices/system/cpu/cpu%d/online", cpu);
	return streq(read_first_line(path, sizeof(state), state), "0");
}

static int log_cpu_error(const struct perf_events *events, int cpu, int error)
{
	if (events->counter.type != PERF_TYPE_SOFTWARE &&
	    (error == -ENOENT || error == -EOPNOTSUPP || error == -EINVAL)) {
		log_error(
			"CPU %d has no hardware counter that can sample '%s', as is usual in a virtual machine; software events such as page-faults and context-switches work everywhere",
			cpu, events->counter_name);
		return error;
	}
	log_errno(error, "cannot sample CPU %d", cpu);
	if (events->enabled)
		log_info(
			"the CPU came online after startup, and opening its perf event requires privileges that the recorder has dropped; start the recorder again");
	else if (error == -EACCES || error == -EPERM)
		log_info(
			"where kernel.perf_event_paranoid is above 2, as on Debian and Ubuntu, startup also requires CAP_SYS_ADMIN; a container must also allow perf_event_open");
	return error;
}

int perf_events_reopen(struct perf_events *events, int cpu)
{
	struct perf_event_attr attributes = {
		.size = sizeof(attributes),
		.type = events->counter.type,
		.config = events->counter.config,
		.config1 = events->tag,
		.sample_period = events->counter.period ?: events->schedule.period_ns,
		.disabled = true,
		.exclude_idle = !events->counter_name,
	};
	closep(&events->fds[cpu]);
	int fd = events->fds[cpu] =
		syscall(SYS_perf_event_open, &attributes, -1, cpu, -1, PERF_FLAG_FD_CLOEXEC);
	if (fd < 0) {
		int error = -errno;
		return error == -ENODEV || cpu_is_offline(cpu) ? 0
							       : log_cpu_error(events, cpu, error);
	}
	if (ioctl(fd, PERF_EVENT_IOC_SET_BPF, events->program_fd) < 0 ||
	    (events->enabled && ioctl(fd, PERF_EVENT_IOC_ENABLE, 0) < 0))
		return log_cpu_error(events, cpu, -errno);
	return 0;
}

static int open_events(struct perf_events *events)
{
	int count = libbpf_num_possible_cpus();
	if (count < 0)
		return log_errno(count, "cannot read /sys/devices/system/cpu/possible");
	events->fds = malloc(count * sizeof(int));
	if (!events->fds)
		return log_errno(-ENOMEM, "cannot open the perf events");

	int r = 0;
	while (r == 0 && events->cpu_count < count) {
		events->fds[events->cpu_count] = -1;
		r = perf_events_reopen(events, events->cpu_count++);
	}
	return r;
}

int perf_events_init(struct perf_events *events, int program_fd, uint64_t period_ns, uint64_t tag)
{
	*events =
		(struct perf_events){ .program_fd = program_fd,
				      .tag = tag,
				      .counter = { PERF_COUNT_SW_CPU_CLOCK, PERF_TYPE_SOFTWARE } };
	timer_schedule_init(&events->schedule, period_ns, tag);
	return open_events(events);
}

int perf_events_init_counter(struct perf_events *events, int program_fd,
			     struct perf_counter counter, const char *name)
{
	*events = (struct perf_events){ .program_fd = program_fd,
					.counter = counter,
					.counter_name = name };
	return open_events(events);
}

int perf_events_enable(struct perf_events *events)
{
	events->epoch_start_ns = clock_ns(CLOCK_MONOTONIC);
	for (int cpu = 0; cpu < events->cpu_count; cpu++)
		if (events->fds[cpu] >= 0 && ioctl(events->fds[cpu], PERF_EVENT_IOC_ENABLE, 0) < 0)
			return log_cpu_error(events, cpu, -errno);
	events->enabled = true;
	events->epoch_end_ns = clock_ns(CLOCK_MONOTONIC) + events->schedule.duration_ns;
	return 0;
}

// The epoch's end is computed after the last timer has restarted, so that it follows the last
// expiration on every CPU.
void perf_events_reschedule(struct perf_events *events)
{
	uint64_t now = clock_ns(CLOCK_MONOTONIC);
	timer_schedule_advance(&events->schedule, now - events->epoch_start_ns);
	events->epoch_start_ns = now;
	for (int cpu = 0; cpu < events->cpu_count; cpu++)
		if (events->fds[cpu] >= 0)
			ioctl(events->fds[cpu], PERF_EVENT_IOC_PERIOD, &events->schedule.period_ns);
	events->epoch_end_ns = clock_ns(CLOCK_MONOTONIC) + events->schedule.duration_ns;
}

void perf_events_deinit(struct perf_events *events)
{
	for (int cpu = 0; cpu < events->cpu_count; cpu++)
		closep(&events->fds[cpu]);
	free(events->fds);
	*events = (struct perf_events){};
}
