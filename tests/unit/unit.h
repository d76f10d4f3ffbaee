// Common includes and helpers for unit tests.
#pragma once

#include <setjmp.h>
#include <stdarg.h>

#include "common/base.h"

#include <cmocka.h>

// For a function that tests/meson.build wraps with `ld --wrap`. DECLARE_WRAPPED() declares both
// FAKE(function), which the test defines, and REAL(function), with the type of `function`.
#define DECLARE_WRAPPED(function) typeof(function) __wrap_##function, __real_##function
#define FAKE(function) __wrap_##function
#define REAL(function) __real_##function

// SplitMix64: a PRNG whose sequence depends only on the seed in `*state`.
static inline uint64_t random_next(uint64_t *state)
{
	uint64_t z = *state += 0x9e3779b97f4a7c15;
	z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
	z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
	return z ^ (z >> 31);
}
