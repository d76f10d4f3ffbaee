// Adapts the BPF object to a kernel without bpf_loop(), such as Linux 5.15.
//
// bpf_for_each_map_elem() over an array also calls a function with consecutive indexes, but has no
// count and passes other arguments. An adapter function would cost a call frame for each nested
// loop, and the verifier has none to spare. The calls and the callbacks are therefore rewritten in
// place, which also needs no further build and leaves the code for other kernels unchanged.
#pragma once

#include "common/buffer.h"

// `object` is a copy of one of the embedded ELF objects, and is trusted. Returns 0 or -ENOMEM.
int rewrite_loops(struct buffer *object);
