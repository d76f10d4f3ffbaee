// Detects Lua's reference interpreter, and fills in its layout (bpf/abi/runtimes/lua.h).
#pragma once

#include "recorder/examiner/unwind/table.h"

int lua_describe(struct table *t);
