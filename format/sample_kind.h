// The kinds of sample, with one table row for each. The codecs and the reports read the row's
// descriptor, so a new kind needs only a row here and an event source in the recorder.
//
// BPF includes this header, so it depends on no other.
#pragma once

// The unit of a sample's value, and how values aggregate over a time range.
enum sample_value_type {
	// Nanoseconds: the sampling period. Summed over the samples whose timestamp is in the
	// range.
	SAMPLE_VALUE_PERIOD,
	// Nanoseconds: an interval that ends at the timestamp. Clipped to the range, then summed.
	SAMPLE_VALUE_INTERVAL,
	// No value: the weights of the samples whose timestamp is in the range are summed.
	SAMPLE_VALUE_COUNT,
	// Nanoseconds that several tasks add up to. Summed over the samples whose timestamp is in
	// the range.
	SAMPLE_VALUE_DURATION,
	// Bytes. Summed over the samples whose timestamp is in the range.
	SAMPLE_VALUE_BYTES,
	// Bytes held at the timestamp. A snapshot is all samples of one kind and process with one
	// timestamp, and only each process's last snapshot in the range counts.
	SAMPLE_VALUE_SNAPSHOT,
};

// The strings with which reports present a kind.
struct sample_kind_display {
	const char *option;	    // the value of --kind
	const char *title;	    // of its button in the HTML report
	const char *value_label;    // "CPU" in "1.25 s of CPU"; "" for SAMPLE_VALUE_COUNT
	const char *sample_noun;    // "sample" in "12 samples"
	const char *record_command; // the bobbin command that records it
};

struct sample_kind_descriptor {
	enum sample_value_type value_type;
	_Bool is_wall_time;   // part of `--kind wall`
	_Bool exports_counts; // OTLP gets a second Profile, of the type `count_type`
	const char *otlp_type;
	// pprof's sample types. `value_name` is NULL for SAMPLE_VALUE_COUNT, and is also OTLP's
	// period type for SAMPLE_VALUE_PERIOD.
	const char *count_type, *value_name;
	struct sample_kind_display display;
};

// Rows are X(constant, number, name, initializers of the descriptor). The numbers are stored in
// spools: append new rows, and never reuse a number. Reports default to the first kind that has
// samples.
// clang-format off
#define SAMPLE_KINDS(X)                                                                         \
	X(SAMPLE_CPU, 0, "cpu", .value_type = SAMPLE_VALUE_PERIOD, .is_wall_time = 1,           \
	  .otlp_type = "samples", .count_type = "samples", .value_name = "cpu",                 \
	  .display = { "cpu", "CPU", "CPU", "sample", "record" })                               \
	X(SAMPLE_OFF_CPU, 1, "off_cpu", .value_type = SAMPLE_VALUE_INTERVAL, .is_wall_time = 1, \
	  .otlp_type = "off_cpu", .count_type = "waits", .value_name = "off_cpu",               \
	  .display = { "off-cpu", "Waiting", "waiting", "sample", "record --off-cpu" })         \
	X(SAMPLE_PROBE, 2, "probe", .value_type = SAMPLE_VALUE_COUNT,                           \
	  .otlp_type = "events", .count_type = "events",                                        \
	  .display = { "probe", "Probe hits", "", "probe hit", "record --probe" })              \
	X(SAMPLE_RESIDENT, 3, "resident", .value_type = SAMPLE_VALUE_SNAPSHOT,                  \
	  .otlp_type = "resident_space", .count_type = "resident_pages",                        \
	  .value_name = "resident_space",                                                       \
	  .display = { "resident", "Resident memory", "resident memory", "page",                \
		       "record --memory" })                                                     \
	X(SAMPLE_PAGE_FAULT, 4, "page_fault", .value_type = SAMPLE_VALUE_BYTES,                 \
	  .otlp_type = "page_fault_space", .count_type = "page_faults",                         \
	  .value_name = "page_fault_space",                                                     \
	  .display = { "page-faults", "Page faults", "page faults", "page fault",               \
		       "record --memory" })                                                     \
	X(SAMPLE_ALLOC, 5, "alloc", .value_type = SAMPLE_VALUE_BYTES,                           \
	  .otlp_type = "alloc_space", .count_type = "alloc_objects",                            \
	  .value_name = "alloc_space", .exports_counts = 1,                                     \
	  .display = { "alloc", "Allocations", "allocations", "object", "record --memory" })    \
	X(SAMPLE_HEAP, 6, "heap", .value_type = SAMPLE_VALUE_SNAPSHOT,                          \
	  .otlp_type = "inuse_space", .count_type = "inuse_objects",                            \
	  .value_name = "inuse_space", .exports_counts = 1,                                     \
	  .display = { "heap", "Live heap", "live heap", "object", "record --memory" })         \
	X(SAMPLE_GOROUTINE, 7, "goroutine", .value_type = SAMPLE_VALUE_DURATION,                \
	  .otlp_type = "goroutine_wait", .count_type = "goroutine_samples",                     \
	  .value_name = "goroutine_wait",                                                       \
	  .display = { "goroutine", "Parked goroutines", "goroutine waiting", "sample",         \
		       "record --goroutines" })                                                 \
	X(SAMPLE_EVENT, 8, "event", .value_type = SAMPLE_VALUE_COUNT,                           \
	  .otlp_type = "perf_events", .count_type = "perf_events",                              \
	  .display = { "event", "Perf events", "", "event", "record --event" })
