// Classifies frames by who wrote the code, from their type, name, source file and binary.
#pragma once

#include "uploader/profile/profile.h"

// In ascending order of interest to the user.
enum frame_origin {
	ORIGIN_KERNEL,
	ORIGIN_SYSTEM,	   // libc and each language's standard library
	ORIGIN_RUNTIME,	   // the native code of an interpreter or virtual machine
	ORIGIN_DEPENDENCY, // installed libraries and frameworks
	ORIGIN_USER,
};

struct frame_class {
	uint8_t origin; // enum frame_origin
	// The runtime's implementation of the language, such as dispatch, calls and attribute
	// lookup.
	bool is_runtime_internal;
	// The entry to runtime work that deserves its own frame, such as garbage collection.
	bool is_runtime_service;
	// It exists to block: a wait in it or its callees is its caller's.
	bool is_wait_primitive;
	// It allocates for its caller.
	bool is_allocator;
	bool is_known; // false for an entry of the cache that has not been computed
};

// Caches the class of each function and mapping. These tables of `profile` must not grow meanwhile.
struct frame_classifier {
	const struct profile *profile;
	unsigned types; // bit mask of the frame types in `profile`
	struct frame_class *functions, *mappings;
	struct buffer scratch;
};

// Returns 0 or -ENOMEM.
int frame_classifier_init(struct frame_classifier *c, const struct profile *p);
void frame_classifier_deinit(struct frame_classifier *c);

// Classifies line `line_index` of `location`, where 0 is the innermost.
struct frame_class frame_classify(struct frame_classifier *c, const struct location *location,
				  uint32_t line_index);

// Returns whether frames of `type` are functions that an interpreter or virtual machine runs.
bool frame_type_is_managed(unsigned type);

// Returns a name such as "Java" for a managed type, else NULL.
const char *frame_type_get_language(unsigned type);

// Returns the managed frame type whose runtime the binary at `path` is, or FRAME_UNKNOWN.
unsigned object_get_runtime_type(const char *path);
