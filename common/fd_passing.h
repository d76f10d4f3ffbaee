// Passes file descriptors with a message over a Unix socket (SCM_RIGHTS). Both calls retry on
// EINTR.
#pragma once

#include "common/base.h"

#define PASSED_FDS_MAX 4

// Sends `size` bytes and `fd_count` descriptors, which may be 0. Never raises SIGPIPE.
int send_with_fds(int socket_fd, const void *bytes, size_t size, const int *fds, size_t fd_count);

// Receives one message of exactly `size` bytes. Fills `ret_fds` with the descriptors that arrived,
// in order and close-on-exec, followed by -1; the caller owns them. Fewer arrive than were sent if
// the process is at its descriptor limit. On failure no descriptor is left open.
// -EPIPE: the peer has closed the socket. -EBADMSG: the message has another size.
int receive_with_fds(int socket_fd, void *ret_bytes, size_t size,
		     int ret_fds[static PASSED_FDS_MAX]);
