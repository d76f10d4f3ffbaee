#include "recorder/sampler/attach.h"

#include <bpf/bpf.h>
#include <fcntl.h>
#include <pthread.h>
#include <seccomp.h>

#include "bpf/sampler.skel.h"
#include "common/log.h"
#include "recorder/sampler/counter_events.h"
#include "recorder/sampler/process_uprobes.h"
#include "recorder/system/kernel_features.h"
#include "recorder/system/procfs.h"

#define TRACEPOINT_PREFIX "tracepoint:"
#define SYSTEM_CALL_PREFIX "sys_enter_"

const char *parse_file_probe(const char *probe, char ret_path[static PATH_MAX])
{
	probe = skip_prefix(probe, "usdt:") ?: skip_prefix(probe, "uprobe:") ?: probe;
	int length = strcspn(probe, ":");
	snprintf(ret_path, PATH_MAX, "%.*s", length, probe);
	return skip_prefix(probe, TRACEPOINT_PREFIX) ? NULL : probe + length + !!probe[length];
}

// Returns the tracepoint's name without the optional category, since the name alone is unique, or
// NULL if `probe` is not a tracepoint.
static const char *parse_tracepoint_name(const char *probe)
{
	return skip_prefix(probe, TRACEPOINT_PREFIX) ? strrchr(probe, ':') + 1 : NULL;
}

static struct bpf_program *get_tracepoint_program(const struct sampler_bpf *bpf, size_t index)
{
	return (struct bpf_program *[TRACEPOINTS_MAX]){ bpf->progs.on_tracepoint_0,
							bpf->progs.on_tracepoint_1,
							bpf->progs.on_tracepoint_2,
							bpf->progs.on_tracepoint_3 }[index];
}

bool attach_uses_scans(const struct config *config)
{
	return config_uses_scans(config) && kernel_has_feature(KERNEL_COPY_FROM_USER_TASK);
}

int attach_check_config(const struct config *config)
{
	if (config->off_cpu && !attach_uses_scans(config))
		log_warning(
			"this kernel lacks bpf_copy_from_user_task() (Linux 5.18), so an off-CPU interval is recorded only if it ends during the recording");
	if (config->memory && !attach_uses_scans(config)) {
		log_error(
			"--memory requires bpf_copy_from_user_task() (Linux 5.18); on this kernel, use --event page-faults");
		return -ENOTSUP;
	}
	if (config->goroutines && !attach_uses_scans(config)) {
		log_error("--goroutines requires bpf_copy_from_user_task() (Linux 5.18 or later)");
		return -ENOTSUP;
	}
	size_t count = 0;
	vec_foreach(probe, &config->probes)
		count += parse_tracepoint_name(*probe) != NULL;
	if (count <= TRACEPOINTS_MAX)
		return 0;
	log_error("at most %d of the probes can be tracepoints", TRACEPOINTS_MAX);
	return -E2BIG;
}

static void configure_allocations(struct sampler_bpf *bpf, const struct config *config)
{
	bpf_program__set_autoload(bpf->progs.on_allocation, config->memory);
	bpf_program__set_autoload(bpf->progs.scan_heaps, config->memory);
	bpf_map__set_autocreate(bpf->maps.allocation_programs, config->memory);
	bpf_map__set_autocreate(bpf->maps.allocation_sites, config->memory);
	bpf_map__set_autocreate(bpf->maps.process_watches, config->memory);
	bpf_map__set_autocreate(bpf->maps.heap_sources, config->memory);
	if (config->memory)
		process_uprobes_prepare_program(bpf->progs.on_allocation);
}

static void configure_probes(struct sampler_bpf *bpf, const struct config *config)
{
	struct settings *settings = &bpf->rodata->settings;
	size_t count = 0;
	for (size_t i = 0; i < config->probes.count; i++) {
		const char *name = parse_tracepoint_name(config->probes.items[i]);
		if (!name)
			continue;
		const char *syscall_name = skip_prefix(name, SYSTEM_CALL_PREFIX);
		settings->tracepoints[count].probe = i;
		settings->tracepoints[count++].system_call =
			syscall_name ? seccomp_syscall_resolve_name(syscall_name) : -1;
	}

	for (size_t i = 0; i < TRACEPOINTS_MAX; i++)
		bpf_program__set_autoload(get_tracepoint_program(bpf, i), i < count);
	bpf_program__set_autoload(bpf->progs.on_uprobe, config->probes.count > count);
	settings->probe_rate = config->probe_rate;
}

