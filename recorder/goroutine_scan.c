#include "recorder/goroutine_scan.h"

#include <sys/random.h>

#include "common/clock.h"

#define MEAN_INTERVAL_MIN_NS (100 * NS_PER_MS)
#define INTERVAL_PER_CPU_TIME 200 // the scans take 0.5% of a core
#define GOLDEN_RATIO_32 0x9e3779b9

static uint32_t draw_random(void)
{
	uint32_t value = 0;
	return getrandom(&value, sizeof(value), GRND_INSECURE) < 0 ? 0 : value;
}

static void schedule_next_scan(struct goroutine_scan *scan)
{
	uint64_t mean_ns = MAX(scan->cpu_ns * INTERVAL_PER_CPU_TIME, MEAN_INTERVAL_MIN_NS);
	scan->next_ns =
		clock_ns(CLOCK_MONOTONIC) + mean_ns / 2 + mean_ns * (draw_random() % 1024) / 1024;
}

static void scan_run(struct task *task)
{
	struct goroutine_scan *scan = (struct goroutine_scan *)task;
	uint64_t now = clock_ns(CLOCK_MONOTONIC), cpu_start_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
	scan->request.elapsed_ns = now - scan->previous_ns;
	scan->request.phase += GOLDEN_RATIO_32;
	scan->previous_ns = now;
	sampler_scan_goroutines(scan->sampler, &scan->request);
	scan->cpu_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID) - cpu_start_ns;
}

static void scan_finish(struct task *task)
{
	struct goroutine_scan *scan = (struct goroutine_scan *)task;
	scan->is_running = false;
	schedule_next_scan(scan);
}

void goroutine_scan_init(struct goroutine_scan *scan, struct sampler *sampler,
			 struct workers *workers)
{
	*scan = (struct goroutine_scan){
		.task = { scan_run, scan_finish },
		.sampler = sampler,
		.workers = workers,
		.request.phase = draw_random(),
		.previous_ns = clock_ns(CLOCK_MONOTONIC),
	};
	schedule_next_scan(scan);
}

void goroutine_scan_start(struct goroutine_scan *scan)
{
	if (!scan->sampler || scan->is_running)
		return;
	scan->is_running = workers_start(scan->workers, &scan->task) == 0;
	if (!scan->is_running) // the next scan's weight includes the delay
		schedule_next_scan(scan);
}
