#include "recorder/examiner/sandbox.h"

#include <grp.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <seccomp.h>
#include <signal.h>
#include <sys/capability.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>

#include "recorder/ipc/examiner_protocol.h"

#define NOBODY 65534
#define MEMORY_MAX (2 * GIB)

// Compiled once in the parent, because compiling takes longer than a small job.
static struct sock_filter instructions[128];
static struct sock_fprog filter = { .filter = instructions };

// Interposes on the C library's fstat(), which libelf's elf_update() calls. glibc 2.36
// implements it with newfstatat(fd, "", AT_EMPTY_PATH). seccomp cannot check that the path is
// empty, so allowing that system call would expose the metadata of every file.
// libelf imports `fstat` or `fstat64`, depending on its _FILE_OFFSET_BITS, so both are defined.
int sandbox_fstat(int fd, struct stat *ret) __asm__("fstat");
int sandbox_fstat64(int fd, struct stat *ret) __asm__("fstat64") __attribute__((alias("fstat")));

int sandbox_fstat(int fd, struct stat *ret)
{
	return syscall(SYS_fstat, fd, ret);
}

// close() is omitted, so that the end of a job's reply proves that its process has exited.
static int allow_syscalls(scmp_filter_ctx context)
{
	static const int allowed[] = {
		SCMP_SYS(read),	     SCMP_SYS(pread64),	   SCMP_SYS(write),  SCMP_SYS(lseek),
		SCMP_SYS(fadvise64), SCMP_SYS(brk),	   SCMP_SYS(munmap), SCMP_SYS(mremap),
		SCMP_SYS(madvise),   SCMP_SYS(exit_group), SCMP_SYS(fstat),  SCMP_SYS(ftruncate),
		SCMP_SYS(pwrite64), // for elf_update()
	};
	int r = 0;
	for (size_t i = 0; i < ARRAY_SIZE(allowed) && r == 0; i++)
		r = seccomp_rule_add(context, SCMP_ACT_ALLOW, allowed[i], 0);
	return r
		       ?: seccomp_rule_add(
				  context, SCMP_ACT_ALLOW, SCMP_SYS(mmap), 2,
				  SCMP_A2(SCMP_CMP_MASKED_EQ, PROT_EXEC, 0),
				  SCMP_A3(SCMP_CMP_MASKED_EQ, MAP_ANONYMOUS, MAP_ANONYMOUS));
}

static int compile_filter(void)
{
	_cleanup_close_ int fd = memfd_create("filter", 0);
	if (fd < 0)
		return -errno;
	scmp_filter_ctx context = seccomp_init(SCMP_ACT_ERRNO(EPERM));
	if (!context)
		return -ENOMEM;
	// For each job, the kernel runs the filter on every system call number. A binary tree is
	// faster than the default list.
	int r = seccomp_attr_set(context, SCMP_FLTATR_CTL_OPTIMIZE, 2) ?: allow_syscalls(context);
	r = r ?: seccomp_export_bpf(context, fd);
	seccomp_release(context);
	if (r < 0)
		return r;

	ssize_t size = pread(fd, instructions, sizeof(instructions), 0);
	assert(size > 0 && size < (ssize_t)sizeof(instructions));
	filter.len = size / sizeof(instructions[0]);
	return 0;
}

static int drop_root(void)
{
	if (getuid() != 0 && geteuid() != 0)
		return 0;
	if (setgroups(0, NULL) < 0 || setresgid(NOBODY, NOBODY, NOBODY) < 0 ||
	    setresuid(NOBODY, NOBODY, NOBODY) < 0)
		return -errno;
	return 0;
}

int sandbox_prepare(void)
{
	int r = drop_root();
	if (r < 0)
		return r;

	// Clearing the permitted set also clears the ambient set.
	cap_t empty_set = cap_init();
	r = empty_set && cap_set_proc(empty_set) == 0 ? 0 : -errno;
	cap_free(empty_set);
	if (r < 0)
		return r;
	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 || prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) < 0)
		return -errno;
	return compile_filter();
}

static int lower_limit(int resource, uint64_t value)
{
	struct rlimit limit;
	if (getrlimit(resource, &limit) < 0)
		return -errno;
	limit.rlim_cur = limit.rlim_max = MIN(limit.rlim_max, value);
	return setrlimit(resource, &limit) < 0 ? -errno : 0;
}

// SIGKILL also terminates a process that is stopped, or blocked on a hung file system.
static int set_deadline(void)
{
	struct sigevent event = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL };
	struct itimerspec deadline = { .it_value.tv_sec = JOB_SECONDS_MAX };
	timer_t timer;
	if (timer_create(CLOCK_MONOTONIC, &event, &timer) < 0 ||
	    timer_settime(timer, 0, &deadline, NULL) < 0)
		return -errno;
	return 0;
}

int sandbox_enter(uint64_t output_limit)
{
	int r = lower_limit(RLIMIT_AS, MEMORY_MAX) ?: lower_limit(RLIMIT_FSIZE, output_limit) ?:
								 set_deadline();
	if (r < 0)
		return r;
	return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter, 0, 0) < 0 ? -errno : 0;
}
