#include "recorder/sampler/sampler.h"

#include <bpf/bpf.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/statfs.h>
#include <sys/utsname.h>

#include "bpf/abi/runtime_list.h"
#include "common/clock.h"
#include "common/interner.h"
#include "common/io.h"
#include "common/log.h"
#include "recorder/sampler/attach.h"
#include "recorder/sampler/bpf_object.h"
#include "recorder/sampler/counter_events.h"
#include "recorder/sampler/kernel_text.h"
#include "recorder/sampler/loss_monitor.h"
#include "recorder/sampler/perf_events.h"
#include "recorder/sampler/runtime_loader.h"
#include "recorder/system/host.h"
#include "recorder/system/kernel_features.h"
#include "recorder/system/procfs.h"

#define RING_BYTES_MIN (512 * KIB)
#define RING_BYTES_PER_SAMPLE 1024 // sizes the ring for one second of samples, with headroom
#define OFF_CPU_SAMPLES_PER_CPU_SECOND 2000
#define COUNTER_SAMPLES_PER_CPU_SECOND 4000 // for --memory, 512 MiB of page faults
#define THREAD_LISTINGS_MAX 4

struct sampler {
	struct sampler_bpf *bpf; // until sampler_release_bpf_object()
	struct shared *shared;
	int describe_program_fd, timer_program_fd, ring_fd, slabs_fd, jit_addresses_fd;
	int lease_program_fd;
	VEC(int) link_fds;
	struct ring_buffer *ring;
	struct perf_events perf_events;
	struct counter_events counter_events;
	struct loss_monitor loss_monitor;
	struct attachments attachments;
	struct loader loader;
	uint64_t map_bytes;
	pthread_mutex_t describe_lock; // protects shared.describe_result
};

static bool verbose;

_printf_(2, 0) static int print_libbpf(enum libbpf_print_level level, const char *format,
				       va_list args)
{
	return verbose && level == LIBBPF_WARN ? vfprintf(stderr, format, args) : 0;
}

struct shared *sampler_get_shared(const struct sampler *s)
{
	return s->shared;
}

int sampler_run_program(int program_fd, uint64_t first, uint64_t second)
{
	uint64_t args[] = { first, second };
	LIBBPF_OPTS(bpf_test_run_opts, options, .ctx_in = args, .ctx_size_in = sizeof(args));
	return bpf_prog_test_run_opts(program_fd, &options) ?: (int)options.retval;
}

int sampler_describe_file(struct sampler *s, int fd, bool claim, struct file_record *ret)
{
	void *page = mmap(NULL, 1, PROT_READ, MAP_PRIVATE, fd, 0);
	if (page == MAP_FAILED)
		return -errno;

	pthread_mutex_lock(&s->describe_lock);
	int r = sampler_run_program(s->describe_program_fd, (uintptr_t)page, claim);
	*ret = sampler_get_shared(s)->describe_result;
	pthread_mutex_unlock(&s->describe_lock);

	munmap(page, 1);
	return r < 0 ? r : r && ret->start == (uintptr_t)page ? 0 : -ENOENT;
}

static bool has_write_lease(void *sampler, int path_fd)
{
	return sampler_run_program(((struct sampler *)sampler)->lease_program_fd, path_fd, 0) > 0;
}

// Checks that BPF reads this kernel's VMAs correctly, by describing a mapped memfd whose size and
// name are known.
static int run_self_test(struct sampler *s)
{
	const uint64_t size = 12345;
	_cleanup_close_ int fd = memfd_create("self-test", MFD_CLOEXEC);
	if (fd < 0 || ftruncate(fd, size) < 0)
		return log_errno(-errno, "cannot create a file for the self-test");

	struct file_record record;
	if (sampler_describe_file(s, fd, false, &record) == 0 && record.key.size == size &&
	    record.tid == (uint32_t)gettid() && streq(record.path.components, "memfd:self-test"))
		return 0;

	struct utsname utsname;
	uname(&utsname);
	log_error(
		"this release of Bobbin cannot read the memory maps of Linux %s; use a later release, or report the kernel",
		utsname.release);
	return -ENOTSUP;
}

