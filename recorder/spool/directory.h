// Creates a spool, or reopens one from an earlier run. Runs while the recorder can still chown.
#pragma once

#include "format/spool.h"
#include "recorder/spool/writer.h"

// No access for other users. The directories' modes determine whether the group has access.
#define SPOOL_FILE_MODE 0640

// The spool is locked until `*ret_lock_fd` is closed. Logs its own errors.
int directory_prepare(const struct spool_options *options, struct spool **ret, int *ret_lock_fd);

// Creates an empty file with SPOOL_FILE_MODE, regardless of the umask. Returns its descriptor.
int directory_create_file(int dir_fd, const char *name);
