// A scope guard that holds a mutex until the end of the enclosing block.
#pragma once

#include <pthread.h>

#include "common/base.h"

DEFINE_CLEANUP(pthread_mutex_t *, pthread_mutex_unlock)

#define LOCK_FOR_SCOPE(mutex)      \
	pthread_mutex_lock(mutex); \
	__attribute__((unused)) _cleanup_(pthread_mutex_unlockp) pthread_mutex_t *locked = (mutex)
