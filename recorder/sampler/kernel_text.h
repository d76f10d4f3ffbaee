// For kernels without bpf_kallsyms_lookup_name(), with which BPF otherwise does this faster.
#pragma once

#include "bpf/abi/shared_state.h"

// Sets the address ranges of the kernel's text and of its scheduler in `shared`, from
// /proc/kallsyms. They remain 0 if that file is unreadable or hides addresses.
void kernel_text_read_ranges(struct shared *shared);
