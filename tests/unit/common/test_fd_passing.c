#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "common/fd_passing.h"
#include "tests/unit/unit.h"

static int sender_fd, receiver_fd;
static int file_fds[PASSED_FDS_MAX];

static int open_descriptors(void **state)
{
	int fds[2];
	assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, fds), 0);
	sender_fd = fds[0];
	receiver_fd = fds[1];
	for (size_t i = 0; i < PASSED_FDS_MAX; i++)
		file_fds[i] = memfd_create("file", 0);
	return 0;
}

static int close_descriptors(void **state)
{
	closep(&sender_fd);
	closep(&receiver_fd);
	for (size_t i = 0; i < PASSED_FDS_MAX; i++)
		closep(&file_fds[i]);
	return 0;
}

static ino_t get_inode(int fd)
{
	struct stat st;
	assert_int_equal(fstat(fd, &st), 0);
	return st.st_ino;
}

static int get_lowest_unused_fd(void)
{
	_cleanup_close_ int fd = dup(file_fds[0]);
	return fd;
}

// Checks that `fds` holds the first `count` of `file_fds` and then -1, and closes them.
static void check_and_close_received(int fds[static PASSED_FDS_MAX], size_t count)
{
	for (size_t i = 0; i < count; i++) {
		assert_int_equal(get_inode(fds[i]), get_inode(file_fds[i]));
		assert_int_equal(fcntl(fds[i], F_GETFD), FD_CLOEXEC);
		close(fds[i]);
	}
	for (size_t i = count; i < PASSED_FDS_MAX; i++)
		assert_int_equal(fds[i], -1);
}

static void test_descriptors_arrive_in_order_with_cloexec(void **state)
{
	for (size_t count = 0; count <= PASSED_FDS_MAX; count++) {
		char text[6] = {};
		int fds[PASSED_FDS_MAX] = {};
		assert_int_equal(send_with_fds(sender_fd, "hello", 6, file_fds, count), 0);
		assert_int_equal(receive_with_fds(receiver_fd, text, sizeof(text), fds), 0);
		assert_string_equal(text, "hello");
		check_and_close_received(fds, count);
	}
}

static void test_wrong_message_size_fails_without_leaking_descriptors(void **state)
{
	int unused_fd = get_lowest_unused_fd();
	for (size_t size = 3; size <= 5; size += 2) {
		char bytes[4];
		int fds[PASSED_FDS_MAX];
		assert_int_equal(send_with_fds(sender_fd, "hello", size, file_fds, 2), 0);
		assert_int_equal(receive_with_fds(receiver_fd, bytes, sizeof(bytes), fds),
				 -EBADMSG);
		check_and_close_received(fds, 0);
		assert_int_equal(get_lowest_unused_fd(), unused_fd);
	}
}

static void test_closed_peer_returns_epipe(void **state)
{
	char byte;
	int fds[PASSED_FDS_MAX];
	closep(&sender_fd);
	assert_int_equal(receive_with_fds(receiver_fd, &byte, 1, fds), -EPIPE);
	check_and_close_received(fds, 0);
	assert_int_equal(send_with_fds(receiver_fd, "x", 1, file_fds, 1), -EPIPE);
}

// Only a stream socket raises SIGPIPE, which would terminate this process.
static void test_send_does_not_raise_sigpipe(void **state)
{
	int fds[2];
	assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, fds), 0);
	close(fds[1]);
	assert_int_equal(send_with_fds(fds[0], "x", 1, file_fds, 1), -EPIPE);
	close(fds[0]);
}

static void test_system_call_errors_are_returned(void **state)
{
	char byte;
	int fds[PASSED_FDS_MAX] = {};
	assert_int_equal(send_with_fds(sender_fd, "x", 1, (int[]){ -1 }, 1), -EBADF);
	assert_int_equal(receive_with_fds(file_fds[0], &byte, 1, fds), -ENOTSOCK);
	check_and_close_received(fds, 0);
}

static void test_descriptor_limit_drops_the_excess_descriptors(void **state)
{
	char byte;
	int fds[PASSED_FDS_MAX];
	struct rlimit original;
	assert_int_equal(getrlimit(RLIMIT_NOFILE, &original), 0);
	assert_int_equal(send_with_fds(sender_fd, "x", 1, file_fds, PASSED_FDS_MAX), 0);

	struct rlimit one_more = { get_lowest_unused_fd() + 1, original.rlim_max };
	assert_int_equal(setrlimit(RLIMIT_NOFILE, &one_more), 0);
	int r = receive_with_fds(receiver_fd, &byte, 1, fds);
	assert_int_equal(setrlimit(RLIMIT_NOFILE, &original), 0);
	assert_int_equal(r, 0);
	check_and_close_received(fds, 1);
}

#define SOCKET_TEST(function) \
	cmocka_unit_test_setup_teardown(function, open_descriptors, close_descriptors)

int main(void)
{
	const struct CMUnitTest tests[] = {
		SOCKET_TEST(test_descriptors_arrive_in_order_with_cloexec),
		SOCKET_TEST(test_wrong_message_size_fails_without_leaking_descriptors),
		SOCKET_TEST(test_closed_peer_returns_epipe),
		SOCKET_TEST(test_send_does_not_raise_sigpipe),
		SOCKET_TEST(test_system_call_errors_are_returned),
		SOCKET_TEST(test_descriptor_limit_drops_the_excess_descriptors),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
