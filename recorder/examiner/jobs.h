// Executes one job request and writes the reply.
#pragma once

#include "recorder/ipc/examiner_protocol.h"

// `sandbox_status` is the result of sandbox_enter(). If it is negative, the job does not run and
// the reply holds that error.
int job_run(const struct job_request *request, const int fds[static JOB_FDS], int sandbox_status);
