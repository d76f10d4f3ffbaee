// Decodes the process context and thread context records that OpenTelemetry SDKs publish for
// profilers. The bytes were copied from a profiled process and are unvalidated.
#pragma once

#include "uploader/profile/trace_links.h"

// A zeroed struct represents a process that has published nothing.
struct process_context {
	string_id service_name;
	uint32_t resource;   // a label set of its other attributes
	bool has_threads;    // its thread records have a supported schema
	VEC(string_id) keys; // attribute keys of thread records, by key index
};

// `ret` is a zeroed array with one entry for each process of `s`; fills those with a decodable
// context. The latest context of a process applies to all its samples, including those taken before
// it was found and those without a user stack.
void process_contexts_read(struct profile *p, const struct segment *s, struct process_context *ret);
void process_context_deinit(struct process_context *context);

// Decodes `hex`, the value of a THREAD_CONTEXT_KEY label, and appends its attributes to `labels`.
void thread_context_decode(struct profile *p, const struct process_context *context,
			   const char *hex, label_vec *labels, struct trace_link *ret);
