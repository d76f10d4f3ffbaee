// bobbin-examine: parses the files that profiled programs control, so that the recorder never does.
//
// The recorder starts it once. It drops all privileges and then acts as a fork server. Each child
// is forked in advance and serves one request, so a job starts at once in a fresh process, and the
// parent never holds a descriptor on a file system that might hang.
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "common/fd_passing.h"
#include "common/io.h"
#include "common/log.h"
#include "recorder/examiner/jobs.h"
#include "recorder/examiner/sandbox.h"

#define BUNDLE_NICENESS 8

static_assert(JOB_FDS <= PASSED_FDS_MAX, "one message carries all descriptors of a job");

// Fills `ret_fds` by enum job_fd, with -1 for a descriptor that did not arrive.
// -EPIPE: the recorder has exited.
static int receive_request(struct job_request *ret, int ret_fds[static JOB_FDS])
{
	int received_fds[PASSED_FDS_MAX];
	int r = receive_with_fds(STDIN_FILENO, ret, sizeof(*ret), received_fds);
	if (r < 0)
		return r;
	for (int i = 0, next = 0; i < JOB_FDS; i++)
		ret_fds[i] = ret->fds_sent & 1u << i ? received_fds[next++] : -1;
	return 0;
}

// Closing `parent_pipe_fd` makes the parent fork the next child. Writing a byte to it makes the
// parent exit.
static _Noreturn void serve_request(int parent_pipe_fd)
{
	struct job_request request;
	int fds[JOB_FDS];
	if (receive_request(&request, fds) < 0)
		_exit(write_all(parent_pipe_fd, "", 1) < 0);
	close(STDIN_FILENO);
	close(STDERR_FILENO);
	close(parent_pipe_fd);

	// Stacks are truncated until their unwind table is loaded, so bundle jobs run at a lower
	// priority.
	if (request.kind == JOB_HASH || request.kind == JOB_BUNDLE || request.kind == JOB_KALLSYMS)
		setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + BUNDLE_NICENESS);
	int r = sandbox_enter(request.output_limit);
	_exit(job_run(&request, fds, r) < 0);
}

static void reap_children(int signal)
{
	int saved_errno = errno;
	while (waitpid(-1, NULL, WNOHANG) > 0)
		;
	errno = saved_errno;
}

int main(int argc, char **argv)
{
	int socket_type;
	if (getsockopt(STDIN_FILENO, SOL_SOCKET, SO_TYPE, &socket_type,
		       &(socklen_t){ sizeof(socket_type) }) < 0) {
		log_error("bobbin-examine is run by 'bobbin record', not by hand");
		return EXIT_USAGE;
	}
	int r = sandbox_prepare();
	if (r < 0) {
		log_errno(
			r,
			"the examiner cannot drop its privileges; a recorder that runs as root "
			"needs CAP_SETUID and CAP_SETGID for that, or else run it as another user");
		return EXAMINER_UNCONFINED;
	}
	sigaction(SIGCHLD,
		  &(struct sigaction){ .sa_handler = reap_children, .sa_flags = SA_RESTART }, NULL);
	if (write_all(STDIN_FILENO, "", 1) < 0) // ready
		return EXIT_FAILURE;

	for (char exit_request;;) {
		int pipe_fds[2];
		if (pipe(pipe_fds) < 0)
			return EXIT_FAILURE;
		pid_t child = fork();
		if (child == 0) {
			close(pipe_fds[0]);
			serve_request(pipe_fds[1]);
		}
		close(pipe_fds[1]);
		if (child < 0)
			sleep(1); // the process limit was reached; retry once jobs have exited
		if (read_exact(pipe_fds[0], 1, &exit_request) == 0)
			break;
		close(pipe_fds[0]);
	}

	// Reap all children, so that their CPU time is accounted to the recorder.
	close(STDERR_FILENO);
	while (wait(NULL) > 0)
		;
	return EXIT_SUCCESS;
}
