// --no-idle: drops the waits of threads and goroutines that have nothing to do.
//
// A wait is idle if its `wait.reason` is one in which programs wait for work, unless its stack
// shows that it is acquiring a lock.
#pragma once

#include "uploader/report/model/report.h"

// Replaces the report's profile, which must be symbolized and have its labels. Returns 0 or
// -ENOMEM.
int filter_remove_idle_waits(struct report *r);
