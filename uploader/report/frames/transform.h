// Removes frames from stacks, in this order:
//
// 1. An interval sample, such as an off-CPU wait, loses the callees of the innermost frame with the
//    highest origin, which is the user's code if the stack has any. An allocation loses the
//    frames of its allocator.
// 2. A stack that has a managed frame loses its runtime's internal frames.
// 3. --hide and --frame-type remove frames from the result.
//
// A waker's frames are split from its waiter's, and pass through the same steps separately.
//
// The samples are unchanged: the resulting stacks are added to the profile's table.
#pragma once

#include "common/options.h"
#include "uploader/report/frames/frame.h"

struct frame_transform {
	bool all_frames; // skips steps 1 and 2
	bool full_names;
	uint32_t types; // bit mask of the frame types to keep; 0 keeps all
	struct string_list hide;
};

// Returns whether steps 1 and 2 apply. They would remove the very frames that a request for only
// native or kernel frames asks for.
static inline bool frame_transform_folds(const struct frame_transform *t)
{
	return !t->all_frames &&
	       (!t->types || t->types & ~(1U << FRAME_NATIVE | 1U << FRAME_KERNEL));
}

// Returns false if steps 1 and 2 would change no stack of `p`. It is much cheaper than they are.
bool profile_may_have_folded_frames(const struct profile *p);

static inline bool frame_transform_hides(const struct frame_transform *t)
{
	return t->types || t->hide.count;
}

struct transformed_sample {
	uint32_t stack;
	string_id wait_function; // the outermost named function that step 1 removed, or 0
	uint32_t waker_marker, waker_stack; // see struct waker_split
};

// Returns an entry for each sample in an array that the caller frees, or NULL.
struct transformed_sample *frame_transform_apply(const struct frame_transform *t,
						 struct frame_context *c);

// Adds the types in the comma-separated `text` to `*types`. Each is the name of a frame type or of
// its language. Returns 0 or -EINVAL.
int frame_types_parse(const char *text, uint32_t *types);

// Appends the names of the frame types in the mask `types`, separated by ", ".
void frame_types_append_names(uint32_t types, struct buffer *out);
