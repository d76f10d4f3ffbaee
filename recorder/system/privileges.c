#include "recorder/system/privileges.h"

#include <grp.h>
#include <linux/bpf.h>
#include <linux/perf_event.h>
#include <pwd.h>
#include <sched.h>
#include <seccomp.h>
#include <sys/capability.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include "common/buffer.h"
#include "common/log.h"

#define NO_GROUP 65534

DEFINE_CLEANUP(cap_t, cap_free)
DEFINE_CLEANUP(scmp_filter_ctx, seccomp_release)

static const struct {
	cap_value_t value;
	const char *name;
} REQUIRED_CAPABILITIES[] = {
	{ CAP_BPF, "CAP_BPF" },		// creates slabs for unwind tables
	{ CAP_PERFMON, "CAP_PERFMON" }, // samples a CPU that comes online
	// Opening /proc/PID/map_files requires all three.
	{ CAP_SYS_PTRACE, "CAP_SYS_PTRACE" },
	{ CAP_DAC_READ_SEARCH, "CAP_DAC_READ_SEARCH" },
	{ CAP_CHECKPOINT_RESTORE, "CAP_CHECKPOINT_RESTORE" },
};

static bool has_capability(cap_t caps, cap_value_t value)
{
	cap_flag_value_t set;
	return caps && cap_get_flag(caps, value, CAP_EFFECTIVE, &set) == 0 && set == CAP_SET;
}

int privileges_check(void)
{
	_cleanup_(cap_freep) cap_t caps = cap_get_proc();
	_cleanup_(buffer_deinit) struct buffer missing = {};
	for (size_t i = 0; i < ARRAY_SIZE(REQUIRED_CAPABILITIES); i++)
		if (!has_capability(caps, REQUIRED_CAPABILITIES[i].value))
			buffer_printf(&missing, "%s%s", missing.size ? ", " : "",
				      REQUIRED_CAPABILITIES[i].name);
	if (!missing.size)
		return 0;

	log_error("missing capabilities required for recording: %s", (char *)missing.data);
	log_info(
		"run it with sudo; in a service, list them in AmbientCapabilities=; in a container, add them to its capabilities");
	return -EPERM;
}

int switch_to_user(uid_t user)
{
	const struct passwd *entry = getpwuid(user);
	gid_t group = entry ? entry->pw_gid : NO_GROUP;
	if ((entry ? initgroups(entry->pw_name, group) : setgroups(0, NULL)) < 0 ||
	    setresgid(group, group, group) < 0 || setresuid(user, user, user) < 0)
		return log_errno(-errno,
				 "cannot become user %u, which requires CAP_SETUID and CAP_SETGID",
				 user);
	return 0;
}

static int restrict_capabilities(const cap_value_t *values, int count)
{
	_cleanup_(cap_freep) cap_t requested = cap_init();
	if (!requested ||
	    (count && (cap_set_flag(requested, CAP_PERMITTED, count, values, CAP_SET) < 0 ||
		       cap_set_flag(requested, CAP_EFFECTIVE, count, values, CAP_SET) < 0)) ||
	    cap_set_proc(requested) < 0)
		return log_errno(-errno, "cannot drop capabilities");

	_cleanup_(cap_freep) cap_t actual = cap_get_proc();
	if (!actual || cap_compare(actual, requested) != 0)
		return log_errno(-EPERM, "dropped capabilities are still set");
	return 0;
}

int privileges_drop_all(void)
{
	return getuid() == 0 ? 0 : restrict_capabilities(NULL, 0);
}

static int allow_syscalls(scmp_filter_ctx filter, const char *const *syscalls, size_t count)
{
	int r = 0;
	for (size_t i = 0; i < count && r == 0; i++)
		r = seccomp_rule_add(filter, SCMP_ACT_ALLOW,
				     seccomp_syscall_resolve_name(syscalls[i]), 0);
	return r;
}

// Deliberately omitted: exec, socket creation, ptrace, signalling by PID, io_uring_setup, loading
// BPF programs, and credential changes.
static int allow_unconditional_syscalls(scmp_filter_ctx filter)
{
	// clang-format off
	static const char *const syscalls[] = {
		// Memory, threads and time
		"brk", "munmap", "mremap", "madvise", "futex", "rseq", "set_robust_list", "sched_yield",
		"rt_sigaction", "rt_sigprocmask", "rt_sigreturn", "restart_syscall", "getrandom",
		"getpid", "gettid", "exit", "exit_group", "clock_gettime", "clock_nanosleep",
		// Descriptors
		"read", "pread64", "write", "pwrite64", "lseek", "close", "fcntl", "fstat", "newfstatat",
		"statx", "poll", "ppoll", "pipe2", "memfd_create", "sendmsg", "shutdown",
		// Mapped files, and the spool
		"openat", "openat2", "getdents64", "fstatfs", "flock", "fchmod", "ftruncate", "fsync",
		"fdatasync", "renameat", "renameat2", "unlinkat", "io_uring_enter", "io_uring_register",
		"fadvise64",
		// CPU hotplug, and the child command
		"perf_event_open", "waitid", "pidfd_send_signal",
	};
	// clang-format on
	return allow_syscalls(filter, syscalls, ARRAY_SIZE(syscalls));
}

