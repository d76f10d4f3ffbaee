// `bobbin inspect --records`: dumps every record of an input, one on each line.
#pragma once

#include "uploader/input/input.h"
#include "uploader/output/output.h"

// Prints `kind name=value...` lines, or JSON Lines. Logs its errors, except those of `out`.
int inspect_records_print(struct input *in, bool json, struct output *out);
