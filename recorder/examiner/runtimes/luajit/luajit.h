// Detects LuaJIT, and fills in its layout (bpf/abi/runtimes/luajit.h).
#pragma once

#include "recorder/examiner/unwind/table.h"

int luajit_describe(struct table *t);
