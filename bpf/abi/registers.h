// Register numbers of the target architecture, for BPF and the examiner.
#pragma once

#if defined(__TARGET_ARCH_arm64) || defined(__aarch64__)
#include "bpf/abi/aarch64/registers.h"
#elif defined(__TARGET_ARCH_x86) || defined(__x86_64__)
#include "bpf/abi/x86_64/registers.h"
#else
#error "Bobbin's recorder does not support this CPU"
#endif