static void configure_wakers_and_goroutines(struct sampler_bpf *bpf, const struct config *config)
{
	bpf->rodata->settings.wakers = config->wakers;
	bpf_program__set_autoload(bpf->progs.on_waking, config->wakers);
	bpf_map__set_autocreate(bpf->maps.waking_programs, config->wakers);
	bpf->rodata->settings.goroutines = config->goroutines;
	bpf_program__set_autoload(bpf->progs.scan_goroutines, config->goroutines);
	bpf_map__set_autocreate(bpf->maps.goroutine_scans, config->goroutines);
}

void attach_configure_programs(struct sampler_bpf *bpf, const struct config *config)
{
	bool off_cpu = config->off_cpu;
	bpf->rodata->settings.off_cpu = off_cpu;
	bpf->rodata->settings.memory = config->memory;
	bool has_tracepoint = off_cpu && kernel_has_feature(KERNEL_SCHED_EXIT_TRACEPOINT);
	bpf_program__set_autoload(bpf->progs.on_switch, off_cpu);
	bpf_program__set_autoload(bpf->progs.on_resume, has_tracepoint);
	bpf_program__set_autoload(bpf->progs.on_resume_kprobe, off_cpu && !has_tracepoint);
	bpf_program__set_autoload(bpf->progs.scan_off_cpu, off_cpu && attach_uses_scans(config));
	bpf_map__set_autocreate(bpf->maps.off_cpu_rates, off_cpu);
	bpf->rodata->settings.scans = attach_uses_scans(config);
	bpf_map__set_autocreate(bpf->maps.memory_copy, attach_uses_scans(config));

	// Resize all per-CPU arrays, so that no DEFINE_SCRATCH map can be missed. Those that do not
	// need the extra entries are small.
	uint32_t context_count =
		config_uses_scans(config) || config->probes.count || config->counters.count
			? CONTEXTS_MAX
			: 1;
	bpf->rodata->settings.context_count = context_count;
	struct bpf_map *map;
	bpf_object__for_each_map(map, bpf->obj) {
		if (bpf_map__type(map) == BPF_MAP_TYPE_PERCPU_ARRAY && context_count > 1)
			bpf_map__set_max_entries(map, context_count);
		if (bpf_map__type(map) == BPF_MAP_TYPE_ARRAY && !bpf_map__max_entries(map))
			bpf_map__set_max_entries(map, context_count * libbpf_num_possible_cpus());
	}
	configure_wakers_and_goroutines(bpf, config);
	configure_probes(bpf, config);
	counter_events_configure(bpf, config);
	configure_allocations(bpf, config);
}

static int add_link(struct attachments *attachments, struct bpf_link *link)
{
	return link ? vec_push(&attachments->links, link) : -errno;
}

// GCC may have added an .isra suffix to the symbol.
static int attach_resume_kprobe(struct attachments *attachments, const struct bpf_program *program)
{
	int r = add_link(attachments,
			 bpf_program__attach_kprobe(program, false, "finish_task_switch.isra.0"));
	if (r < 0)
		r = add_link(attachments,
			     bpf_program__attach_kprobe(program, false, "finish_task_switch"));
	return r < 0 ? log_errno(
			       r,
			       "--off-cpu requires Linux 6.15 or later, or kprobes and CAP_SYS_ADMIN at startup")
		     : 0;
}

static int attach_tracepoint(struct attachments *attachments, struct sampler_bpf *bpf, size_t index,
			     const char *name)
{
	bool is_syscall = bpf->rodata->settings.tracepoints[index].system_call >= 0;
	int r = add_link(attachments,
			 bpf_program__attach_raw_tracepoint(get_tracepoint_program(bpf, index),
							    is_syscall ? "sys_enter" : name));
	if (r == -ENOENT)
		log_error(
			"this kernel has no tracepoint '%s'; expected a name from /sys/kernel/tracing/available_events (for system calls, only sys_enter_NAME)",
			name);
	else if (r < 0)
		log_errno(r, "cannot attach to the tracepoint '%s'", name);
	return r;
}

