#include "recorder/resident_scan.h"

#include "recorder/sampler/sampler.h"

#define SCAN_INTERVAL_TICKS_MAX 12 // a segment without samples does not end

static void scan_run(struct task *task)
{
	sampler_scan_resident_memory(((struct resident_scan *)task)->sampler);
}

static void scan_finish(struct task *task)
{
	((struct resident_scan *)task)->sampler = NULL;
}

void resident_scan_start(struct resident_scan *scan, struct file_registry *registry)
{
	if (scan->sampler)
		return;
	const struct worker_context *w = registry->worker_context;
	*scan = (struct resident_scan){ { scan_run, scan_finish },
					w->sampler,
					spool_writer_get_sequence(w->spool) };
	if (workers_start(registry->workers, &scan->task) < 0)
		*scan = (struct resident_scan){};
}

void resident_scan_tick(struct resident_scan *scan, struct file_registry *registry)
{
	if (++scan->tick_count >= SCAN_INTERVAL_TICKS_MAX ||
	    scan->sequence != spool_writer_get_sequence(registry->worker_context->spool))
		resident_scan_start(scan, registry);
}
