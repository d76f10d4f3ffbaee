// Selects the architecture-specific part of user stack unwinding.
#pragma once

#if defined(__TARGET_ARCH_x86)
#include "bpf/unwind/x86_64.h"
#elif defined(__TARGET_ARCH_arm64)
#include "bpf/unwind/aarch64.h"
#endif
