#include "recorder/sampler/target_uprobes.h"

#include <bpf/libbpf.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/perf_event.h>
#include <sys/mount.h>
#include <sys/syscall.h>

#include "common/clock.h"
#include "common/io.h"

#define NAME_PREFIX "bobbin/p"
#define NAME_FORMAT NAME_PREFIX "%" PRIu64 "_%zu" // the creation time, and the probe's index
#define STALE_AGE_NS (60 * NS_PER_S) // a younger definition may be about to be attached
#define DEFINITIONS_BYTES_MAX (16 * MIB)

// Fails with EBUSY, as intended, if the uprobe has a perf event.
static void delete_definition(const struct target_uprobes *u, uint64_t created_boot_ns,
			      size_t index)
{
	dprintf(u->definitions_fd, "-:" NAME_FORMAT "\n", created_boot_ns, index);
}

static void delete_stale_definitions(const struct target_uprobes *u)
{
	_cleanup_(buffer_deinit) struct buffer text = {};
	if (read_file_at(u->tracefs_fd, "uprobe_events", DEFINITIONS_BYTES_MAX, &text) < 0)
		return;
	for (char *next = (char *)text.data; (next = strstr(next, "p:" NAME_PREFIX));) {
		uint64_t created_boot_ns = strtoull(next + strlen("p:" NAME_PREFIX), &next, 10);
		if (*next == '_' && created_boot_ns + STALE_AGE_NS < u->created_boot_ns)
			delete_definition(u, created_boot_ns, strtoul(next + 1, NULL, 10));
	}
}

// glibc has wrappers for these system calls only from 2.36 on.
static int mount_tracefs(void)
{
	_cleanup_close_ int context_fd = (int)syscall(SYS_fsopen, "tracefs", FSOPEN_CLOEXEC);
	if (context_fd < 0 ||
	    syscall(SYS_fsconfig, context_fd, FSCONFIG_CMD_CREATE, NULL, NULL, 0) < 0)
		return -errno;
	int fd = (int)syscall(SYS_fsmount, context_fd, FSMOUNT_CLOEXEC, 0);
	return fd < 0 ? -errno : fd;
}

int target_uprobes_init(struct target_uprobes *u, const struct bpf_program *program)
{
	_cleanup_close_ int tracefs_fd = mount_tracefs();
	if (tracefs_fd < 0)
		return tracefs_fd;
	// O_TRUNC would delete the definitions of all other tools.
	int fd = openat(tracefs_fd, "uprobe_events", O_WRONLY | O_APPEND | O_CLOEXEC);
	if (fd < 0)
		return -errno;
	*u = (struct target_uprobes){ program, take_fd(&tracefs_fd), fd, clock_ns(CLOCK_BOOTTIME) };
	delete_stale_definitions(u);
	return 0;
}

int target_uprobes_define(struct target_uprobes *u, size_t index, const char *path,
			  uint64_t file_off, uint64_t semaphore_off)
{
	if (dprintf(u->definitions_fd, "p:" NAME_FORMAT " %s:0x%" PRIx64 "(0x%" PRIx64 ")\n",
		    u->created_boot_ns, index, path, file_off, semaphore_off) < 0)
		return errno == EEXIST ? 0 : -errno; // two symbols can share one site

	char id_path[80];
	_cleanup_(buffer_deinit) struct buffer id = {};
	snprintf(id_path, sizeof(id_path), "events/" NAME_FORMAT "/id", u->created_boot_ns, index);
	int r = read_file_at(u->tracefs_fd, id_path, 32, &id);
	if (r < 0)
		delete_definition(u, u->created_boot_ns, index);
	else
		u->event_ids[index] = strtoull((char *)id.data, NULL, 10);
	return r;
}

// The event stays disabled, and still selects its task for the breakpoints.
//
// At a context switch, the kernel may swap the inherited events of two tasks. The uprobe filter
// reads an event's original task, so the exit of one task would then remove the breakpoints of the
// other. PERF_SAMPLE_READ prevents the swap (nr_no_switch_fast in kernel/events/core.c).
static int open_event(uint64_t event_id, pid_t tid, bool inherit)
{
	struct perf_event_attr attributes = {
		.size = sizeof(attributes),
		.type = PERF_TYPE_TRACEPOINT,
		.config = event_id,
		.sample_type = PERF_SAMPLE_READ | PERF_SAMPLE_TID,
		.disabled = true,
		.inherit = inherit,
	};
	int fd = syscall(SYS_perf_event_open, &attributes, tid, -1, -1, PERF_FLAG_FD_CLOEXEC);
	return fd < 0 ? -errno : fd;
}

// The program runs for all events of the uprobe. Its own event is not inherited, because freeing a
// copy would detach it.
static int attach_program(struct target_uprobes *u, size_t index, pid_t tid)
{
	_cleanup_close_ int fd = open_event(u->event_ids[index], tid, false);
	if (fd < 0)
		return fd;
	LIBBPF_OPTS(bpf_perf_event_opts, options, .bpf_cookie = index);
	u->links[index] = bpf_program__attach_perf_event_opts(u->program, fd, &options);
	if (!u->links[index])
		return -errno;
	take_fd(&fd); // the link owns it
	return 0;
}

static int attach_probe(struct target_uprobes *u, size_t index, pid_t tid)
{
	int r = vec_reserve(&u->event_fds, 1);
	int fd = r ?: open_event(u->event_ids[index], tid, true);
	if (fd < 0)
		return fd;
	u->event_fds.items[u->event_fds.count++] = fd;
	return u->links[index] ? 0 : attach_program(u, index, tid);
}

int target_uprobes_attach(struct target_uprobes *u, pid_t tid)
{
	int r = 0;
	for (size_t i = 0; i < PROBES_MAX && r == 0; i++)
		r = u->event_ids[i] ? attach_probe(u, i, tid) : 0;
	return r == -ESRCH ? 0 : r;
}

void target_uprobes_deinit(struct target_uprobes *u)
{
	if (!u->program)
		return;
	vec_foreach(fd, &u->event_fds)
		close(*fd);
	vec_deinit(&u->event_fds);
	for (size_t i = 0; i < PROBES_MAX; i++) {
		bpf_link__destroy(u->links[i]);
		if (u->event_ids[i])
			delete_definition(u, u->created_boot_ns, i);
	}
	close(u->definitions_fd);
	close(u->tracefs_fd);
	*u = (struct target_uprobes){};
}
