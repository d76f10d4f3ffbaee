// Replaces the sampler's accessors, so that the state shared with BPF is ordinary memory.
#pragma once

#include "recorder/sampler/sampler.h"
#include "tests/unit/unit.h"

#define FAKE_SLABS_FD 1000

static struct shared fake_shared;

DECLARE_WRAPPED(sampler_get_shared);
struct shared *FAKE(sampler_get_shared)(const struct sampler *sampler)
{
	return &fake_shared;
}

DECLARE_WRAPPED(sampler_get_slabs_fd);
int FAKE(sampler_get_slabs_fd)(const struct sampler *sampler)
{
	return FAKE_SLABS_FD;
}
