// The in-memory profile model. Every input is converted to it, and every output is written from it.
//
// Entries reference each other by index. Entry 0 of each table except `samples` is all zeros and
// means "none". The add functions deduplicate, so equal indices mean equal entries. On allocation
// failure they set the sticky flag `failed` and return index 0.
//
// Strings are arbitrary non-NUL bytes. Each output format does its own escaping.
#pragma once

#include "common/identity.h"
#include "common/interner.h"
#include "format/segment.h"
#include "uploader/profile/time_range.h"

typedef uint32_t string_id;

// One code range of one file.
struct mapping {
	uint64_t start, limit, file_off;
	struct content_id content_id;
	string_id path;
	string_id gnu_build_id, htlhash; // in hex
	string_id go_build_id;
	uint32_t bundle; // enum bundle_state
	uint32_t space;	 // enum address_space
};

// The address space of a mapping's locations.
enum address_space {
	ADDRESS_ELF,	 // ELF virtual addresses
	ADDRESS_OFFSET,	 // offsets in an unidentified file; never symbolized
	ADDRESS_FOREIGN, // from pprof or OTLP: file offset = address - start + file_off
};

struct function {
	string_id name;	       // demangled
	string_id system_name; // mangled, as in the symbol table
	string_id file;
	uint32_t start_line;

	// 1 plus the offset of a JavaScript function in its script, or 0. It is set only with
	// `keep_script_positions`, until source maps have been applied.
	uint32_t script_position;
};

struct line {
	uint32_t function, line, column;
	uint32_t discriminator; // DWARF's: distinguishes the basic blocks of one line
};

struct location {
	uint64_t address;
	uint32_t mapping;
	uint32_t type; // enum frame_type

	// A range of `lines`, innermost inlined function first. Empty if the frame is unsymbolized.
	uint32_t first_line, line_count;
};

// Stacks form a tree: a stack is a leaf location plus its caller's stack, which has a smaller
// index.
struct stack {
	uint32_t caller, location;
};

// Entry 0 is the empty stack.
typedef VEC(struct stack) stack_vec;

struct host {
	string_id id, name, arch, kernel_release, boot_id;
};

struct process {
	uint64_t start_boot_ns;
	uint32_t pid, exec_count;
	uint32_t host;
	string_id name, executable, cgroup;
	string_id service_name; // set by the process, else its systemd unit, else its executable
	string_id container_id, pod_uid;
	uint32_t resource; // label set: other resource attributes, recorded or published by the
			   // process
};

struct label {
	string_id key, value;
};

typedef VEC(struct label) label_vec;

// What an imported file measures, if that is not one of Bobbin's kinds: inuse_space in bytes, for
// example. A time is converted to the unit "nanoseconds". See profile/sample_types.h.
struct sample_type {
	string_id name, unit;
};

// The aggregate of all samples with equal values in the members before `count`.
struct sample {
	uint32_t stack, process;
	uint32_t tid;
	string_id thread_name;
	uint32_t labels;       // a label set
	uint8_t kind;	       // enum sample_kind
	bool baseline;	       // belongs to the base side of a comparison
	uint8_t truncated;     // enum truncation; outputs show it as a root frame
	uint8_t sample_type;   // index into `sample_types`; 0 if `kind` describes the sample
	uint64_t count, value; // nanoseconds or bytes; see enum sample_value_type
};

// One timestamped occurrence of a sample. pprof files have none.
struct event {
	uint64_t time_unix_ns, value;
	uint32_t sample;
	uint32_t extra_count; // the event adds 1 + extra_count to its sample's count
};

struct profile {
	VEC(struct mapping) mappings;
	VEC(struct function) functions;
	VEC(struct line) lines;
	VEC(struct location) locations;
	stack_vec stacks;
	VEC(struct host) hosts;
	VEC(struct process) processes;
	VEC(struct sample_type) sample_types;
	VEC(struct sample) samples;
	VEC(struct event) events; // only if `keep_events`

	bool keep_events, keep_script_positions; // set before loading
	// Set before loading: disables aggregation, so that `samples` may be cleared.
	bool keep_duplicate_samples;
	// Set before loading: an OTLP file adds only the last snapshot of each resource.
	bool keep_last_snapshots;
	bool adding_baseline; // sets `baseline` in each sample that is added
	uint64_t start_unix_ns, end_unix_ns;
	uint64_t period_ns;
	string_id default_sample_type; // the name that the first imported file prefers
	uint64_t lost[LOSS_COUNT];
	uint64_t incidents[INCIDENT_COUNT];
	size_t symbolized_location_count; // the symbolizer has processed the locations below this
					  // index
	bool failed;