static int allow_conditional_syscalls(scmp_filter_ctx filter)
{
	const struct {
		int number;
		struct scmp_arg_cmp condition;
	} rules[] = {
		{ SCMP_SYS(bpf), SCMP_A0(SCMP_CMP_EQ, BPF_MAP_CREATE) },
		{ SCMP_SYS(bpf), SCMP_A0(SCMP_CMP_EQ, BPF_MAP_UPDATE_ELEM) },
		{ SCMP_SYS(bpf), SCMP_A0(SCMP_CMP_EQ, BPF_MAP_UPDATE_BATCH) },
		{ SCMP_SYS(bpf), SCMP_A0(SCMP_CMP_EQ, BPF_PROG_TEST_RUN) },
		{ SCMP_SYS(bpf), SCMP_A0(SCMP_CMP_EQ, BPF_RAW_TRACEPOINT_OPEN) },
		{ SCMP_SYS(clone), SCMP_A0(SCMP_CMP_MASKED_EQ, CLONE_THREAD, CLONE_THREAD) },
		{ SCMP_SYS(mmap), SCMP_A2(SCMP_CMP_MASKED_EQ, PROT_EXEC, 0) },
		{ SCMP_SYS(mprotect), SCMP_A2(SCMP_CMP_MASKED_EQ, PROT_EXEC, 0) },
		{ SCMP_SYS(ioctl), SCMP_A1(SCMP_CMP_EQ, PERF_EVENT_IOC_SET_BPF) },
		{ SCMP_SYS(ioctl), SCMP_A1(SCMP_CMP_EQ, PERF_EVENT_IOC_ENABLE) },
		{ SCMP_SYS(ioctl), SCMP_A1(SCMP_CMP_EQ, PERF_EVENT_IOC_PERIOD) },
	};
	// Seccomp cannot inspect clone3()'s flags. On ENOSYS, glibc falls back to clone().
	int r = seccomp_rule_add(filter, SCMP_ACT_ERRNO(ENOSYS), SCMP_SYS(clone3), 0);
	for (size_t i = 0; i < ARRAY_SIZE(rules) && r == 0; i++)
		r = seccomp_rule_add_array(filter, SCMP_ACT_ALLOW, rules[i].number, 1,
					   &rules[i].condition);
	return r;
}

static int install_seccomp_filter(const struct config *config)
{
	_cleanup_(seccomp_releasep) scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ERRNO(EPERM));
	int r = filter ? allow_unconditional_syscalls(filter) : -ENOMEM;
	if (r == 0 && config_uses_scans(config))
		r = seccomp_rule_add(filter, SCMP_ACT_ALLOW, SCMP_SYS(bpf), 1,
				     SCMP_A0(SCMP_CMP_EQ, BPF_ITER_CREATE));
	if (r == 0 && config->memory) // attaches the allocation program to new processes
		r = seccomp_rule_add(filter, SCMP_ACT_ALLOW, SCMP_SYS(bpf), 1,
				     SCMP_A0(SCMP_CMP_EQ, BPF_LINK_CREATE))
			    ?: seccomp_rule_add(filter, SCMP_ACT_ALLOW, SCMP_SYS(pidfd_open), 0);
	r = r ?: allow_conditional_syscalls(filter) ?: seccomp_load(filter);
	return r < 0 ? log_errno(r, "cannot install the seccomp filter") : 0;
}

static int drop_privileges(uid_t user, const cap_value_t *retained, int count)
{
	if (user != (uid_t)-1 &&
	    (prctl(PR_SET_KEEPCAPS, 1, 0, 0, 0) < 0 || switch_to_user(user) < 0))
		return -EPERM;
	// Otherwise another process of the same user could read the recorder's spool descriptors
	// and kernel addresses.
	if (prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) < 0)
		return log_errno(-errno, "cannot become non-dumpable");
	return restrict_capabilities(retained, count);
}

int privileges_confine(const struct config *config)
{
	_cleanup_(cap_freep) cap_t caps = cap_get_proc();
	cap_value_t retained[ARRAY_SIZE(REQUIRED_CAPABILITIES) + 1];
	int count = 0;
	for (size_t i = 0; i < ARRAY_SIZE(REQUIRED_CAPABILITIES); i++)
		retained[count++] = REQUIRED_CAPABILITIES[i].value;
	if (config->command && has_capability(caps, CAP_KILL))
		retained[count++] = CAP_KILL;
	return drop_privileges(config->user, retained, count) ?: install_seccomp_filter(config);
}

int privileges_confine_loader(const struct config *config)
{
	// The system calls that libbpf makes to load an object, including reading the kernel's BTF.
	static const char *const syscalls[] = {
		"bpf",	     "brk",	   "mmap",	   "mremap", "munmap",
		"madvise",   "getrandom",  "sysinfo",	   "uname",  "access",
		"faccessat", "faccessat2", "openat",	   "fstat",  "newfstatat",
		"lseek",     "read",	   "write",	   "dup",    "dup3",
		"fcntl",     "close",	   "memfd_create", "getpid", "exit_group",
	};
	// clang-format on
	int r = drop_privileges(config->user, (cap_value_t[]){ CAP_BPF, CAP_PERFMON }, 2);
	if (r < 0)
		return r;
	_cleanup_(seccomp_releasep) scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ERRNO(EPERM));
	r = filter ? allow_syscalls(filter, syscalls, ARRAY_SIZE(syscalls)) ?: seccomp_load(filter)
		   : -ENOMEM;
	return r < 0 ? log_errno(r, "cannot install the seccomp filter") : 0;
}
