#include "recorder/consumer/wait_labels.h"

#include <inttypes.h>
#include <seccomp.h>
#include <sys/stat.h>

// System calls from Linux 5.1 on have one number on all architectures. The headers may be older.
#define NUMBER_EPOLL_PWAIT2 441
#define NUMBER_FUTEX_WAITV 449
#define NUMBER_FUTEX_WAIT 455

// Returns the reason that follows from the system call alone, or NULL. SCMP_SYS() is a distinct
// negative number for a call that this architecture lacks.
static const char *classify_system_call(int number)
{
	switch (number) {
	case SCMP_SYS(futex):
	case NUMBER_FUTEX_WAITV:
	case NUMBER_FUTEX_WAIT:
		return "futex";
	case SCMP_SYS(flock):
	case SCMP_SYS(fcntl):
		return "file_lock";
	case SCMP_SYS(poll):
	case SCMP_SYS(ppoll):
	case SCMP_SYS(select):
	case SCMP_SYS(pselect6):
	case SCMP_SYS(epoll_wait):
	case SCMP_SYS(epoll_pwait):
	case NUMBER_EPOLL_PWAIT2:
	case SCMP_SYS(io_uring_enter):
		return "poll";
	case SCMP_SYS(nanosleep):
	case SCMP_SYS(clock_nanosleep):
		return "sleep";
	case SCMP_SYS(pause):
	case SCMP_SYS(rt_sigsuspend):
	case SCMP_SYS(rt_sigtimedwait):
		return "signal";
	case SCMP_SYS(wait4):
	case SCMP_SYS(waitid):
	case SCMP_SYS(vfork):
		return "child";
	case SCMP_SYS(accept):
	case SCMP_SYS(accept4):
	case SCMP_SYS(connect):
	case SCMP_SYS(recvfrom):
	case SCMP_SYS(recvmsg):
	case SCMP_SYS(recvmmsg):
	case SCMP_SYS(sendto):
	case SCMP_SYS(sendmsg):
	case SCMP_SYS(sendmmsg):
		return "network";
	case SCMP_SYS(fsync):
	case SCMP_SYS(fdatasync):
	case SCMP_SYS(sync):
	case SCMP_SYS(syncfs):
	case SCMP_SYS(sync_file_range):
	case SCMP_SYS(msync):
	case SCMP_SYS(fallocate):
	case SCMP_SYS(getdents64):
	case SCMP_SYS(io_getevents):
	case SCMP_SYS(io_pgetevents):
		return "disk";
	default:
		return NULL;
	}
}

// Returns whether the system call transfers data through the descriptor in its first argument.
static bool is_transfer(int number)
{
	switch (number) {
	case SCMP_SYS(read):
	case SCMP_SYS(readv):
	case SCMP_SYS(pread64):
	case SCMP_SYS(preadv):
	case SCMP_SYS(preadv2):
	case SCMP_SYS(write):
	case SCMP_SYS(writev):
	case SCMP_SYS(pwrite64):
	case SCMP_SYS(pwritev):
	case SCMP_SYS(pwritev2):
	case SCMP_SYS(sendfile):
	case SCMP_SYS(splice):
	case SCMP_SYS(tee):
	case SCMP_SYS(vmsplice):
	case SCMP_SYS(copy_file_range):
		return true;
	default:
		return false;
	}
}

static const char *classify_file(uint8_t file_type)
{
	mode_t mode = file_type << 12;
	if (S_ISSOCK(mode))
		return "network";
	if (S_ISFIFO(mode))
		return "pipe";
	if (S_ISREG(mode) || S_ISBLK(mode))
		return "disk";
	// An eventfd, a timerfd, a signalfd and an inotify instance have no file type.
	return file_type ? "other" : "poll";
}

static const char *classify_blocked_wait(const struct wait_details *details, bool is_foreign_abi)
{
	if (details->flags & WAIT_STOPPED)
		return "stopped";
	if (details->flags & WAIT_MEMORY_STALL)
		return "memory_pressure";
	if (details->system_call == WAIT_NO_SYSTEM_CALL)
		return "page_fault";
	int number = is_foreign_abi ? WAIT_UNKNOWN_SYSTEM_CALL : details->system_call;
	// io_uring accounts any wait for a completion as iowait.
	if (details->flags & WAIT_IO && number != SCMP_SYS(io_uring_enter))
		return "disk";
	return is_transfer(number) ? classify_file(details->file_type)
				   : classify_system_call(number) ?: "other";
}

size_t wait_labels_build(const struct sample_record *record, const struct wait_details *details,
			 char lock_id_buffer[static LOCK_ID_DIGITS + 1], struct segment_label *ret)
{
	bool is_blocked = record->detail == OFF_CPU_BLOCKED;
	const char *reason =
		is_blocked
			? classify_blocked_wait(details, record->truncated == TRUNCATED_FOREIGN_ABI)
			: "cpu";
	size_t count = 0;
	ret[count++] =
		(struct segment_label){ "thread.state", is_blocked ? "blocked" : "runnable" };
	ret[count++] = (struct segment_label){ LABEL_WAIT_REASON, reason };

	bool has_lock = streq(reason, "file_lock") ||
			(streq(reason, "futex") && details->system_call != NUMBER_FUTEX_WAITV);
	if (has_lock && details->object_id) {
		// The hash is truncated, because all of it could be inverted.
		snprintf(lock_id_buffer, LOCK_ID_DIGITS + 1, "%0*" PRIx64, LOCK_ID_DIGITS,
			 (uint64_t)details->object_id >> (64 - 4 * LOCK_ID_DIGITS));
		ret[count++] = (struct segment_label){ LABEL_WAIT_LOCK, lock_id_buffer };
	}
	return count;
}
