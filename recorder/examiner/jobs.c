#include "recorder/examiner/jobs.h"

#include "common/binary/elf/identify.h"
#include "recorder/examiner/bundle/kallsyms.h"
#include "recorder/examiner/bundle_builder.h"
#include "recorder/examiner/jit/jit_files.h"
#include "recorder/examiner/probes/allocation_sites.h"
#include "recorder/examiner/probes/probe_sites.h"
#include "recorder/examiner/runtimes/dotnet/image.h"
#include "recorder/examiner/table_builder.h"
#include "recorder/examiner/unwind/cpu.h"
#include "recorder/examiner/unwind/table_encoder.h"

static int write_reply(int fd, int32_t status, const void *result, size_t size)
{
	return write_all(fd, &status, sizeof(status)) ?: status ?: write_all(fd, result, size);
}

static int get_file_range(int fd, struct file_range *ret)
{
	off_t size = lseek(fd, 0, SEEK_END);
	*ret = (struct file_range){ .fd = fd, .size = size };
	return size < 0 ? -errno : 0;
}

static int open_elf(int fd, struct elf **ret)
{
	struct file_range file;
	int r = get_file_range(fd, &file) ?: elf_new_with_images(&file, ret);
	if (r < 0)
		return r;
	return (*ret)->word_size == 8 && (*ret)->machine == CPU_ELF_MACHINE ? 0 : -EBADMSG;
}

static int run_table_job(const int *fds)
{
	_cleanup_(elf_freep) struct elf *elf = NULL;
	_cleanup_(table_deinit) struct table table = {};
	_cleanup_(buffer_deinit) struct buffer encoded = {};
	struct table_header header;
	int r = open_elf(fds[FD_INPUT], &elf) ?: table_build(elf, &table) ?: table_encode(&table, &header, &encoded);
	return write_reply(fds[FD_REPLY], r, &header, sizeof(header))
		       ?: write_all(fds[FD_REPLY], encoded.data, encoded.size);
}

static int run_hash_job(const int *fds)
{
	struct file_range file;
	struct content_id id;
	int r = get_file_range(fds[FD_INPUT], &file) ?: file_compute_content_id(&file, &id);
	return write_reply(fds[FD_REPLY], r, &id, sizeof(id));
}

static int run_bundle_job(const struct job_request *request, const int *fds)
{
	_cleanup_(elf_freep) struct elf *elf = NULL, *debug = NULL;
	int r = open_elf(fds[FD_INPUT], &elf);
	bool has_debug_file = r == 0 && fds[FD_EXTRA] >= 0 &&
			      open_elf(fds[FD_EXTRA], &debug) == 0 &&
			      debug_file_matches(elf, debug);

	if (request->kind == JOB_BUNDLE) {
		r = r
			    ?: bundle_write(elf, has_debug_file ? debug : NULL, request->with_debug,
					    fds[FD_OUTPUT]);
		if (has_debug_file) // its checksum has read all of it
			file_range_drop_cache(&debug->file);
		return write_reply(fds[FD_REPLY], r, NULL, 0);
	}
	struct bundle_info description;
	r = r ?: bundle_describe(elf, has_debug_file ? debug : NULL, &description);
	return write_reply(fds[FD_REPLY], r, &description, sizeof(description));
}

static int run_probe_job(const struct job_request *request, const int *fds)
{
	_cleanup_(elf_freep) struct elf *elf = NULL;
	struct probe_sites sites = {};
	int r = open_elf(fds[FD_INPUT], &elf) ?: probe_sites_find(elf, request->symbol, &sites);
	return write_reply(fds[FD_REPLY], r, &sites, sizeof(sites));
}

static int run_allocation_job(const int *fds)
{
	_cleanup_(elf_freep) struct elf *elf = NULL;
	struct allocation_sites sites = {};
	int r = open_elf(fds[FD_INPUT], &elf) ?: allocation_sites_find(elf, &sites);
	return write_reply(fds[FD_REPLY], r, &sites, sizeof(sites));
}

static int run_jit_job(const struct job_request *request, const int *fds)
{
	_cleanup_(buffer_deinit) struct buffer results = {};
	int r = jit_files_symbolize(fds, request->output_limit, &results);
	return write_reply(fds[FD_REPLY], r, results.data, results.size);
}

int job_run(const struct job_request *request, const int fds[static JOB_FDS], int sandbox_status)
{
	if (sandbox_status < 0)
		return write_reply(fds[FD_REPLY], sandbox_status, NULL, 0);

	switch (request->kind) {
	case JOB_TABLE:
		return run_table_job(fds);
	case JOB_HASH:
		return run_hash_job(fds);
	case JOB_DESCRIBE:
	case JOB_BUNDLE:
		return run_bundle_job(request, fds);
	case JOB_JIT_SYMBOLS:
		return run_jit_job(request, fds);
	case JOB_PROBE:
		return run_probe_job(request, fds);
	case JOB_ALLOCATION_SITES:
		return run_allocation_job(fds);
	case JOB_KALLSYMS:
		return write_reply(fds[FD_REPLY], kallsyms_write_elf(request, fds), NULL, 0);
	}
	return write_reply(fds[FD_REPLY], -EINVAL, NULL, 0);
}
