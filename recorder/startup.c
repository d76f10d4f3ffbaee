// Recorder startup. Steps that need full privileges come before privileges_confine().
#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>

#include "common/io.h"
#include "common/log.h"
#include "recorder/files/preload.h"
#include "recorder/recorder.h"
#include "recorder/sampler/attach.h"
#include "recorder/sampler/runtime_hints.h"
#include "recorder/sampler/runtime_loader.h"
#include "recorder/sampler/unwind_table_pool.h"
#include "recorder/spool/rotation.h"
#include "recorder/system/privileges.h"
#include "recorder/system/procfs.h"
#include "recorder/system/syscalls.h"

// After these timeouts, preloading continues during sampling. The longer one is for a command or
// --pid, and expires only if a file system hangs or the host is overloaded.
#define TARGET_PRELOAD_TIMEOUT_NS (20 * NS_PER_S)
#define PRELOAD_TIMEOUT_NS (150 * NS_PER_MS)
#define PRELOAD_WAITS_MAX 20

static int check_preloads(const struct config *config)
{
	vec_foreach(path, &config->preload) {
		// Opening it before BPF can check for a lease could break one.
		struct stat st;
		int r = stat(*path, &st) < 0 ? -errno : S_ISREG(st.st_mode) ? 0 : -EINVAL;
		if (r < 0)
			return log_errno(
				r, "--preload: cannot open '%s' as an executable or shared library",
				*path);
	}
	return 0;
}

static int fork_command(struct recorder *r)
{
	const struct config *c = r->config;
	int error = c->command ? child_command_fork(c->command, c->user, &r->command) : 0;
	// A mistyped command must not displace the previous default spool.
	if (error == 0 && c->command && child_command_has_failed(&r->command))
		exit(child_command_wait(&r->command));
	if (error == 0 && c->command && vec_push(&r->target_pidfds, r->command.pidfd) < 0)
		return log_errno(-ENOMEM, "cannot start '%s'", c->command[0]);
	return error;
}

static int open_pids(struct recorder *r)
{
	vec_foreach(pid, &r->config->pids) {
		int fd = sys_pidfd_open((pid_t)*pid);
		if (fd < 0 && errno != EMFILE) {
			log_error(
				"no process %u in this PID namespace; --pid expects a process ID, not a thread ID",
				*pid);
			return -ESRCH;
		}
		if (fd < 0 || vec_push(&r->target_pidfds, fd) < 0)
			return log_errno(-errno, "cannot open process %u", *pid);
	}
	return 0;
}

// Must run after the command is forked, so that it inherits neither the signal state nor the
// resource limit.
static int prepare_process(struct recorder *r)
{
	sigset_t signals;
	sigemptyset(&signals);
	sigaddset(&signals, SIGINT);
	sigaddset(&signals, SIGTERM);
	if (signal(SIGHUP, SIG_IGN) != SIG_IGN) { // nohup sets SIG_IGN, which is preserved
		signal(SIGHUP, SIG_DFL);
		sigaddset(&signals, SIGHUP);
	}
	signal(SIGPIPE, SIG_IGN);
	signal(SIGCHLD, SIG_DFL);
	sigprocmask(SIG_BLOCK, &signals, NULL);
	r->signal_fd = signalfd(-1, &signals, SFD_CLOEXEC);
	if (r->signal_fd < 0 || workers_init(&r->workers) < 0)
		return log_errno(-errno, "cannot create the event loop's descriptors");

	// Raise RLIMIT_NOFILE: each CPU, slab and worker needs a descriptor.
	struct rlimit limit;
	getrlimit(RLIMIT_NOFILE, &limit);
	limit.rlim_cur = limit.rlim_max;
	prlimit(0, RLIMIT_NOFILE, &limit, NULL);
	mallopt(M_ARENA_MAX, 1);
	return 0;
}

static int open_spool(struct recorder *r)
{
	const struct config *c = r->config;
	struct spool_options options = {
		.path = c->spool,
		.max_bytes = c->max_spool_bytes,
		.period_ns = config_period_ns(c),
		.owner = c->user,
		.group = c->group,
		.host = r->host.metadata,
		.metrics_path = c->metrics_file,
	};
	int error = c->uses_default_spool ? spool_rotate(c->spool) : 0;
	return error == 0 && c->spool ? spool_writer_new(&options, &r->worker_context.spool)
				      : error;
}

static void open_cache(struct recorder *r)
{
	struct worker_context *w = &r->worker_context;
	recorder_cache_init(&w->cache, r->config, &w->incidents[INCIDENT_CACHE_EVICTED]);
	history_load(&w->cache, r->config, &r->history);
}

