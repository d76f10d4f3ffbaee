#include "recorder/config/perf_counter.h"

#include <linux/perf_event.h>

#include "common/buffer.h"
#include "common/units.h"

// The default periods are primes, so that they do not alias with a program's loops.
#define PERIOD_OF_CYCLES 10000019
#define PERIOD_OF_ACCESSES 1000003
#define PERIOD_OF_MISSES 100003
#define PERIOD_OF_KERNEL_EVENTS 101
#define CLOCK_PERIOD_MIN_NS 10000 // the kernel would silently raise a shorter one

#define HARDWARE(id, period) { PERF_COUNT_HW_##id, PERF_TYPE_HARDWARE, period }
#define SOFTWARE(id, period) { PERF_COUNT_SW_##id, PERF_TYPE_SOFTWARE, period }

static const struct {
	const char *name, *alias;
	struct perf_counter counter;
} NAMED_EVENTS[] = {
	{ "cycles", "cpu-cycles", HARDWARE(CPU_CYCLES, PERIOD_OF_CYCLES) },
	{ "instructions", "", HARDWARE(INSTRUCTIONS, PERIOD_OF_CYCLES) },
	{ "cache-references", "", HARDWARE(CACHE_REFERENCES, PERIOD_OF_MISSES) },
	{ "cache-misses", "", HARDWARE(CACHE_MISSES, PERIOD_OF_MISSES) },
	{ "branches", "branch-instructions", HARDWARE(BRANCH_INSTRUCTIONS, PERIOD_OF_ACCESSES) },
	{ "branch-misses", "", HARDWARE(BRANCH_MISSES, PERIOD_OF_MISSES) },
	{ "bus-cycles", "", HARDWARE(BUS_CYCLES, PERIOD_OF_ACCESSES) },
	{ "stalled-cycles-frontend", "idle-cycles-frontend",
	  HARDWARE(STALLED_CYCLES_FRONTEND, PERIOD_OF_CYCLES) },
	{ "stalled-cycles-backend", "idle-cycles-backend",
	  HARDWARE(STALLED_CYCLES_BACKEND, PERIOD_OF_CYCLES) },
	{ "ref-cycles", "", HARDWARE(REF_CPU_CYCLES, PERIOD_OF_CYCLES) },
	{ "cpu-clock", "", SOFTWARE(CPU_CLOCK, PERIOD_OF_CYCLES) },
	{ "task-clock", "", SOFTWARE(TASK_CLOCK, PERIOD_OF_CYCLES) },
	{ "page-faults", "faults", SOFTWARE(PAGE_FAULTS, PERIOD_OF_KERNEL_EVENTS) },
	{ "minor-faults", "", SOFTWARE(PAGE_FAULTS_MIN, PERIOD_OF_KERNEL_EVENTS) },
	{ "major-faults", "", SOFTWARE(PAGE_FAULTS_MAJ, 1) },
	{ "context-switches", "cs", SOFTWARE(CONTEXT_SWITCHES, PERIOD_OF_KERNEL_EVENTS) },
	{ "cpu-migrations", "migrations", SOFTWARE(CPU_MIGRATIONS, 1) },
	{ "alignment-faults", "", SOFTWARE(ALIGNMENT_FAULTS, 1) },
	{ "emulation-faults", "", SOFTWARE(EMULATION_FAULTS, 1) },
};

// In the order of enum perf_hw_cache_id.
static const char *const CACHES[] = { "L1-dcache", "L1-icache", "LLC", "dTLB",
				      "iTLB",	   "branch",	"node" };

// By enum perf_hw_cache_op_id and enum perf_hw_cache_op_result_id.
static const char *const CACHE_OPERATIONS[][2] = {
	{ "loads", "load-misses" },
	{ "stores", "store-misses" },
	{ "prefetches", "prefetch-misses" },
};

