// Opens the symbolizer's files, through the broker (debuginfo/open_broker.h) if Landlock denies it.
//
// A request to the broker is a NUL-terminated path, which is empty for a temporary file. A response
// is an int: a negative errno, or 0 with a descriptor attached.
#pragma once

// These return a descriptor or a negative errno. After -EACCES they query the broker, if any.
int open_elf_file(const char *path);
int open_temporary_file(void); // O_TMPFILE, in $TMPDIR or /var/tmp

// The same without the broker. -EISDIR or -EBADMSG: `path` is not a regular file.
int open_regular_file_directly(const char *path);
int open_temporary_file_directly(void);

// Borrows `socket_fd` for all later requests. -1 disables the broker.
void set_open_broker_socket(int socket_fd);
