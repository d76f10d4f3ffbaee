#include "recorder/sampler/runtime_loader.h"

#include <bpf/bpf.h>
#include <malloc.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "bpf/abi/runtime_list.h"
#include "common/io.h"
#include "common/log.h"
#include "common/vec.h"
#include "recorder/sampler/attach.h"
#include "recorder/sampler/bpf_object.h"
#include "recorder/system/privileges.h"
#include "recorder/system/syscalls.h"

#define NAME(runtime, name, ...) [runtime] = #name,
static const char *const NAMES[] = { EACH_RUNTIME(NAME) };

// ---- Loader process

#define SAMPLING_PROGRAM_COUNT (9 + TRACEPOINTS_MAX)

struct shared_map {
	char *name;
	int fd;
};

// State that persists across reloads.
struct loader_state {
	const struct config *config;
	struct settings settings;
	VEC(struct shared_map) maps;
	int scan_link_fd;
	int program_fds[SAMPLING_PROGRAM_COUNT]; // held open so that tools can attribute them
};

static int find_map_fd(const struct loader_state *state, const struct bpf_map *map)
{
	vec_foreach(saved, &state->maps)
		if (streq(saved->name, bpf_map__name(map)))
			return saved->fd;
	return -1;
}

// Saves the descriptors of new maps. Each load has its own .rodata, and shares all other maps.
static int save_maps(struct loader_state *state, const struct sampler_bpf *bpf)
{
	struct bpf_map *map;
	bpf_object__for_each_map(map, bpf->obj) {
		if (find_map_fd(state, map) >= 0 || !bpf_map__autocreate(map) ||
		    bpf_map__map_flags(map) & BPF_F_RDONLY_PROG)
			continue;
		struct shared_map saved = { strdup(bpf_map__name(map)), dup(bpf_map__fd(map)) };
		if (!saved.name || saved.fd < 0 || vec_push(&state->maps, saved) < 0) {
			free(saved.name);
			return -errno;
		}
	}
	return 0;
}

static int reuse_maps(const struct loader_state *state, struct sampler_bpf *bpf)
{
	struct bpf_map *map;
	int r = 0;
	bpf_object__for_each_map(map, bpf->obj) {
		int fd = find_map_fd(state, map);
		r = r ?: fd < 0 ? 0 : bpf_map__reuse_fd(map, fd);
	}
	return r;
}

// A reloaded sampling program, and the program array entry that its predecessor tail-calls.
struct reloaded_program {
	struct bpf_program *program;
	struct bpf_map *array; // NULL for the off-CPU scan, whose link is updated instead
	int index;
};

static int install_program(struct loader_state *state, const struct reloaded_program *s,
			   int *saved_fd)
{
	if (!bpf_program__autoload(s->program))
		return 0;
	int fd = bpf_program__fd(s->program);
	closep(saved_fd);
	*saved_fd = dup(fd);
	return s->array ? bpf_map_update_elem(bpf_map__fd(s->array), &s->index, &fd, BPF_ANY)
			: bpf_link_update(state->scan_link_fd, fd, NULL);
}

static int replace_sampling_programs(struct loader_state *state, struct sampler_bpf *bpf)
{
	const struct reloaded_program reloaded[SAMPLING_PROGRAM_COUNT] = {
		{ bpf->progs.on_timer, bpf->maps.timer_programs },
		{ bpf->progs.on_fault_end, bpf->maps.timer_programs, TAIL_CALL_FAULT },
		{ bpf->progs.on_counter, bpf->maps.timer_programs, TAIL_CALL_COUNTER },
		{ bpf->progs.scan_off_cpu },
		{ bpf->progs.on_resume, bpf->maps.raw_tp_programs, TAIL_CALL_RESUME },
		{ bpf->progs.on_resume_kprobe, bpf->maps.kprobe_programs, TAIL_CALL_RESUME },
		{ bpf->progs.on_waking, bpf->maps.waking_programs },
		{ bpf->progs.on_uprobe, bpf->maps.kprobe_programs, TAIL_CALL_UPROBE },
		{ bpf->progs.on_allocation, bpf->maps.allocation_programs },
		{ bpf->progs.on_tracepoint_0, bpf->maps.raw_tp_programs, TAIL_CALL_TRACEPOINT },
		{ bpf->progs.on_tracepoint_1, bpf->maps.raw_tp_programs, TAIL_CALL_TRACEPOINT + 1 },
		{ bpf->progs.on_tracepoint_2, bpf->maps.raw_tp_programs, TAIL_CALL_TRACEPOINT + 2 },
		{ bpf->progs.on_tracepoint_3, bpf->maps.raw_tp_programs, TAIL_CALL_TRACEPOINT + 3 },
	};
	struct bpf_program *program;
	bpf_object__for_each_program(program, bpf->obj) {
		bool is_sampling = false;
		for (size_t i = 0; i < SAMPLING_PROGRAM_COUNT; i++)
			is_sampling |= program == reloaded[i].program;
		if (!is_sampling)
			bpf_program__set_autoload(program, false);
	}

	int r = bpf_object__load(bpf->obj);
	for (size_t i = 0; i < SAMPLING_PROGRAM_COUNT && r == 0; i++)
		r = install_program(state, &reloaded[i], &state->program_fds[i]);
	return r;
}

