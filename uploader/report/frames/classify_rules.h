// The tables behind frames/classify.h. Each list is a NULL-terminated array of shell patterns, in
// which '*' also matches '/', or NULL if it is empty. A C++ or Rust name is matched without its
// signature.
#pragma once

#include "common/base.h"
#include "format/frame_type.h"

typedef const char *const *pattern_list;

// Recognizes the code of one origin.
struct origin_rules {
	pattern_list names, files;
	bool includes_no_file; // a function without a source file is built in
};

struct language_rules {
	const char *name; // NULL unless the language is managed
	struct origin_rules system, dependency;
	pattern_list wait_primitives, allocators;
	pattern_list stubs; // frames of this type that only dispatch

	// The native code of a managed language's runtime.
	pattern_list runtime_objects; // base names of its binaries
	bool bundles_libraries;	      // those contain other code, so only `internals` are internal
	pattern_list internals;	      // in any binary, since programs embed runtimes
	pattern_list services;
};

// Indexed by enum frame_type.
extern const struct language_rules LANGUAGE_RULES[FRAME_TYPE_COUNT];

extern const pattern_list SYSTEM_OBJECTS;   // base names
extern const pattern_list DEPENDENCY_PATHS; // of binaries

bool pattern_list_matches(pattern_list patterns, const char *text);
