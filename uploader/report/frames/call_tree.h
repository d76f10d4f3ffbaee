// A profile's stacks merged by frame name for display. Inlined functions are separate frames, and a
// truncated stack has a "[truncated: reason]" root.
#pragma once

#include "uploader/report/frames/pattern.h"
#include "uploader/report/frames/transform.h"

// Types of synthetic frames.
enum {
	FRAME_TRUNCATED = FRAME_TYPE_COUNT,
	FRAME_GROUP,
	CALL_FRAME_TYPE_COUNT
};

// The members that distinguish frames with the same name. Unselected members are 0.
enum frame_detail {
	DETAIL_OBJECT = 1 << 0, // object
	DETAIL_TYPE = 1 << 1,	// type, inlined
	DETAIL_SOURCE = 1 << 2, // mapping, file, line, symbolized
};

// Nodes are in depth-first order, siblings by name. Node 0 is the root, and has frame 0.
struct call_node {
	uint32_t parent, frame;
	uint32_t end; // the first node that is not a descendant
};

struct call_tree {
	VEC(struct call_frame) frames;
	VEC(struct call_node) nodes;
	// For each of the profile's samples: its node, and see struct transformed_sample.
	uint32_t *leaves;
	string_id *wait_functions;
};

// How a tree shows the waker of an off-CPU sample.
enum waker_display {
	WAKERS_OMITTED,
	WAKERS_APPENDED, // below the waiter's leaf: a marker frame, then the waker's frames
	WAKERS_TAGGED,	 // likewise, and the names of the waker's frames end in " [waker]"
};

struct call_tree_options {
	enum group_by frames;	      // determines the frames' names
	const struct grouping *roots; // if set, each stack gets a root frame with its group's name
	unsigned detail;
	struct frame_transform transform;
	enum waker_display wakers;
	bool exact_addresses; // see struct frame_context
};

int call_tree_build(struct profile *p, const struct call_tree_options *options,
		    struct call_tree *ret);
void call_tree_deinit(struct call_tree *tree);

// Returns for each frame of `tree` whether it matches one of `patterns`, in an array that the
// caller frees, or NULL. MATCH_PATHS requires DETAIL_SOURCE.
bool *call_tree_match_frames(const struct call_tree *tree, struct profile *p,
			     const struct string_list *patterns, enum match_scope scope);

const char *call_frame_type_name(unsigned type);

// Returns the flame graph hue for frame type `type`, in degrees.
unsigned call_frame_get_hue(unsigned type);