static int reload_programs(struct loader_state *state, uint32_t runtimes)
{
	_cleanup_(sampler_bpf__destroyp) struct sampler_bpf *bpf =
		sampler_object_open(runtimes, attach_uses_scans(state->config));
	if (!bpf)
		return -errno;
	bpf->rodata->settings = state->settings;
	bpf->rodata->settings.is_reloaded = true;
	attach_configure_programs(bpf, state->config);
	sampler_object_select_runtimes(bpf, runtimes);
	int r = reuse_maps(state, bpf) ?: replace_sampling_programs(state, bpf);
	if (r < 0)
		return r;
	state->settings.runtimes = runtimes;
	return save_maps(state, bpf);
}

// The loader process must not hold the command's pipes, the perf events or the other links open.
static void close_unused_fds(struct loader_state *state, int socket_fd)
{
	int last = MAX(socket_fd, state->scan_link_fd);
	vec_foreach(map, &state->maps)
		last = MAX(last, map->fd);
	close_range(last + 1, UINT_MAX, 0);
	for (int fd = STDERR_FILENO + 1; fd < last; fd++) {
		bool is_used = fd == socket_fd || fd == state->scan_link_fd;
		vec_foreach(map, &state->maps)
			is_used |= fd == map->fd;
		if (!is_used)
			close(fd);
	}
}

static _Noreturn void run_loader_process(struct sampler_bpf *bpf, const struct config *config,
					 int socket_fd)
{
	prctl(PR_SET_NAME, "bobbin-load");
	struct loader_state state = { config, bpf->rodata->settings, .scan_link_fd = -1 };
	memset(state.program_fds, -1, sizeof(state.program_fds));
	if (bpf_program__autoload(bpf->progs.scan_off_cpu))
		state.scan_link_fd = dup(bpf_link__fd(bpf->links.scan_off_cpu));
	int r = save_maps(&state, bpf);
	sampler_bpf__destroy(bpf);
	close_unused_fds(&state, socket_fd);
	if (r < 0 || privileges_confine_loader(config) < 0)
		_exit(EXIT_FAILURE);

	for (uint8_t runtime; write_all(socket_fd, &r, sizeof(r)) == 0;) {
		malloc_trim(0);
		if (read_exact(socket_fd, 1, &runtime) < 0)
			break;
		uint32_t requested =
			state.settings.runtimes | (RUNTIME_BIT(runtime % 32) & RUNTIMES_ALL);
		r = requested == state.settings.runtimes ? 0 : reload_programs(&state, requested);
	}
	_exit(EXIT_SUCCESS);
}

// ---- Recorder process

static int await_result(const struct loader *l)
{
	int result;
	return read_exact(l->socket_fd, sizeof(result), &result) < 0 ? -ECHILD : result;
}

int loader_start(struct loader *l, struct sampler_bpf *bpf, const struct config *config)
{
	*l = (struct loader){ PTHREAD_MUTEX_INITIALIZER, bpf->rodata->settings.runtimes,
			      .socket_fd = -1, .pidfd = -1 };
	if (l->loaded == RUNTIMES_ALL)
		return 0;

	int sockets[2];
	pid_t pid = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets) ?: fork();
	if (pid < 0)
		return log_errno(-errno, "cannot start the BPF runtime loader process");
	if (pid == 0)
		run_loader_process(bpf, config, sockets[1]);
	close(sockets[1]);
	l->socket_fd = sockets[0];
	l->pidfd = sys_pidfd_open(pid);
	int r = l->pidfd < 0 ? -errno : await_result(l);
	return r < 0 ? log_errno(r, "the BPF runtime loader process failed to start") : 0;
}

void loader_stop(struct loader *l)
{
	siginfo_t info;
	if (shutdown(l->socket_fd, SHUT_RDWR) == 0)
		waitid(P_PIDFD, l->pidfd, &info, WEXITED);
}

bool loader_ensure_runtime(struct loader *l, enum runtime runtime)
{
	uint32_t bit = RUNTIME_BIT(runtime) & RUNTIMES_ALL;
	if (!bit)
		return true;

	pthread_mutex_lock(&l->lock);
	if (!((l->loaded | l->failed) & bit)) {
		__atomic_fetch_add(&l->sequence, 1, __ATOMIC_RELAXED);
		int r = write_all(l->socket_fd, &(uint8_t){ runtime }, 1) ?: await_result(l);
		__atomic_fetch_add(&l->sequence, 1, __ATOMIC_RELAXED);
		*(r < 0 ? &l->failed : &l->loaded) |= bit;
		if (r < 0 && r != -EPIPE && r != -ECHILD)
			log_warning(
				"cannot load the BPF code for %s (%s), so its processes will have only native frames; run 'bobbin record --check' for the verifier log",
				NAMES[runtime], strerror(-r));
	}
	bool is_loaded = l->loaded & bit;
	pthread_mutex_unlock(&l->lock);
	return is_loaded;
}

bool loader_was_busy(struct loader *l, uint32_t *sequence)
{
	uint32_t before = *sequence;
	*sequence = __atomic_load_n(&l->sequence, __ATOMIC_RELAXED);
	return *sequence != before || *sequence % 2;
}
