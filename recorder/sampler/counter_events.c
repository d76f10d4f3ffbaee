#include "recorder/sampler/counter_events.h"

#include <fcntl.h>
#include <linux/perf_event.h>
#include <sys/mman.h>

#include "common/io.h"
#include "common/log.h"
#include "recorder/sampler/bpf_object.h"
#include "recorder/sampler/sampler.h"

#define LEVEL_COUNT_MIN 2
#define LEVEL_COUNT_MAX 5
#define CANDIDATE_STEP_MIN (512 * MIB) // see DIRECT_MAP_ALIGNMENT
#define CANDIDATES_FOR_HOLES 2048

void counter_events_configure(struct sampler_bpf *bpf, const struct config *config)
{
	bpf_program__set_autoload(bpf->progs.check_page_table_layout, config->memory);
	bpf_program__set_autoload(bpf->progs.on_fault_begin, config->memory);
	bpf_program__set_autoload(bpf->progs.on_fault_end, config->memory);
	bpf_program__set_autoload(bpf->progs.on_rss_change, config->memory);
	bpf_program__set_autoload(bpf->progs.scan_resident, config->memory);
	bpf_map__set_autocreate(bpf->maps.faults, config->memory);
	bpf_map__set_autocreate(bpf->maps.resident_scans, config->memory);
	bpf_program__set_autoload(bpf->progs.on_counter, config->counters.count);
	memcpy(bpf->rodata->settings.counters, config->counters.items,
	       sizeof(config->counters.items));
}

// In a confidential VM, reading memory that the guest has not accepted yet is fatal.
static bool has_unaccepted_memory(void)
{
	static const char key[] = "\nUnaccepted:";
	_cleanup_(buffer_deinit) struct buffer text = {};
	const char *line = read_file_at(AT_FDCWD, "/proc/meminfo", MIB, &text) == 0
				   ? memmem(text.data, text.size, key, strlen(key))
				   : NULL;
	return line && strtoull(line + strlen(key), NULL, 10);
}

// Tries the candidates in the order 0, 1, -1, 2... so that no read is farther from the kernel's
// direct map than the size of that map.
static bool search_page_table_layout(int program_fd, const uint64_t *marker,
				     struct page_table_layout *layout)
{
	int64_t limit = 2 * (sysconf(_SC_PHYS_PAGES) / (CANDIDATE_STEP_MIN / getpagesize())) +
			CANDIDATES_FOR_HOLES;
	layout->page_shift = __builtin_ctz(getpagesize());
	for (int64_t i = 1; i < 2 * limit; i++) {
		layout->candidate = i % 2 ? -(i / 2) : i / 2;
		for (layout->level_count = LEVEL_COUNT_MAX; layout->level_count >= LEVEL_COUNT_MIN;
		     layout->level_count--)
			if (sampler_run_program(program_fd, (uintptr_t)marker, *marker) > 0)
				return true;
	}
	return false;
}

static int detect_page_table_layout(struct sampler_bpf *bpf, struct page_table_layout *layout)
{
	if (has_unaccepted_memory()) {
		log_error(
			"--memory cannot locate the page tables while this guest has unaccepted memory; boot it with accept_memory=eager");
		return -ENOTSUP;
	}
	uint64_t *marker = mmap(NULL, sizeof(*marker), PROT_READ | PROT_WRITE,
				MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (marker == MAP_FAILED)
		return log_errno(-errno, "cannot map a page");
	*marker = bpf->rodata->settings.timer_tag | 1;
	bool is_found = search_page_table_layout(
		bpf_program__fd(bpf->progs.check_page_table_layout), marker, layout);
	munmap(marker, sizeof(*marker));
	if (!is_found)
		log_error(
			"this release of Bobbin cannot read this kernel's page tables; record without --memory, and report the kernel");
	return is_found ? 0 : -ENOTSUP;
}

static int add_event(struct counter_events *events, const struct bpf_program *program,
		     struct perf_counter counter, const char *name)
{
	// The descriptor must outlive the libbpf object, for CPUs that come online later.
	int fd = dup(bpf_program__fd(program));
	return fd < 0 ? log_errno(-errno, "cannot duplicate a BPF descriptor")
		      : perf_events_init_counter(&events->items[events->count++], fd, counter,
						 name);
}

static int add_fault_event(struct counter_events *events, const struct bpf_program *program,
			   enum perf_sw_ids id)
{
	return add_event(events, program, (struct perf_counter){ id, PERF_TYPE_SOFTWARE, 1 },
			 "page-faults");
}

int counter_events_init(struct counter_events *events, struct sampler_bpf *bpf,
			struct shared *shared, const struct config *config)
{
	int r = 0;
	if (config->memory)
		r = detect_page_table_layout(bpf, &shared->page_tables)
			    ?: add_fault_event(events, bpf->progs.on_fault_begin, PERF_COUNT_SW_PAGE_FAULTS)
			    ?: add_fault_event(events, bpf->progs.on_fault_end, PERF_COUNT_SW_PAGE_FAULTS_MIN)
			    ?: add_fault_event(events, bpf->progs.on_fault_end, PERF_COUNT_SW_PAGE_FAULTS_MAJ);
	for (size_t i = 0; r == 0 && i < config->counters.count; i++)
		r = add_event(events, bpf->progs.on_counter, config->counters.items[i],
			      config->counters.names[i]);
	return r;
}

int counter_events_enable(struct counter_events *events)
{
	int r = 0;
	for (size_t i = 0; r == 0 && i < events->count; i++)
		r = perf_events_enable(&events->items[i]);
	return r;
}

int counter_events_reopen(struct counter_events *events, int cpu)
{
	int r = 0;
	for (size_t i = 0; r == 0 && i < events->count; i++)
		r = perf_events_reopen(&events->items[i], cpu);
	return r;
}

void counter_events_deinit(struct counter_events *events)
{
	while (events->count)
		perf_events_deinit(&events->items[--events->count]);
}
