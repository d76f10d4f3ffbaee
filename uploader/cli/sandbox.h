// Drops the uploader's privileges before it reads a spool or uses the network.
#pragma once

#include "common/base.h"

// Permanently drops all capabilities, and restricts file access with Landlock to:
//
//	read:  system paths (/usr, /etc, ...) and everything at or under each of `readable`;
//	       other ELF files are opened through uploader/symbolizer/debuginfo/open_broker.h
//	write: everything under each of `writable`
//
// Execution is denied everywhere. Both lists are NULL-terminated. Nonexistent paths are skipped, so
// create directories first. Open descriptors stay usable. Call this before starting any thread.
// Errors are logged; a kernel without Landlock causes a warning. If `spool` is not NULL, root
// switches its fsuid and fsgid to the owner of `spool`.
int sandbox_enter(const char *spool, const char *const *readable, const char *const *writable);

bool sandbox_has_landlock(void);