static int find_probe_sites(struct examiner_client *examiner, int fd, const char *path,
			    const char *symbol, struct probe_sites *ret)
{
	struct job job = { { JOB_PROBE }, fd };
	bool fits = snprintf(job.request.symbol, sizeof(job.request.symbol), "%s", symbol) <
		    (int)sizeof(job.request.symbol);
	int r = fits ? examiner_client_run(examiner, &job, sizeof(*ret), ret) : -ENAMETOOLONG;
	if (r == 0 && ret->count > PROBE_SITES_MAX)
		r = -ECHILD;

	if (r == -ENOENT)
		log_error(
			"%s has no function or USDT probe '%s'; expected a symbol as printed by `nm` or `go tool nm`, or PROVIDER:NAME",
			path, symbol);
	else if (r == -ENOTSUP)
		log_error(
			"'%s' in %s is an indirect function (IFUNC); probe one of its implementations, or a caller",
			symbol, path);
	else if (r == -EBADMSG)
		log_error("%s is not an ELF executable or shared library for this architecture",
			  path);
	else if (r < 0)
		log_errno(r, "cannot look up '%s' in %s", symbol, path);
	return r;
}

static int attach_uprobes(struct attachments *attachments, struct sampler_bpf *bpf,
			  struct examiner_client *examiner, size_t index, const char *probe)
{
	char path[PATH_MAX], link[32];
	const char *symbol = parse_file_probe(probe, path);
	_cleanup_close_ int fd = procfs_open_regular_file(AT_FDCWD, path);
	if (fd < 0)
		return log_errno(
			fd,
			"--probe: cannot open '%s' (expected an executable, a shared library or the prefix 'tracepoint:')",
			path);
	struct probe_sites sites;
	int r = find_probe_sites(examiner, fd, path, symbol, &sites);

	// Attach through the descriptor, so that the probed file is the one that was examined.
	snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
	for (size_t i = 0; r == 0 && i < sites.count; i++) {
		LIBBPF_OPTS(bpf_uprobe_opts, options,
			    .ref_ctr_offset = sites.sites[i].semaphore_off, .bpf_cookie = index);
		r = attachments->target_uprobes.program
			    ? target_uprobes_define(&attachments->target_uprobes, index, link,
						    sites.sites[i].file_off,
						    sites.sites[i].semaphore_off)
			    : add_link(attachments, bpf_program__attach_uprobe_opts(
							    bpf->progs.on_uprobe, -1, link,
							    sites.sites[i].file_off, &options));
		if (r < 0)
			log_errno(
				r,
				"cannot attach the probe '%s', which requires uprobes and CAP_SYS_ADMIN at startup",
				probe);
	}
	return r;
}

int attach_programs(struct attachments *attachments, struct sampler_bpf *bpf,
		    const struct config *config, struct examiner_client *examiner)
{
	int r = 0;
	if (bpf_program__autoload(bpf->progs.on_resume_kprobe))
		r = attach_resume_kprobe(attachments, bpf->progs.on_resume_kprobe);
	if (bpf_program__autoload(bpf->progs.scan_off_cpu))
		attachments->scan_link_fd = bpf_link__fd(bpf->links.scan_off_cpu);
	if (config->goroutines)
		attachments->goroutine_scan_link_fd = bpf_link__fd(bpf->links.scan_goroutines);

	if (config->memory)
		attachments->resident_link_fd = bpf_link__fd(bpf->links.scan_resident);

	for (size_t i = 0, tracepoints = 0; r == 0 && i < config->probes.count; i++) {
		const char *probe = config->probes.items[i], *name = parse_tracepoint_name(probe);
		r = name ? attach_tracepoint(attachments, bpf, tracepoints++, name)
			 : attach_uprobes(attachments, bpf, examiner, i, probe);
	}
	return r;
}

void attach_run_scan(int link_fd)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // protects BPF's memory_copy
	pthread_mutex_lock(&lock);
	_cleanup_close_ int fd = bpf_iter_create(link_fd);
	char unused_byte;
	// EAGAIN: another pass is needed.
	while (fd >= 0 && read(fd, &unused_byte, 1) < 0 && errno == EAGAIN)
		;
	pthread_mutex_unlock(&lock);
}

void attachments_deinit(struct attachments *attachments)
{
	vec_foreach(link, &attachments->links)
		bpf_link__destroy(*link);
	vec_deinit(&attachments->links);
	target_uprobes_deinit(&attachments->target_uprobes);
}