	struct interner strings, label_sets;
	struct profile_indexes *indexes;
};

int profile_new(struct profile **ret);
void profile_free(struct profile *p);
DEFINE_CLEANUP(struct profile *, profile_free)

string_id profile_add_string(struct profile *p, const char *text);
string_id profile_add_bytes(struct profile *p, const void *bytes, size_t size); // stops at a NUL
_printf_(2, 3) string_id profile_printf(struct profile *p, const char *format, ...);
uint32_t profile_add_mapping(struct profile *p, const struct mapping *mapping);
uint32_t profile_add_function(struct profile *p, const struct function *function);
uint32_t profile_add_host(struct profile *p, const struct host *host);
uint32_t profile_add_process(struct profile *p, const struct process *process);
uint32_t profile_add_stack(struct profile *p, uint32_t caller, uint32_t location);

// `lines` become part of the location's key. Most callers pass none.
uint32_t profile_add_location(struct profile *p, uint32_t mapping, uint64_t address,
			      enum frame_type type, const struct line *lines, size_t line_count);

// Attaches symbolization results to an existing location.
void profile_set_lines(struct profile *p, uint32_t location, const struct line *lines,
		       size_t count);

// Sorts `labels` in place.
uint32_t profile_add_labels(struct profile *p, struct label *labels, size_t count);

// If an equal sample exists, adds `count` and `value` to it.
uint32_t profile_add_sample(struct profile *p, const struct sample *sample);

void profile_add_losses(struct profile *p, const uint64_t *lost, const uint64_t *incidents);

// Returns `index`, or 0 after setting `failed` if `index` is a negative errno.
static inline uint32_t profile_check_index(struct profile *p, int64_t index)
{
	p->failed |= index < 0;
	return MAX(index, 0);
}

// Adding a string invalidates the returned pointer.
static inline const char *profile_get_string(const struct profile *p, string_id id)
{
	return interner_key(&p->strings, id);
}

static inline const struct label *profile_get_labels(const struct profile *p, uint32_t set,
						     size_t *ret_count)
{
	*ret_count = interner_key_size(&p->label_sets, set) / sizeof(struct label);
	return interner_key(&p->label_sets, set);
}

// Returns the value of `key` in the label set, or 0.
static inline string_id profile_find_label(const struct profile *p, uint32_t set, const char *key)
{
	size_t count;
	const struct label *labels = profile_get_labels(p, set, &count);
	for (size_t i = 0; i < count; i++)
		if (streq(profile_get_string(p, labels[i].key), key))
			return labels[i].value;
	return 0;
}

// Returns a resource attribute of the sample's process, or 0. A pprof file has them as labels.
static inline string_id profile_find_attribute(const struct profile *p, const struct sample *sample,
					       const char *key)
{
	return profile_find_label(p, p->processes.items[sample->process].resource, key)
		       ?: profile_find_label(p, sample->labels, key);
}

// Extends the profile's time range to include [start_unix_ns, end_unix_ns].
static inline void profile_extend_time_range(struct profile *p, uint64_t start_unix_ns,
					     uint64_t end_unix_ns)
{
	p->start_unix_ns = MIN(p->start_unix_ns ?: start_unix_ns, start_unix_ns);
	p->end_unix_ns = MAX(p->end_unix_ns, end_unix_ns);
}

// Returns whether `event` overlaps `range`. An interval event is timestamped at its end, and is
// clipped to `range`.
static inline bool event_clip(struct event *event, enum sample_kind kind,
			      const struct time_range *range)
{
	if (!sample_kind_is_interval(kind) || !event->value)
		return time_range_contains(range, event->time_unix_ns);
	uint64_t end = event->time_unix_ns, until = range->until_unix_ns ?: UINT64_MAX;
	uint64_t start = MAX(end - MIN(event->value, end), range->since_unix_ns);
	end = MIN(end, until);
	event->time_unix_ns = MIN(end, until - 1);
	event->value = end - MIN(start, end);
	return event->value;
}

// Adds the samples of `from` for which `selected` is true (all if it is NULL), and only the entries
// that they reference.
int profile_merge(struct profile *p, const struct profile *from, const bool *selected);
