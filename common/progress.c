#include "common/progress.h"

#include "common/clock.h"
#include "common/units.h"

struct progress progress_begin(const char *title, uint64_t total)
{
	const char *terminal = getenv("TERM");
	uint64_t now = clock_ns(CLOCK_MONOTONIC);
	return (struct progress){
		.title = title,
		.total = total,
		.start_ns = now,
		.next_draw_ns = now + 500 * NS_PER_MS,
		.on_terminal = isatty(STDERR_FILENO) && !(terminal && streq(terminal, "dumb")),
	};
}

void progress_advance(struct progress *p, uint64_t amount)
{
	p->done += amount;
	if (!p->on_terminal || !p->done)
		return;
	uint64_t now = clock_ns(CLOCK_MONOTONIC);
	if (now < p->next_draw_ns)
		return;

	double fraction = (double)p->done / (double)MAX(p->total, p->done);
	double remaining_ns = (double)(now - p->start_ns) * (1 - fraction) / fraction;
	// The carriage return lets a later log message overwrite the line.
	fprintf(stderr, "\033[K%s: %.0f%%, %s left\r", p->title, 100 * fraction,
		format_duration((uint64_t)MIN(remaining_ns, 1e18)).text);
	p->drawn = true;
	p->next_draw_ns = now + 200 * NS_PER_MS;
}

void progress_clear(struct progress *p)
{
	if (p->drawn)
		fputs("\033[K", stderr);
	p->drawn = false;
}
