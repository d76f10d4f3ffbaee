// Selects the architecture-specific part of the HotSpot unwinder.
#pragma once

#if defined(__TARGET_ARCH_x86)
#include "bpf/runtimes/hotspot/x86_64.h"
#elif defined(__TARGET_ARCH_arm64)
#include "bpf/runtimes/hotspot/aarch64.h"
#endif
