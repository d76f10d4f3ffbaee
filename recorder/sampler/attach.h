// Attaches the event sources other than CPU time: off-CPU intervals and probes. Their programs and
// maps are loaded only on request.
#pragma once

#include "recorder/config/config.h"
#include "recorder/ipc/examiner_client.h"
#include "recorder/sampler/target_uprobes.h"

struct sampler_bpf;

struct attachments {
	VEC(struct bpf_link *) links;
	int scan_link_fd, goroutine_scan_link_fd;
	int resident_link_fd;
	// If it is initialized, attach_programs() only defines the uprobes in it.
	struct target_uprobes target_uprobes;
};

// For a uprobe or USDT `probe`, stores its file path in `ret_path` and returns the part after the
// path. Returns NULL for a tracepoint.
const char *parse_file_probe(const char *probe, char ret_path[static PATH_MAX]);

// Returns whether `config` needs scans and this kernel supports them.
bool attach_uses_scans(const struct config *config);

// Call these in order, and load the BPF object before the last. They log their own errors.
int attach_check_config(const struct config *config);
void attach_configure_programs(struct sampler_bpf *bpf, const struct config *config);
int attach_programs(struct attachments *attachments, struct sampler_bpf *bpf,
		    const struct config *config, struct examiner_client *examiner);

// Runs the task iterator `link_fd` (bpf/events/scan.h) to its end. Blocks, also while another
// thread runs a scan.
void attach_run_scan(int link_fd);

void attachments_deinit(struct attachments *attachments);