static int open_sampler(struct recorder *r, struct target_list *ret_running)
{
	struct worker_context *w = &r->worker_context;
	open_cache(r);
	uint32_t runtimes = guess_runtimes(r->config, buffer_cursor(&r->command.file_paths)) |
			    r->history.runtimes;
	int error = sampler_new(r->config, runtimes, ring_consumer_handle_record, &r->consumer,
				&w->sampler);
	error = error ?: sampler_attach_events(w->sampler, r->config, r->command.pid, &r->examiner);
	if (error < 0)
		return error;
	if (r->config->check)
		sampler_print_programs(w->sampler);
	kernel_frames_init(&r->kernel, sampler_get_shared(w->sampler), r->host.boot_id);

	uint64_t budget = r->config->max_memory_bytes;
	if (unwind_table_pool_new(w->sampler,
				  budget - MIN(budget, sampler_get_map_bytes(w->sampler)),
				  &w->table_pool) < 0)
		return log_errno(-ENOMEM, "cannot allocate the unwind table pool");
	if (r->config->command)
		return sampler_mark_command(w->sampler, r->command.pidfd);
	return sampler_find_targets(w->sampler, ret_running);
}

static int add_allocation_targets(struct recorder *r, const struct target_list *running)
{
	if (!r->config->memory || r->config->check)
		return 0;
	allocation_tracker_init(&r->allocations, &r->worker_context);
	allocation_tracker_add_running(&r->allocations, running);
	if (!r->config->command)
		return 0;
	_cleanup_(buffer_deinit) struct buffer paths = {};
	buffer_append(&paths, r->command.file_paths.data, r->command.file_paths.size);
	vec_foreach(path, &r->config->preload)
		buffer_append(&paths, *path, strlen(*path) + 1);
	allocation_tracker_add_command(&r->allocations, r->command.pid, buffer_cursor(&paths));
	return paths.failed ? log_errno(-ENOMEM, "cannot list the command's files") : 0;
}

static void preload_configured_files(struct recorder *r)
{
	vec_foreach(path, &r->config->preload)
		preload_path(&r->worker_context, *path);
	vec_foreach(probe, &r->config->probes) {
		char path[PATH_MAX];
		if (parse_file_probe(*probe, path))
			preload_path(&r->worker_context, path);
	}

	for (struct cursor c = buffer_cursor(&r->command.file_paths); c.left;)
		preload_path(&r->worker_context, cursor_string(&c));
}

// A cgroup or a host can have thousands of files, so the wait for those is short. It is
// extended while a runtime's BPF code is loading. That takes longer than an unwind table,
// and until it completes all stacks of that runtime would be truncated.
static void wait_for_preload(struct recorder *r)
{
	if (r->config->command || r->config->pids.count) {
		recorder_wait_for_workers(r, TARGET_PRELOAD_TIMEOUT_NS);
		return;
	}
	uint32_t steps = 0;
	for (int i = 0; i < PRELOAD_WAITS_MAX; i++) {
		recorder_wait_for_workers(r, PRELOAD_TIMEOUT_NS);
		if (!loader_was_busy(sampler_get_loader(r->worker_context.sampler), &steps))
			return;
	}
}

static int begin_sampling(struct recorder *r, struct target_list *running)
{
	file_registry_init(&r->registry, &r->worker_context, &r->workers);
	ring_consumer_init(&r->consumer, &r->registry, &r->kernel);
	r->consumer.counters = &r->config->counters;
	r->consumer.allocations = &r->allocations;
	r->consumer.probe_names = r->config->probes.items;
	if (r->worker_context.incidents[INCIDENT_EXAMINER_FAILED])
		return log_errno(
			-ECHILD,
			"bobbin-examine cannot run jobs; it requires fork, timer_create, prlimit64 and seccomp filters to be allowed");
	if (r->config->check)
		return 0;

	history_start_preload(&r->history, &r->registry);
	preload_configured_files(r);
	allocation_tracker_start(&r->allocations, &r->workers);
	file_registry_start_preload(&r->registry, running);
	wait_for_preload(r);
	malloc_trim(0);
	spool_writer_mark_start(r->worker_context.spool);
	int error = sampler_start(r->worker_context.sampler);
	if (error < 0)
		return error;
	if (r->config->command) {
		sampler_wait_for_random_phase(r->worker_context.sampler);
		spool_writer_mark_start(r->worker_context.spool);
	}
	spool_writer_mark_running(r->worker_context.spool);
	notifier_send(&r->notifier, "READY=1");
	child_command_release(&r->command);
	return 0;
}

int recorder_start(struct recorder *r, const struct config *config)
{
	r->config = config;
	r->command = CHILD_COMMAND_NONE;
	r->worker_context.examiner = &r->examiner;
	r->worker_context.names_only = config->names_only;
	host_identify(&r->host);
	notifier_init(&r->notifier);

	int error = privileges_check() ?: host_check(&r->host, config->frequency_hz);
	error = error ?: check_preloads(config) ?: attach_check_config(config);
	error = error ?: fork_command(r) ?: prepare_process(r) ?: open_pids(r);
	error = error ?: examiner_client_start(&r->examiner);

	_cleanup_vec_ struct target_list running = {};
	error = error ?: open_sampler(r, &running) ?: add_allocation_targets(r, &running);
	error = error ?: sampler_release_bpf_object(r->worker_context.sampler) ?: open_spool(r);
	error = error ?: privileges_confine(config);
	error = error ?: begin_sampling(r, &running);
	if ((error < 0 || config->check) && r->worker_context.sampler)
		sampler_detach_events(r->worker_context.sampler);
	return error;
}