// clang-format on

#define SAMPLE_KIND_CONSTANT(constant, number, ...) constant = number,
#define SAMPLE_KIND_NAME(constant, number, name, ...) [number] = name,
#define SAMPLE_KIND_DESCRIPTOR(constant, number, name, ...) [number] = { __VA_ARGS__ },

enum sample_kind {
	SAMPLE_KINDS(SAMPLE_KIND_CONSTANT) SAMPLE_KIND_COUNT
};

// Returns "unknown" for a number from a later release.
static inline const char *sample_kind_name(unsigned kind)
{
	static const char *const names[] = { SAMPLE_KINDS(SAMPLE_KIND_NAME) };
	return kind < SAMPLE_KIND_COUNT ? names[kind] : "unknown";
}

// `kind` must be below SAMPLE_KIND_COUNT, as it is in every decoded segment.
static inline const struct sample_kind_descriptor *sample_kind_get_descriptor(unsigned kind)
{
	static const struct sample_kind_descriptor descriptors[] = { SAMPLE_KINDS(
		SAMPLE_KIND_DESCRIPTOR) };
	return &descriptors[kind];
}

static inline _Bool sample_kind_is_periodic(unsigned kind)
{
	return sample_kind_get_descriptor(kind)->value_type == SAMPLE_VALUE_PERIOD;
}

static inline _Bool sample_kind_is_snapshot(unsigned kind)
{
	return sample_kind_get_descriptor(kind)->value_type == SAMPLE_VALUE_SNAPSHOT;
}

static inline _Bool sample_kind_has_bytes(unsigned kind)
{
	return sample_kind_get_descriptor(kind)->value_type == SAMPLE_VALUE_BYTES ||
	       sample_kind_is_snapshot(kind);
}

// Returns whether a sample's value, and not its count, is what the kind measures.
static inline _Bool sample_kind_is_measured_by_value(unsigned kind)
{
	return !sample_kind_is_periodic(kind) &&
	       sample_kind_get_descriptor(kind)->value_type != SAMPLE_VALUE_COUNT;
}

static inline const char *sample_kind_get_value_unit(unsigned kind)
{
	return sample_kind_has_bytes(kind) ? "bytes" : "nanoseconds";
}

static inline _Bool sample_kind_is_interval(unsigned kind)
{
	return sample_kind_get_descriptor(kind)->value_type == SAMPLE_VALUE_INTERVAL;
}
