#include "recorder/sampler/process_uprobes.h"

#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <fcntl.h>
#include <linux/perf_event.h>
#include <sys/syscall.h>

#include "common/io.h"

// BPF_TRACE_UPROBE_MULTI and its part of union bpf_attr, which the headers of Linux 6.1 and libbpf
// 1.1 lack.
#define ATTACH_UPROBE_MULTI 48
struct uprobe_link_attributes {
	uint32_t program_fd, target_fd, attach_type, flags;
	uint64_t path, offsets, semaphore_offsets, cookies;
	uint32_t count, uprobe_flags, pid, padding;
};

#define PMU_TYPE_PATH "/sys/bus/event_source/devices/uprobe/type"
#define PMU_SEMAPHORE_SHIFT 32

static int create_link(struct uprobe_link_attributes attributes)
{
	attributes.attach_type = ATTACH_UPROBE_MULTI;
	int fd = syscall(SYS_bpf, BPF_LINK_CREATE, &attributes, sizeof(attributes));
	return fd < 0 ? -errno : fd;
}

// A kernel with links rejects a directory with EBADF. At first they matched only one thread of the
// process; the fix, in Linux 6.10 and stable releases, also began to reject a negative pid.
static bool probe_links(void)
{
	const struct bpf_insn instructions[] = { { BPF_ALU64 | BPF_MOV | BPF_K },
						 { BPF_JMP | BPF_EXIT } };
	LIBBPF_OPTS(bpf_prog_load_opts, options, .expected_attach_type = ATTACH_UPROBE_MULTI);
	_cleanup_close_ int fd = bpf_prog_load(BPF_PROG_TYPE_KPROBE, NULL, "GPL", instructions,
					       ARRAY_SIZE(instructions), &options);
	uint64_t offset = 0;
	struct uprobe_link_attributes attributes = { fd, .path = (uintptr_t)"/",
						     .offsets = (uintptr_t)&offset, .count = 1 };
	if (fd < 0 || create_link(attributes) != -EBADF)
		return false;
	attributes.pid = UINT32_MAX;
	return create_link(attributes) == -EINVAL;
}

bool process_uprobes_have_links(void)
{
	static int has_links = -1;
	if (has_links < 0)
		has_links = probe_links();
	return has_links;
}

void process_uprobes_prepare_program(struct bpf_program *program)
{
	if (process_uprobes_have_links())
		bpf_program__set_expected_attach_type(program, ATTACH_UPROBE_MULTI);
}

static int attach_with_link(const struct uprobe_request *request, const char *path)
{
	uint64_t offsets[ALLOCATION_SITES_MAX], semaphore_offsets[ALLOCATION_SITES_MAX];
	uint64_t cookies[ALLOCATION_SITES_MAX];
	for (size_t i = 0; i < request->site_count; i++) {
		offsets[i] = request->sites[i].file_off;
		semaphore_offsets[i] = request->sites[i].semaphore_off;
		cookies[i] = request->first_cookie + i;
	}
	return create_link((struct uprobe_link_attributes){
		.program_fd = request->program_fd,
		.path = (uintptr_t)path,
		.offsets = (uintptr_t)offsets,
		.semaphore_offsets = (uintptr_t)semaphore_offsets,
		.cookies = (uintptr_t)cookies,
		.count = request->site_count,
		.pid = request->pid,
	});
}

// The event belongs to the main thread, and selects every thread that shares its address space.
static int attach_with_perf_event(const struct uprobe_request *request, const char *path,
				  size_t index)
{
	_cleanup_(buffer_deinit) struct buffer type = {};
	int r = read_file_at(AT_FDCWD, PMU_TYPE_PATH, 32, &type);
	if (r < 0)
		return r;
	struct perf_event_attr attributes = {
		.size = sizeof(attributes),
		.type = strtoul((char *)type.data, NULL, 10),
		.config = request->sites[index].semaphore_off << PMU_SEMAPHORE_SHIFT,
		.uprobe_path = (uintptr_t)path,
		.probe_offset = request->sites[index].file_off,
		.disabled = true, // the program runs regardless
	};
	_cleanup_close_ int fd = syscall(SYS_perf_event_open, &attributes, request->pid, -1, -1,
					 PERF_FLAG_FD_CLOEXEC);
	LIBBPF_OPTS(bpf_link_create_opts, options,
		    .perf_event.bpf_cookie = request->first_cookie + index);
	return fd < 0 ? -errno : bpf_link_create(request->program_fd, fd, BPF_PERF_EVENT, &options);
}

int process_uprobes_attach(const struct uprobe_request *request, link_fd_vec *out)
{
	// Attach through the descriptor, so that the probed file is the one that was examined.
	char path[32];
	snprintf(path, sizeof(path), "/proc/self/fd/%d", request->file_fd);
	bool has_links = process_uprobes_have_links();
	size_t link_count = has_links ? 1 : request->site_count;
	if (vec_reserve(out, link_count) < 0)
		return -ENOMEM;
	for (size_t i = 0; i < link_count; i++) {
		int fd = has_links ? attach_with_link(request, path)
				   : attach_with_perf_event(request, path, i);
		if (fd < 0)
			return fd;
		out->items[out->count++] = fd;
	}
	return 0;
}
