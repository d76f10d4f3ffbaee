// Decodes the code records of Erlang and Elixir frames (docs/spool-format.md#code-records).
#pragma once

#include "uploader/import/runtimes/code_frames.h"

int beam_decode(struct cursor code, uint32_t position, struct code_frames *out);
