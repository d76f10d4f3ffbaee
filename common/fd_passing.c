#include "common/fd_passing.h"

#include <sys/socket.h>

union control_message {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(PASSED_FDS_MAX * sizeof(int))];
};

int send_with_fds(int socket_fd, const void *bytes, size_t size, const int *fds, size_t fd_count)
{
	assert(fd_count <= PASSED_FDS_MAX);
	union control_message control = {};
	struct iovec data = { (void *)bytes, size };
	struct msghdr message = { .msg_iov = &data, .msg_iovlen = 1 };
	if (fd_count) {
		control.header.cmsg_len = CMSG_LEN(fd_count * sizeof(int));
		control.header.cmsg_level = SOL_SOCKET;
		control.header.cmsg_type = SCM_RIGHTS;
		memcpy(control.bytes + CMSG_LEN(0), fds, fd_count * sizeof(int));
		message.msg_control = &control;
		message.msg_controllen = CMSG_SPACE(fd_count * sizeof(int));
	}
	return TEMP_FAILURE_RETRY(sendmsg(socket_fd, &message, MSG_NOSIGNAL)) < 0 ? -errno : 0;
}

int receive_with_fds(int socket_fd, void *ret_bytes, size_t size,
		     int ret_fds[static PASSED_FDS_MAX])
{
	for (size_t i = 0; i < PASSED_FDS_MAX; i++)
		ret_fds[i] = -1;

	union control_message control = {};
	struct iovec data = { ret_bytes, size };
	struct msghdr message = { .msg_iov = &data,
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = sizeof(control) };
	ssize_t received = TEMP_FAILURE_RETRY(recvmsg(socket_fd, &message, MSG_CMSG_CLOEXEC));
	if (received < 0)
		return -errno;

	if (control.header.cmsg_level == SOL_SOCKET && control.header.cmsg_type == SCM_RIGHTS)
		memcpy(ret_fds, control.bytes + CMSG_LEN(0), control.header.cmsg_len - CMSG_LEN(0));
	if ((size_t)received == size && !(message.msg_flags & MSG_TRUNC))
		return 0;

	for (size_t i = 0; i < PASSED_FDS_MAX; i++)
		closep(&ret_fds[i]);
	return received ? -EBADMSG : -EPIPE;
}
