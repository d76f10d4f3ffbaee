// The waker of an off-CPU sample is part of its stack, so that every codec carries it. From the
// root, the stack has the waiter's frames, one marker frame such as "[woken by]", and the waker's
// frames. The waker's identity is in the sample's labels (format/frame_type.h).
#pragma once

#include "uploader/profile/profile.h"

struct waker_split {
	uint32_t waiter; // a stack
	uint32_t marker; // a location; 0 if the stack has no waker
	uint32_t waker;	 // a stack of the waker's frames only; may be empty
};

// Returns the location of the marker frame for a waker of `type` whose stack is `truncated`.
uint32_t profile_add_waker_marker(struct profile *p, enum waker_type type,
				  enum truncation truncated);

// Returns the stack that consists of the three parts of `split`.
uint32_t profile_join_waker(struct profile *p, struct waker_split split);

bool profile_has_wakers(const struct profile *p);

// Stores in `*ret` an array with the parts of each existing stack, which the caller frees, or NULL
// if the profile has no wakers. Adds stacks. Returns 0 or -ENOMEM.
int profile_split_wakers(struct profile *p, struct waker_split **ret);

// Returns the name of the marker frame `location`.
static inline string_id profile_get_marker_name(const struct profile *p, uint32_t location)
{
	const struct line *line = &p->lines.items[p->locations.items[location].first_line];
	return p->functions.items[line->function].name;
}
