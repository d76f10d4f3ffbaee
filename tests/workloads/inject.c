// inject TID [FILTERS]: makes another process execute system calls, to test its sandbox.
//
// It prints "attached", runs the target until that has FILTERS seccomp filters, and prints "held".
// Each input line is then a system call number and its arguments; the response is the result or a
// negative errno. A non-numeric argument is passed as a pointer to that string. At the end of the
// input the target resumes.
#include <err.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#define TEXT_MAX 512
#define SYSCALL_BYTES 2

static pid_t target;

static void request(long what, unsigned long data)
{
	if (syscall(SYS_ptrace, what, target, 0, data) < 0)
		err(1, "ptrace %ld", what);
}

static int wait_for_stop(void)
{
	int status;
	if (waitpid(target, &status, __WALL) < 0 || !WIFSTOPPED(status))
		errx(1, "the target has gone");
	return WSTOPSIG(status);
}

// Runs to the next entry to a call, which comes before seccomp, or to the next exit from one.
static void step(void)
{
	int signal = 0;
	do
		request(PTRACE_SYSCALL, signal);
	while ((signal = wait_for_stop()) != (SIGTRAP | 0x80));
}

static int open_proc_file(const char *name, int flags)
{
	char path[64];
	snprintf(path, sizeof(path), "/proc/%d/%s", target, name);
	return open(path, flags);
}

static long get_seccomp_filter_count(void)
{
	char status[8192] = {};
	int fd = open_proc_file("status", O_RDONLY);
	if (read(fd, status, sizeof(status) - 1) <= 0)
		err(1, "status");
	close(fd);
	return strtol(strstr(status, "Seccomp_filters:") + strlen("Seccomp_filters:"), NULL, 10);
}

static unsigned long long argument(const char *text, unsigned long long free_address)
{
	char *end;
	long long number = text ? strtoll(text, &end, 0) : 0;
	if (!text || !*end)
		return number;
	int fd = open_proc_file("mem", O_WRONLY);
	if (pwrite(fd, text, strlen(text) + 1, (off_t)free_address) < 0)
		err(1, "mem");
	close(fd);
	return free_address;
}

// Replaces the system call that the target is entering, then returns the target to that entry.
static void inject_system_call(char *line)
{
	struct user_regs_struct saved, r;
	request(PTRACE_GETREGS, (unsigned long)&saved);
	r = saved;
	unsigned long long *slots[] = { &r.orig_rax, &r.rdi, &r.rsi, &r.rdx, &r.r10, &r.r8, &r.r9 };
	for (unsigned long long i = 0; i < 7; i++)
		*slots[i] =
			argument(strtok(i ? NULL : line, " \n"), saved.rsp - (i + 1) * TEXT_MAX);
	request(PTRACE_SETREGS, (unsigned long)&r);
	step();
	request(PTRACE_GETREGS, (unsigned long)&r);
	printf("%lld\n", (long long)r.rax);

	saved.rip -= SYSCALL_BYTES;
	saved.rax = saved.orig_rax;
	request(PTRACE_SETREGS, (unsigned long)&saved);
	step();
}

int main(int argc, char **argv)
{
	setvbuf(stdout, NULL, _IOLBF, 0);
	target = (pid_t)strtol(argv[1], NULL, 10);
	request(PTRACE_SEIZE, PTRACE_O_TRACESYSGOOD);
	request(PTRACE_INTERRUPT, 0);
	wait_for_stop();
	puts("attached");

	for (step(); argc > 2 && get_seccomp_filter_count() < strtol(argv[2], NULL, 10); step())
		step();
	puts("held");
	for (char line[TEXT_MAX]; fgets(line, sizeof(line), stdin);)
		inject_system_call(line);
	request(PTRACE_DETACH, 0);
	return 0;
}
