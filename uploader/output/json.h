// JSON fragments shared by several commands.
#pragma once

#include "uploader/profile/profile.h"

// Appends `text` quoted, as valid UTF-8, with terminal control characters escaped.
void json_append_string(struct buffer *out, const char *text);

// Appends `,"name":` and `text`, or null if it is empty.
void json_append_member(struct buffer *out, const char *name, const char *text);

// Appends `,"name":` and `number`, or null if it is 0.
void json_append_number(struct buffer *out, const char *name, uint64_t number);

// Appends one comma-separated object for each function at `location`, innermost first. An
// unsymbolized location yields one object.
void json_append_frames(struct buffer *out, const struct profile *p, uint32_t location);
