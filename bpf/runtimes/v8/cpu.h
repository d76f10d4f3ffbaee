// Selects the architecture-specific part of the V8 unwinder.
#pragma once

// Maximum numbers of instructions for v8_find_frame_owner(). Generated code is frameless only in
// its epilogue, and in a prologue within its first V8_PROLOGUE_BYTES.
#define V8_EPILOGUE_INSTRUCTIONS 8
#define V8_FRAMELESS_INSTRUCTIONS 96
#define V8_PROLOGUE_BYTES 96

#if defined(__TARGET_ARCH_x86)
#include "bpf/runtimes/v8/x86_64.h"
#elif defined(__TARGET_ARCH_arm64)
#include "bpf/runtimes/v8/aarch64.h"
#endif
