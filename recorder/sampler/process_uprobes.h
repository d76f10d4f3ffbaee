// Uprobes whose breakpoints are only in one process, including the programs that it later executes.
//
// From Linux 6.6 on they are uprobe links, which need no more than the recorder's retained
// capabilities. Earlier kernels have only perf events of the "uprobe" PMU, most of them only for
// CAP_SYS_ADMIN, which the recorder drops after start-up.
#pragma once

#include "common/vec.h"
#include "recorder/ipc/examiner_protocol.h"

struct bpf_program;

typedef VEC(int) link_fd_vec;

struct uprobe_request {
	int program_fd, file_fd;
	uint32_t pid;
	const struct probe_site *sites;
	size_t site_count;     // at most ALLOCATION_SITES_MAX
	uint64_t first_cookie; // each site adds its index
};

// The first call probes the kernel, and must precede the creation of threads.
bool process_uprobes_have_links(void);

// Call it before `program` is loaded.
void process_uprobes_prepare_program(struct bpf_program *program);

// Appends descriptors to `out`, even on failure. Closing them detaches the uprobes. Both block.
int process_uprobes_attach(const struct uprobe_request *request, link_fd_vec *out);
