// The IPC protocol between the recorder and the examiner.
//
// A request is one message on the socket that is bobbin-examine's standard input, with the
// descriptors of enum job_fd attached. The reply is written to FD_REPLY: an int32_t status, 0 or a
// negative errno, followed on success by the job's result. -EBADMSG: the input is not an ELF file
// for this architecture.
#pragma once

#include "bpf/abi/allocations.h"
#include "bpf/abi/unwind_table.h"
#include "common/identity.h"

enum job_kind {
	JOB_TABLE,    // returns a struct table_header, then the table's words
	JOB_DESCRIBE, // returns a struct bundle_info
	JOB_HASH,     // returns the SHA-256 of a bundle as a struct content_id; parses nothing
	JOB_BUNDLE,   // writes the bundle to FD_OUTPUT
	JOB_PROBE,    // returns the struct probe_sites of the request's `symbol`
	JOB_KALLSYMS, // converts kallsyms and the notes in FD_EXTRA to ELF, in FD_OUTPUT

	// FD_INPUT is a perf map or jitdump file. FD_OUTPUT is its index, either empty or as the
	// previous job wrote it. FD_EXTRA holds a struct jit_request followed by an array of struct
	// jit_query. For each of those, returns a 4-byte size and a code record, which is empty
	// if the address has no symbol.
	JOB_JIT_SYMBOLS,

	JOB_ALLOCATION_SITES, // returns a struct allocation_sites
};

enum job_fd {
	FD_REPLY,
	FD_INPUT,
	FD_OUTPUT,
	FD_EXTRA, // for JOB_DESCRIBE and JOB_BUNDLE, a candidate separate debug file
	JOB_FDS,
};

struct job_request {
	uint32_t kind;	   // enum job_kind
	uint32_t fds_sent; // a bit for each enum job_fd
	uint64_t output_limit;
	uint64_t text_start, text_end; // for JOB_KALLSYMS
	uint32_t with_debug;	       // for JOB_BUNDLE
	char symbol[508];
};

// The timeout after which a job's process is killed.
#define JOB_SECONDS_MAX 60

// The exit status of bobbin-examine when it cannot drop its privileges.
#define EXAMINER_UNCONFINED 3

#define TABLE_WORDS_MAX (64u << 20)

#define UNSUPPORTED_BYTES 64

// A runtime that was detected but cannot be unwound. Either string may be empty.
struct unsupported_runtime {
	char name[UNSUPPORTED_BYTES];
	char advice[UNSUPPORTED_BYTES]; // how to make it write the names of its functions
};

struct table_header {
	struct table_descriptor descriptor;
	uint32_t word_count;
	struct unsupported_runtime unsupported;
};

#define PROBE_SITES_MAX 256

// -ENOENT: no such function or USDT probe. -ENOTSUP: an IFUNC symbol. -E2BIG: too many sites.
struct probe_sites {
	uint64_t count;
	struct probe_site {
		uint64_t file_off;
		uint64_t semaphore_off; // file offset of the USDT semaphore, or 0
	} sites[PROBE_SITES_MAX];
};

// -ENOTSUP: the file has a runtime or probes that report allocations, in an unsupported form.
struct allocation_sites {
	uint64_t count;
	struct probe_site locations[ALLOCATION_SITES_MAX];
	struct allocation_site_table table;
	struct go_heap_layout go_heap;
};

#define JIT_TEXT_MAX 1024 // maximum length of a symbol name or source path
#define JIT_RECORD_MAX (2 * (JIT_TEXT_MAX + 1) + 4)

struct jit_request {
	uint64_t file_size;
	uint64_t written_boot_ns; // time at which `file_size` was observed
	uint64_t flushed_boot_ns; // lower bound on the time of the file's last write
};

struct jit_query {
	uint64_t address, time_boot_ns;
};

#define DEBUG_LINK_MAX 255

struct bundle_info {
	struct file_identity identity;
	uint64_t names_bundle_size, full_bundle_size; // upper bounds, without and with debug data
	uint32_t has_debug_data;		      // in FD_INPUT or in FD_EXTRA
	uint32_t extra_is_debug_file;		      // FD_EXTRA is the debug file of FD_INPUT
	char debug_link[DEBUG_LINK_MAX + 1];
};
