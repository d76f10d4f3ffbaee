#include "recorder/system/child_command.h"

#include <fcntl.h>
#include <poll.h>
#include <pwd.h>
#include <sys/wait.h>

#include "common/io.h"
#include "common/log.h"
#include "recorder/system/command_files.h"
#include "recorder/system/privileges.h"
#include "recorder/system/syscalls.h"

#define EXIT_CANNOT_RUN 126
#define EXIT_NOT_FOUND 127
#define LISTING_BYTES_MAX MIB

static _Noreturn void exit_with_exec_error(const char *name, int error)
{
	log_errno(error, "cannot run '%s'", name);
	_exit(error == -ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN);
}

static _Noreturn void run_child(char **argv, uid_t user, int paths_fd, int gate_fd)
{
	if ((user != (uid_t)-1 && switch_to_user(user) < 0) || privileges_drop_all() < 0)
		_exit(EXIT_CANNOT_RUN);
	const struct passwd *entry = user != (uid_t)-1 ? getpwuid(user) : NULL;
	if (entry) {
		setenv("HOME", entry->pw_dir, true);
		setenv("USER", entry->pw_name, true);
		setenv("LOGNAME", entry->pw_name, true);
	}
	char path[PATH_MAX];
	if (!command_search_path(argv[0], path)) {
		close(gate_fd); // before `paths_fd`, for child_command_has_failed()
		exit_with_exec_error(argv[0], access(path, F_OK) < 0 ? -errno : -EACCES);
	}
	command_files_send(argv, paths_fd);
	close(paths_fd);

	char release_byte;
	if (read_exact(gate_fd, 1, &release_byte) < 0)
		_exit(EXIT_FAILURE);
	execvp(argv[0], argv);
	exit_with_exec_error(argv[0], -errno);
}

int child_command_fork(char **argv, uid_t user, struct child_command *ret)
{
	int file_paths[2], gate[2];
	if (pipe2(file_paths, O_CLOEXEC) < 0 || pipe2(gate, O_CLOEXEC) < 0)
		return log_errno(-errno, "cannot create a pipe");
	pid_t pid = fork();
	if (pid == 0) {
		close(file_paths[0]);
		close(gate[1]);
		run_child(argv, user, file_paths[1], gate[0]);
	}

	*ret = (struct child_command){ pid < 0 ? -1 : sys_pidfd_open(pid), gate[1], .pid = pid };
	int r = ret->pidfd < 0 ? log_errno(-errno, "cannot start '%s'", argv[0]) : 0;
	close(file_paths[1]);
	close(gate[0]);
	read_to_end(file_paths[0], LISTING_BYTES_MAX, &ret->file_paths);
	close(file_paths[0]);
	return r;
}

bool child_command_has_failed(const struct child_command *command)
{
	struct pollfd gate = { command->gate_fd };
	return poll(&gate, 1, 0) > 0; // POLLERR: the pipe has no reader
}

void child_command_release(struct child_command *command)
{
	if (command->gate_fd >= 0)
		write_all(command->gate_fd, "", 1);
	closep(&command->gate_fd);
	buffer_deinit(&command->file_paths);
}

int child_command_wait(struct child_command *command)
{
	siginfo_t info;
	if (TEMP_FAILURE_RETRY(waitid(P_PIDFD, command->pidfd, &info, WEXITED)) < 0)
		return EXIT_FAILURE;
	return info.si_code == CLD_EXITED ? info.si_status : 128 + info.si_status;
}
