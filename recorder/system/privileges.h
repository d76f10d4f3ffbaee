// Capability checks, privilege dropping and seccomp filters. Each function logs its own errors.
#pragma once

#include "recorder/config/config.h"

// On failure, lists the missing capabilities and how to grant them.
int privileges_check(void);

// Switches this process to the UID and groups of `user`.
int switch_to_user(uid_t user);

// Drops all capabilities, unless the process is root, which would regain them on exec.
int privileges_drop_all(void);

// Switches to `config->user`, retains only the capabilities that recording requires, and installs
// the seccomp filter. Call it before creating any thread.
int privileges_confine(const struct config *config);

// Like privileges_confine(), for the runtime loader, which retains only the privileges to load BPF
// programs.
int privileges_confine_loader(const struct config *config);
