#include "recorder/ipc/examiner_client.h"

#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "common/fd_passing.h"
#include "common/io.h"
#include "common/log.h"
#include "recorder/system/syscalls.h"

#define CONCURRENT_TABLE_JOBS 8
#define CONCURRENT_BUNDLE_JOBS 4
#define PERMIT_LIFETIME_NS ((JOB_SECONDS_MAX + 5) * NS_PER_S)

// Starts the examiner in a new session, so that Ctrl-C does not kill it before the recorder's last
// jobs finish.
static int spawn_examiner(const char *path, int socket_fd, pid_t *ret)
{
	posix_spawn_file_actions_t actions;
	posix_spawnattr_t attributes;
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, socket_fd, STDIN_FILENO);
	posix_spawn_file_actions_addclose(&actions, STDOUT_FILENO);
	posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);
	posix_spawn_file_actions_addchdir_np(&actions, "/");
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);

	int r = -posix_spawn(ret, path, &actions, &attributes, (char *[]){ "bobbin-examine", NULL },
			     (char *[]){ "LD_BIND_NOW=1", NULL }); // bind once, not in each job
	posix_spawn_file_actions_destroy(&actions);
	posix_spawnattr_destroy(&attributes);
	return r;
}

int examiner_client_start(struct examiner_client *client)
{
	job_queue_init(&client->table_queue, CONCURRENT_TABLE_JOBS, PERMIT_LIFETIME_NS);
	job_queue_init(&client->bundle_queue, CONCURRENT_BUNDLE_JOBS, PERMIT_LIFETIME_NS);
	_cleanup_free_ char *path = NULL;
	int fds[2], r = sibling_program_path("bobbin-examine", &path);
	if (r < 0 || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, fds) < 0)
		return log_errno(r ?: -errno, "cannot start bobbin-examine");

	pid_t pid;
	client->socket_fd = fds[0];
	r = spawn_examiner(path, fds[1], &pid);
	close(fds[1]);
	if (r < 0)
		return log_errno(r, "cannot run %s, which is installed with the recorder", path);
	client->pidfd = sys_pidfd_open(pid);

	char ready;
	if (client->pidfd < 0 || read_exact(client->socket_fd, 1, &ready) < 0)
		return log_errno(-ECHILD, "%s did not start", path);
	return 0;
}

void examiner_client_stop(struct examiner_client *client, bool wait)
{
	siginfo_t info;
	shutdown(client->socket_fd, SHUT_RDWR);
	if (wait)
		waitid(P_PIDFD, client->pidfd, &info, WEXITED);
}

static int send_job(int socket_fd, const struct job *job, int reply_fd)
{
	_Static_assert(JOB_FDS <= PASSED_FDS_MAX, "one message carries all descriptors of a job");
	const int job_fds[JOB_FDS] = { reply_fd, job->input_fd, job->output_fd, job->extra_fd };
	struct job_request request = job->request;
	int sent_fds[JOB_FDS];
	size_t fd_count = 0;
	for (int i = 0; i < JOB_FDS; i++) {
		if (job_fds[i] <= 0)
			continue;
		request.fds_sent |= 1u << i;
		sent_fds[fd_count++] = job_fds[i];
	}
	return send_with_fds(socket_fd, &request, sizeof(request), sent_fds, fd_count);
}

static void acquire_permit(struct examiner_client *client, const struct job *job,
			   struct job_permit *ret)
{
	// A description yields the build ID, which must not wait for bundles.
	enum job_kind kind = job->request.kind;
	bool is_urgent = kind == JOB_TABLE || kind == JOB_JIT_SYMBOLS || kind == JOB_DESCRIBE ||
			 kind == JOB_ALLOCATION_SITES;
	struct statx input = {};
	statx(job->input_fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, 0, &input);
	job_queue_acquire(is_urgent ? &client->table_queue : &client->bundle_queue,
			  (uint64_t)input.stx_dev_major << 32 | input.stx_dev_minor, ret);
}

int examiner_client_submit(struct examiner_client *client, const struct job *job,
			   struct job_response *ret)
{
	int fds[2];
	acquire_permit(client, job, &ret->permit);
	if (pipe2(fds, O_CLOEXEC) < 0)
		return -errno;
	ret->fd = fds[0];
	int r = send_job(client->socket_fd, job, fds[1]);
	close(fds[1]);

	int32_t status;
	r = r ?: job_response_read(ret, sizeof(status), &status);
	return r ?: status > 0 || status < -4095 ? -ECHILD : status;
}

int job_response_read(const struct job_response *response, size_t size, void *ret)
{
	if (read_exact(response->fd, size, ret) < 0)
		return -ECHILD;
	struct buffer *copy = response->copy;
	if (copy && copy->size + size > response->copy_limit)
		copy->failed = true;
	else if (copy)
		buffer_append(copy, ret, size);
	return 0;
}

void job_response_deinit(struct job_response *response)
{
	closep(&response->fd);
	job_permit_release(&response->permit);
}

int examiner_client_run(struct examiner_client *client, const struct job *job, size_t size,
			void *ret)
{
	_cleanup_(job_response_deinit) struct job_response response = JOB_RESPONSE_NONE;
	return examiner_client_submit(client, job, &response)
		       ?: job_response_read(&response, size, ret);
}
