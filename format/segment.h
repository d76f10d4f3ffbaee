// The in-memory form of a segment. docs/spool-format.md specifies the encoding.
//
// Strings are arbitrary bytes other than NUL, and never NULL: an unknown value is "".
#pragma once

#include "common/identity.h"
#include "common/vec.h"
#include "format/counts.h"
#include "format/frame_type.h"

struct segment_host {
	const char *id; // /etc/machine-id
	const char *name;
	const char *arch; // as OpenTelemetry writes it: amd64, arm64
	const char *kernel_release;
	const char *boot_id;
	const char *recorder_version;
};

// The contents of objects/<content ID>, or the reason that it does not exist. The values are stored
// in spools.
enum bundle_state {
	BUNDLE_UNFINISHED = 0,	// recording ended before the file was examined
	BUNDLE_FULL = 1,	// all of the file's symbols and debug data
	BUNDLE_NAMES = 2,	// symbols only, because of --symbols names or the budget
	BUNDLE_UNREACHABLE = 3, // the file could not be opened, or had changed
	BUNDLE_NOT_ELF = 4,	// also anonymous memory
	BUNDLE_FAILED = 5,	// the examiner crashed or timed out
	BUNDLE_NO_SPACE = 6,	// no disk space even for the symbols
	BUNDLE_HIDDEN = 7,	// the kernel hides its addresses
	BUNDLE_FUNCTION = 8,	// a single function; the path is "[module] function"
	BUNDLE_STATE_COUNT
};

static inline bool bundle_was_written(enum bundle_state state)
{
	return state == BUNDLE_FULL || state == BUNDLE_NAMES;
}

const char *bundle_state_name(enum bundle_state state);

// A file that contains frames: a program, a library, the vDSO, the kernel or one of its modules. A
// pseudo-file has a path in brackets, such as "[vdso]" or "[anonymous]".
struct segment_file {
	const char *path;
	enum bundle_state bundle;
	struct content_id content_id;
	struct file_identity identity; // zeros if unknown: the frames then stay file + offset
};

// One program image of one process. The first three members are its identity on one boot.
struct segment_process {
	uint32_t pid; // in the recorder's PID namespace
	uint32_t exec_count;
	uint64_t start_boot_ns;
	const char *name;	  // the main thread's
	const char *executable;	  // its path
	const char *cgroup;	  // its path from the hierarchy's root
	const char *service_name; // OTEL_SERVICE_NAME in its environment
	const char *invoked_path; // as passed to execve()
	const char *title;	  // argv[0]; only with --process-titles
	// The names of its entries in the kubelet's /var/log/pods and /var/log/containers.
	const char *pod_directory, *container_log;
};

struct segment_thread {
	uint32_t process; // index into `processes`
	uint32_t tid;
	const char *name;
};

// `file_off` is the offset of the instruction in a leaf or an interrupted frame, and the return
// address minus 1 in a caller. For the kernel and its modules it is relative to their base
// addresses, and their identities have one code range with file_off = elf_vaddr = 0.
//
// A frame of an interpreter or a JIT has a code record, and `file_off` is a position in that code.
struct segment_frame {
	uint32_t file;	    // index into `files`
	uint32_t type : 8;  // enum frame_type
	uint32_t code : 24; // 0, or 1 more than an index into `codes`
	uint64_t file_off;
};

// A code record: the bytes that symbolize a runtime's function. The `type` of a frame that refers
// to it selects the decoder.
struct segment_code {
	const uint8_t *bytes;
	size_t size;
};

// Stacks form a tree. A stack is the index of its leaf's node, and a node's parent always comes
// before it. Node 0 is the empty stack.
struct segment_node {
	uint32_t parent;
	uint32_t frame; // index into `frames`
};

struct segment_label {
	const char *key, *value;
	bool cut; // the key or the value was longer than its limit
};

// Set 0 is the empty one.
struct segment_label_set {
	uint32_t first, count; // a range of `labels`
};

#define SEGMENT_EXTRA_COUNT_MAX (UINT32_MAX - 1)

struct segment_sample {
	uint64_t time_unix_ns;
	union {
		uint64_t value;	      // in the unit of the kind's enum sample_value_type
		uint64_t nanoseconds; // the CPU sampling period, or the off-CPU duration
	};
	uint32_t thread;    // index into `threads`
	uint32_t stack;	    // index into `nodes`
	uint32_t labels;    // index into `label_sets`
	uint8_t kind;	    // enum sample_kind
	uint8_t truncated;  // enum truncation
	uint8_t waker_type; // enum waker_type; of an off-CPU sample
	uint8_t waker_truncated;
	uint32_t waker_stack; // index into `nodes`
	uint32_t extra_count; // further hits, objects or events that this sample represents
};

// The run of the recorder that wrote a segment.
struct segment_recording {
	uint64_t start_unix_ns; // identifies the run on its host; 0 if unknown

	// The run did not stop cleanly: samples after the end of its last segment are unknown.
	bool is_interrupted;
};

// A decoded segment. Every index in it is in range.
struct segment {
	uint64_t sequence;
	struct segment_recording recording;
	uint64_t start_unix_ns, end_unix_ns; // the recording interval, including idle time
	uint64_t period_ns;		     // between CPU samples
	struct segment_host host;

	VEC(struct segment_file) files;
	VEC(struct segment_process) processes;
	VEC(struct segment_thread) threads;
	VEC(struct segment_code) codes;
	VEC(struct segment_frame) frames;
	VEC(struct segment_node) nodes;
	VEC(struct segment_label) labels;
	VEC(struct segment_label_set) label_sets;
	VEC(struct segment_sample) samples;

	uint64_t lost[LOSS_COUNT]; // with LOST_DAMAGED for what could not be decoded
	uint64_t incidents[INCIDENT_COUNT];
	uint64_t damaged_bytes;
	const char *exceeded_limit; // describes the limit for which a block was skipped, or NULL
	bool finished;		    // has its last block: neither being written nor truncated

	struct segment_storage *storage; // owns the strings
};

// Returns whether `s` only states that its recording was interrupted.
static inline bool segment_is_interruption_marker(const struct segment *s)
{
	return s->recording.is_interrupted && s->finished && s->start_unix_ns == s->end_unix_ns;
}

// Decodes all valid data, and counts the remainder as damaged. `filename_count` is the sum of the
// samples and losses in a sealed segment's file name, or 0. -EBADMSG: not a segment.
// -EPROTONOSUPPORT: a newer format version.
int segment_decode(const void *bytes, size_t size, uint64_t filename_count, struct segment **ret);

// Returns an empty segment with only the times and `recording` set, at a fraction of the cost of
// decoding. -EBADMSG: the segment is unfinished or damaged.
int segment_peek(const void *bytes, size_t size, struct segment **ret);

int segment_new(struct segment **ret); // creates an empty segment
void segment_free(struct segment *segment);
DEFINE_CLEANUP(struct segment *, segment_free)