// On success, replaces `name` with its usual spelling.
static bool find_cache_event(char name[static PERF_COUNTER_NAME_BYTES], struct perf_counter *ret)
{
	for (size_t i = 0; i < 2 * ARRAY_SIZE(CACHES) * ARRAY_SIZE(CACHE_OPERATIONS); i++) {
		size_t is_miss = i % 2, operation = i / 2 % ARRAY_SIZE(CACHE_OPERATIONS),
		       cache = i / 2 / ARRAY_SIZE(CACHE_OPERATIONS);
		char candidate[PERF_COUNTER_NAME_BYTES] = {};
		snprintf(candidate, sizeof(candidate), "%s-%s", CACHES[cache],
			 CACHE_OPERATIONS[operation][is_miss]);
		if (strcasecmp(name, candidate) != 0)
			continue;
		memcpy(name, candidate, sizeof(candidate));
		*ret = (struct perf_counter){ cache | operation << 8 | is_miss << 16,
					      PERF_TYPE_HW_CACHE,
					      is_miss ? PERIOD_OF_MISSES : PERIOD_OF_ACCESSES };
		return true;
	}
	return false;
}

// Likewise.
static bool find_event(char name[static PERF_COUNTER_NAME_BYTES], struct perf_counter *ret)
{
	for (size_t i = 0; *name && i < ARRAY_SIZE(NAMED_EVENTS); i++) {
		if (strcasecmp(name, NAMED_EVENTS[i].name) != 0 &&
		    strcasecmp(name, NAMED_EVENTS[i].alias) != 0)
			continue;
		snprintf(name, PERF_COUNTER_NAME_BYTES, "%s", NAMED_EVENTS[i].name);
		*ret = NAMED_EVENTS[i].counter;
		return true;
	}
	return find_cache_event(name, ret);
}

static int log_unknown_event(const struct command_spec *spec, const char *text)
{
	_cleanup_(buffer_deinit) struct buffer names = {};
	for (size_t i = 0; i < ARRAY_SIZE(NAMED_EVENTS); i++)
		buffer_printf(&names, "%s, ", NAMED_EVENTS[i].name);
	return usage_error(
		spec,
		"--event '%s' is unknown; expected %sor a cache event such as LLC-load-misses. --probe tracepoint:NAME records a tracepoint",
		text, names.failed ? "" : (char *)names.data);
}

static int parse_counter(const struct command_spec *spec, const char *text,
			 char name[static PERF_COUNTER_NAME_BYTES], struct perf_counter *ret)
{
	int length = strcspn(text, ":");
	snprintf(name, PERF_COUNTER_NAME_BYTES, "%.*s", length, text);
	if (!find_event(name, ret))
		return log_unknown_event(spec, text);
	bool is_clock = ret->type == PERF_TYPE_SOFTWARE && ret->config <= PERF_COUNT_SW_TASK_CLOCK;
	uint64_t period = ret->period, period_min = is_clock ? CLOCK_PERIOD_MIN_NS : 1;
	if ((text[length] && parse_count(text + length + 1, &period) < 0) || period < period_min ||
	    period > UINT32_MAX)
		return usage_error(spec, "--event '%s': PERIOD must be a number from %u to %u",
				   text, (unsigned)period_min, UINT32_MAX);
	ret->period = period;
	return 0;
}

int perf_counters_parse(const struct command_spec *spec, const struct string_list *values,
			struct perf_counters *ret)
{
	if (values->count > PERF_COUNTERS_MAX)
		return usage_error(spec, "at most %d events are supported", PERF_COUNTERS_MAX);
	for (; ret->count < values->count; ret->count++) {
		char *name = ret->names[ret->count];
		if (parse_counter(spec, values->items[ret->count], name, &ret->items[ret->count]))
			return EXIT_USAGE;
		for (size_t i = 0; i < ret->count; i++)
			if (streq(ret->names[i], name))
				return usage_error(spec, "--event %s is given twice", name);
	}
	return 0;
}
