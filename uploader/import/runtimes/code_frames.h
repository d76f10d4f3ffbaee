// The output of a runtime's code record decoder.
#pragma once

#include "uploader/profile/profile.h"

#define CODE_FRAMES_MAX 128

struct code_frame {
	struct cursor name, file;	   // UTF-8; code_frames_add() copies them
	uint32_t start_line, line, column; // 0: unknown
	uint32_t script_position;	   // as in struct function
};

// The functions at one position of one code object.
struct code_frames {
	struct profile *profile;
	struct line lines[CODE_FRAMES_MAX];
	size_t count;
	bool inlined; // set by a decoder if the last one was inlined into the caller frame
};

// Decoders add the innermost inlined function first. If a decoder returns an error, the frame stays
// unsymbolized regardless of what it added.
void code_frames_add(struct code_frames *out, const struct code_frame *frame);
