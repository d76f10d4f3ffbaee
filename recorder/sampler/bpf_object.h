// Opens the BPF object, specialized to the features and runtimes that a recording needs.
#pragma once

#include "bpf/abi/shared_state.h"
#include "bpf/sampler.skel.h"
#include "common/base.h"

// `runtimes` is the bit mask of the on-demand runtimes to include (bpf/abi/runtime_list.h). `scans`
// selects a build with off-CPU scans. Sets errno and returns NULL on failure.
struct sampler_bpf *sampler_object_open(uint32_t runtimes, bool scans);
DEFINE_CLEANUP(struct sampler_bpf *, sampler_bpf__destroy)

// Stores `runtimes` in the settings and disables the maps of all other on-demand runtimes. Call it
// after filling in the settings and before loading.
void sampler_object_select_runtimes(struct sampler_bpf *bpf, uint32_t runtimes);
