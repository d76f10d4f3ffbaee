// Converts /proc/kallsyms to an ELF file whose addresses are relative to the start of kernel text.
#pragma once

#include "recorder/ipc/examiner_protocol.h"

// -EACCES: the addresses in kallsyms are hidden from the recorder.
int kallsyms_write_elf(const struct job_request *request, const int fds[static JOB_FDS]);