// `path` is a cgroup directory, or a cgroup v2 path from /proc/PID/cgroup. The result is stored in
// shared.cgroups[`index`].
static int resolve_cgroup_path(struct sampler *s, const char *path, size_t index)
{
	static const char *const roots[] = { "", "/sys/fs/cgroup/", "/sys/fs/cgroup/unified/" };
	for (size_t i = 0; i < ARRAY_SIZE(roots); i++) {
		char full_path[PATH_MAX];
		snprintf(full_path, sizeof(full_path), "%s%s", roots[i], path);
		_cleanup_close_ int fd = open(full_path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
		struct statfs fs;
		if (fd >= 0 && fstatfs(fd, &fs) == 0 &&
		    (fs.f_type == CGROUP2_SUPER_MAGIC || fs.f_type == CGROUP_SUPER_MAGIC) &&
		    sampler_run_program(bpf_program__fd(s->bpf->progs.resolve_cgroup), fd, index) >
			    0)
			return 0;
	}
	log_error(
		"'%s' is not a cgroup: expected a directory under /sys/fs/cgroup or a path from /proc/PID/cgroup",
		path);
	return -ENOENT;
}

static int init_shared_state(struct sampler *s, const struct config *config)
{
	int r = sampler_run_program(bpf_program__fd(s->bpf->progs.detect_kernel_environment), 0, 0);
	if (r < 0)
		return log_errno(r, "cannot run a BPF program");
	if (!kernel_has_feature(KERNEL_KALLSYMS_LOOKUP))
		kernel_text_read_ranges(s->shared);
	for (size_t i = 0; i < config->pids.count; i++)
		sampler_get_shared(s)->root_pids[i] = config->pids.items[i];

	r = run_self_test(s);
	if (r == 0 && config->cgroup)
		r = resolve_cgroup_path(s, config->cgroup, 0);
	for (size_t i = 0; r == 0 && i < config->excluded_cgroups.count; i++)
		r = resolve_cgroup_path(s, config->excluded_cgroups.items[i], 1 + i);
	return r;
}

static uint32_t compute_ring_bytes(const struct config *config)
{
	uint64_t per_cpu =
		config->frequency_hz + (config->off_cpu ? OFF_CPU_SAMPLES_PER_CPU_SECOND : 0);
	per_cpu += config->memory || config->counters.count ? COUNTER_SAMPLES_PER_CPU_SECOND : 0;
	uint64_t hits = config->probes.count * config->probe_rate;
	uint64_t required_bytes =
		RING_BYTES_PER_SAMPLE * (per_cpu * libbpf_num_possible_cpus() + hits);
	uint64_t size = RING_BYTES_MIN;
	while (size < MIN(required_bytes, 16 * MIB) && 2 * size <= config->max_memory_bytes / 8)
		size *= 2;
	return size;
}

static int configure_object(struct sampler_bpf *bpf, const struct config *config)
{
	struct settings *settings = &bpf->rodata->settings;
	*settings = (struct settings){
		.target = config->all	   ? TARGET_ALL
			  : config->cgroup ? TARGET_CGROUP
					   : TARGET_MARKED,
		.period_ns = config_period_ns(config),
		.wake_bytes = compute_ring_bytes(config) / 4,
		.process_titles = config->process_titles,
		.page_size = getpagesize(),
		.kernel_frames_max =
			MIN(KERNEL_FRAMES_MAX, host_read_sysctl("perf_event_max_stack")),
		.excluded_cgroup_count = config->excluded_cgroups.count,
		.excluded_uid_count = config->excluded_uid_count,
	};
	memcpy(settings->excluded_uids, config->excluded_uids, sizeof(settings->excluded_uids));
	if (getrandom(&settings->hash_seed, sizeof(settings->hash_seed), GRND_INSECURE) < 0 ||
	    getrandom(&settings->timer_tag, sizeof(settings->timer_tag), GRND_INSECURE) < 0)
		return -errno;

	settings->marks_tasks =
		settings->target == TARGET_MARKED || config->off_cpu || config->probes.count;
	settings->marks_tasks |= config->memory || config->counters.count;
	bpf_program__set_autoattach(bpf->progs.on_timer_exit, false);
	bpf_program__set_autoload(bpf->progs.on_new_task, settings->marks_tasks);
	bpf_program__set_autoload(bpf->progs.on_module_free, access("/proc/modules", F_OK) == 0);
	bpf_program__set_autoload(bpf->progs.find_targets, !config->command);
	bpf_program__set_autoload(bpf->progs.resolve_cgroup,
				  config->cgroup || config->excluded_cgroups.count);
	return bpf_map__set_max_entries(bpf->maps.ring, compute_ring_bytes(config));
}

static uint64_t count_map_bytes(const struct sampler_bpf *bpf)
{
	uint64_t total = 0;
	struct bpf_map *map;
	bpf_object__for_each_map(map, bpf->obj) {
		uint64_t entry_bytes =
			bpf_map__key_size(map) + bpf_map__value_size(map) ?: 1; // the ring buffer
		bool per_cpu = bpf_map__type(map) == BPF_MAP_TYPE_PERCPU_ARRAY;
		if (bpf_map__autocreate(map))
			total += bpf_map__max_entries(map) * entry_bytes *
				 (per_cpu ? libbpf_num_possible_cpus() : 1);
	}
	return total;
}

static int load_programs(struct sampler *s, const struct config *config, uint32_t runtimes)
{
	sampler_bpf__destroy(s->bpf);
	s->bpf = sampler_object_open(runtimes, attach_uses_scans(config));
	int r = s->bpf ? configure_object(s->bpf, config) : -errno;
	if (r < 0)
		return r;
	attach_configure_programs(s->bpf, config);
	s->map_bytes = count_map_bytes(s->bpf);
	sampler_object_select_runtimes(s->bpf, runtimes);
	return sampler_bpf__load(s->bpf);
}

static int load_and_attach(struct sampler *s, const struct config *config, uint32_t runtimes)
{
	verbose = config->check;
	libbpf_set_print(print_libbpf);
	int r = load_programs(s, config, config->check ? RUNTIMES_ALL : runtimes);
	// The loader reports which runtime the verifier rejects.
	if (r < 0 && runtimes && !config->check)
		r = load_programs(s, config, 0);
	r = r ?: sampler_bpf__attach(s->bpf);
	if (r == 0)
		return loader_start(&s->loader, s->bpf, config);

	log_errno(r, "cannot load the BPF programs");
	if (r == -EPERM)
		log_info(
			"capabilities apply only in the initial user namespace, and a container or a security module must also allow bpf()");
	else if (!verbose)
		log_info("'bobbin record --check' prints the verifier log");
	return r;
}

// Duplicates `fd`, so that it stays open after the libbpf object is destroyed.
static int duplicate_fd(int fd, int *ret)
{
	*ret = dup(fd);
	return *ret < 0 ? log_errno(-errno, "cannot duplicate a BPF descriptor") : 0;
}

static int duplicate_handles(struct sampler *s)
{
	const struct sampler_bpf *bpf = s->bpf;
	typeof(bpf->bss) bss = mmap(NULL, sizeof(*bss), PROT_READ | PROT_WRITE, MAP_SHARED,
				    bpf_map__fd(bpf->maps.bss), 0);
	if (bss == MAP_FAILED)
		return log_errno(-errno, "cannot map the BPF shared state");
	s->shared = &bss->shared;

	// Unused descriptors stay open too, so that tools can attribute the maps and programs to
	// this process.
	int r = 0, unused_fd;
	struct bpf_map *map;
	bpf_object__for_each_map(map, bpf->obj) {
		int *destination = map == bpf->maps.ring	    ? &s->ring_fd
				   : map == bpf->maps.slabs	    ? &s->slabs_fd
				   : map == bpf->maps.jit_addresses ? &s->jit_addresses_fd
								    : &unused_fd;
		if (r == 0 && bpf_map__autocreate(map))
			r = duplicate_fd(bpf_map__fd(map), destination);
	}
	struct bpf_program *program;
	bpf_object__for_each_program(program, bpf->obj) {
		int *destination = program == bpf->progs.describe_file ? &s->describe_program_fd
				   : program == bpf->progs.check_lease ? &s->lease_program_fd
				   : program == bpf->progs.on_timer    ? &s->timer_program_fd
				   : program == bpf->progs.on_timer_exit
					   ? &s->loss_monitor.program_fd
					   : &unused_fd;
		if (r == 0 && bpf_program__autoload(program))
			r = duplicate_fd(bpf_program__fd(program), destination);
	}
	return r;
}

int sampler_new(const struct config *config, uint32_t runtimes, record_handler handler,
		void *context, struct sampler **ret)
{
	struct sampler *s = *ret = calloc(1, sizeof(*s));
	if (!s)
		return log_errno(-ENOMEM, "cannot allocate the sampler");
	pthread_mutex_init(&s->describe_lock, NULL);

	int r = load_and_attach(s, config, runtimes);
	r = r ?: duplicate_handles(s) ?: init_shared_state(s, config);
	if (r < 0)
		return r;
	procfs_set_lease_check(has_write_lease, s);
	s->loss_monitor.shared = s->shared;
	s->loss_monitor.frequency_hz = config->frequency_hz;
	s->ring = ring_buffer__new(sampler_get_ring_fd(s), handler, context, NULL);
	if (!s->ring)
		return log_errno(-errno, "cannot map the ring buffer");
	return counter_events_init(&s->counter_events, s->bpf, s->shared, config)
		       ?: perf_events_init(&s->perf_events, s->timer_program_fd,
					   config_period_ns(config),
					   s->bpf->rodata->settings.timer_tag);
}

const struct sampler_bpf *sampler_get_bpf_object(const struct sampler *s)
{
	return s->bpf;
}

int sampler_release_bpf_object(struct sampler *s)
{
	const struct bpf_object_skeleton *skeleton = s->bpf->skeleton;
	for (int i = 0; i < skeleton->prog_cnt; i++) {
		struct bpf_link *link = *skeleton->progs[i].link;
		if (!link)
			continue;
		if (vec_push(&s->link_fds, bpf_link__fd(link)) < 0)
			return log_errno(-ENOMEM, "cannot retain the BPF links");
		bpf_link__disconnect(link);
	}
	sampler_bpf__destroy(take_ptr(&s->bpf));
	return 0;
}

int sampler_mark_command(struct sampler *s, int pidfd)
{
	struct task_state state = { .before_exec = true };
	int r = bpf_map_update_elem(bpf_map__fd(s->bpf->maps.tasks), &pidfd, &state, BPF_ANY);
	return r < 0 ? log_errno(r, "cannot mark the command as a target") : 0;
}

// Appends a struct target to `out` for each thread of the targets.
static int list_target_threads(struct sampler *s, struct buffer *out)
{
	_cleanup_close_ int fd = bpf_iter_create(bpf_link__fd(s->bpf->links.find_targets));
	int r = fd < 0 ? fd : -EAGAIN;
	while (r == -EAGAIN) // the iterator stops after a million tasks without output
		r = read_to_end(fd, GIB, out);
	return r;
}

int sampler_find_targets(struct sampler *s, struct target_list *ret)
{
	_cleanup_(buffer_deinit) struct buffer output = {};
	_cleanup_(interner_deinit) struct interner pids = {};
	int r = list_target_threads(s, &output);
	for (struct cursor c = buffer_cursor(&output); c.left && r >= 0;) {
		struct target target;
		uint32_t id;
		cursor_copy(&c, &target, sizeof(target));
		r = interner_add(&pids, &target.pid, sizeof(target.pid), &id);
		if (r > 0)
			r = vec_push(ret, target);
	}
	return r < 0 ? log_errno(r, "cannot list the targets") : 0;
}

struct loader *sampler_get_loader(struct sampler *s)
{
	return &s->loader;
}

void sampler_register_jit(struct sampler *s, uint32_t pid, uint64_t address)
{
	bpf_map_update_elem(s->jit_addresses_fd, &pid, &address, BPF_ANY);
}

// A thread inherits the uprobes of its creator only if they were already attached, so the listing
// is repeated while it finds new threads.
static int attach_uprobes_to_running_threads(struct sampler *s)
{
	_cleanup_(interner_deinit) struct interner tids = {};
	int r = 0;
	for (size_t pass = 0, known_count = SIZE_MAX;
	     r >= 0 && pass < THREAD_LISTINGS_MAX && known_count != interner_count(&tids); pass++) {
		_cleanup_(buffer_deinit) struct buffer output = {};
		known_count = interner_count(&tids);
		r = list_target_threads(s, &output);
		for (struct cursor c = buffer_cursor(&output); c.left && r >= 0;) {
			struct target target;
			uint32_t id;
			cursor_copy(&c, &target, sizeof(target));
			r = interner_add(&tids, &target.tid, sizeof(target.tid), &id);
			if (r > 0)
				r = target_uprobes_attach(&s->attachments.target_uprobes,
							  (pid_t)target.tid);
		}
	}
	return MIN(r, 0);
}

// Returns -ENOTSUP, with nothing attached, if uprobes cannot be restricted to the targets.
static int attach_events_to_targets(struct sampler *s, const struct config *config,
				    pid_t command_pid, struct examiner_client *examiner)
{
	struct target_uprobes *uprobes = &s->attachments.target_uprobes;
	int r = target_uprobes_init(uprobes, s->bpf->progs.on_uprobe);
	if (r == 0) {
		r = attach_programs(&s->attachments, s->bpf, config, examiner);
		if (r < 0)
			return r == -ENOTSUP ? -EINVAL : r;
		r = command_pid ? target_uprobes_attach(uprobes, command_pid)
				: attach_uprobes_to_running_threads(s);
	}
	s->shared->has_target_uprobes = r == 0;
	if (r == 0)
		return 0;
	attachments_deinit(&s->attachments);
	log_warning(
		"every process that maps a probed file gets its breakpoints; restricting them to the targets requires Linux 6.12 or later, root and tracefs (%s)",
		strerror(-r));
	return -ENOTSUP;
}

int sampler_attach_events(struct sampler *s, const struct config *config, pid_t command_pid,
			  struct examiner_client *examiner)
{
	bool has_targets = config->command || config->pids.count;
	int r = has_targets && bpf_program__autoload(s->bpf->progs.on_uprobe)
			? attach_events_to_targets(s, config, command_pid, examiner)
			: -ENOTSUP;
	return r == -ENOTSUP ? attach_programs(&s->attachments, s->bpf, config, examiner) : r;
}

void sampler_detach_events(struct sampler *s)
{
	attachments_deinit(&s->attachments);
}

void sampler_scan_off_cpu(struct sampler *s, uint64_t min_age_ns)
{
	s->shared->scan_age_ns = min_age_ns;
	attach_run_scan(s->attachments.scan_link_fd);
}

void sampler_scan_resident_memory(struct sampler *s)
{
	s->shared->resident_scan_boot_ns = clock_ns(CLOCK_BOOTTIME);
	s->shared->resident_scan_failed = false;
	attach_run_scan(s->attachments.resident_link_fd);
}

void sampler_scan_goroutines(struct sampler *s, const struct goroutine_scan_request *request)
{
	s->shared->goroutine_scan = *request;
	attach_run_scan(s->attachments.goroutine_scan_link_fd);
}

int sampler_start(struct sampler *s)
{
	sampler_get_shared(s)->started_boot_ns = clock_ns(CLOCK_BOOTTIME);
	loss_monitor_start(&s->loss_monitor, ~s->perf_events.tag);
	return counter_events_enable(&s->counter_events) ?: perf_events_enable(&s->perf_events);
}

void sampler_wait_for_random_phase(struct sampler *s)
{
	uint64_t delay_ns = timer_schedule_draw_phase(&s->perf_events.schedule);
	nanosleep(&(struct timespec){ delay_ns / NS_PER_S, delay_ns % NS_PER_S }, NULL);
}

uint64_t sampler_get_reschedule_time(const struct sampler *s)
{
	return s->perf_events.epoch_end_ns;
}

void sampler_reschedule_timers(struct sampler *s)
{
	if (clock_ns(CLOCK_MONOTONIC) >= sampler_get_reschedule_time(s))
		perf_events_reschedule(&s->perf_events);
}

void sampler_stop(struct sampler *s)
{
	sampler_get_shared(s)->started_boot_ns = 0;
	perf_events_deinit(&s->perf_events);
	counter_events_deinit(&s->counter_events);
	loss_monitor_stop(&s->loss_monitor);
	sampler_detach_events(s);
	vec_foreach(fd, &s->link_fds)
		closep(fd);
}

static int handle_cpu_hotplug(struct sampler *s)
{
	struct shared *shared = sampler_get_shared(s);
	int r = 0;
	if (__atomic_exchange_n(&shared->cpus_changed, false, __ATOMIC_SEQ_CST))
		for (int cpu = 0; cpu < s->perf_events.cpu_count; cpu++)
			if (__atomic_exchange_n(&shared->cpu_changed[cpu % CPUS_MAX], false,
						__ATOMIC_SEQ_CST))
				r = perf_events_reopen(&s->perf_events, cpu) ?: counter_events_reopen(&s->counter_events, cpu) ?: r;
	return r;
}

int sampler_tick(struct sampler *s)
{
	loss_monitor_tick(&s->loss_monitor);
	return handle_cpu_hotplug(s);
}

int sampler_get_ring_fd(const struct sampler *s)
{
	return s->ring_fd;
}

void sampler_drain_ring(struct sampler *s)
{
	if (s->shared->started_boot_ns)
		loss_monitor_handle_request(&s->loss_monitor);
	ring_buffer__consume(s->ring);
}

int sampler_get_slabs_fd(const struct sampler *s)
{
	return s->slabs_fd;
}

uint64_t sampler_get_map_bytes(const struct sampler *s)
{
	return s->map_bytes;
}

void sampler_print_programs(const struct sampler *s)
{
	struct bpf_program *program;
	bpf_object__for_each_program(program, s->bpf->obj) {
		struct bpf_prog_info info = {};
		if (bpf_program__autoload(program) &&
		    bpf_obj_get_info_by_fd(bpf_program__fd(program), &info,
					   &(uint32_t){ sizeof(info) }) == 0)
			printf("%s: %u instructions verified\n", bpf_program__name(program),
			       info.verified_insns);
	}
}
