// Decodes the code records of Lua and LuaJIT (docs/spool-format.md).
#pragma once

#include "uploader/import/runtimes/code_frames.h"

int lua_decode(struct cursor code, uint32_t position, struct code_frames *out);
