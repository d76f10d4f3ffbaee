// Decodes HotSpot's code records (format/runtimes/hotspot.h) to frames that match
// StackTraceElement.
#pragma once

#include "uploader/import/runtimes/code_frames.h"

// Appends the Java spelling of the VM's class `name`: "java.lang.String[]" for
// "[Ljava/lang/String;".
void hotspot_append_class_name(struct buffer *out, const char *name);

int hotspot_decode(struct cursor code, uint32_t position, struct code_frames *out);
