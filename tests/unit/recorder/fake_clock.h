// Replaces clock_gettime(): every clock reads `fake_time_s`, which only the test advances.
#pragma once

#include <time.h>

#include "tests/unit/unit.h"

#define FAKE_START_TIME_S 100000

static uint32_t fake_time_s = FAKE_START_TIME_S;

DECLARE_WRAPPED(clock_gettime);
int FAKE(clock_gettime)(clockid_t clock, struct timespec *ret)
{
	*ret = (struct timespec){ .tv_sec = fake_time_s };
	return 0;
}
