// A helper process that opens files on behalf of a process that Landlock confines.
//
// The paths of a program's debug files are known only after its bundle has been read, long after
// the uploader entered its sandbox. So a child stays outside it, with the same user and no further
// privilege. It returns read-only descriptors of ELF programs, libraries and debug files, and new
// temporary files, and nothing else. The client is core/open_file.h.
#pragma once

// Must be called before entering the sandbox and before starting any thread. The child exits with
// this process.
int open_broker_start(void);
