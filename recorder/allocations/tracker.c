#include "recorder/allocations/tracker.h"

#include <poll.h>
#include <time.h>

#include "common/log.h"
#include "recorder/sampler/attach.h"
#include "recorder/sampler/bpf_object.h"
#include "recorder/system/syscalls.h"

#define PROCESSES_MAX 32768 // queued or attached
#define RUNNING_TASKS_MAX 16
#define SCAN_PAUSE_NS (2 * NS_PER_MS) // for the event loop to drain the ring

// While `is_running`, a worker thread owns `attached`, `paths` and `is_updating`.
struct tracked_process {
	struct task task;
	struct allocation_tracker *tracker;
	struct attached_process attached;
	struct buffer paths;  // of a command that has not started
	struct target target; // for the next task
	bool has_go_heap;     // as of the last task
	bool is_queued, is_running;
	bool needs_update, is_updating; // a task that is not updating only detaches
};

static void start_queued_tasks(struct allocation_tracker *t);

void allocation_tracker_init(struct allocation_tracker *t, struct worker_context *worker_context)
{
	const struct sampler_bpf *bpf = sampler_get_bpf_object(worker_context->sampler);
	*t = (struct allocation_tracker){
		.context = {
			worker_context,
			{ worker_context->examiner, PTHREAD_MUTEX_INITIALIZER },
			dup(bpf_program__fd(bpf->progs.on_allocation)),
			dup(bpf_map__fd(bpf->maps.allocation_sites)),
			dup(bpf_map__fd(bpf->maps.heap_sources)),
		},
		.is_enabled = true,
		.scan_link_fd = dup(bpf_link__fd(bpf->links.scan_heaps)),
		.may_scan = true,
	};
	sampler_get_shared(worker_context->sampler)->heap_generation = 1;
}

// ---- Heap snapshots

static void scan_task_run(struct task *task)
{
	const struct allocation_tracker *t =
		(void *)((char *)task - offsetof(struct allocation_tracker, scan_task));
	struct shared *shared = sampler_get_shared(t->context.worker_context->sampler);
	for (;;) {
		attach_run_scan(t->scan_link_fd);
		if (!__atomic_exchange_n(&shared->heap_scan_is_paused, false, __ATOMIC_RELAXED))
			return;
		nanosleep(&(struct timespec){ .tv_nsec = SCAN_PAUSE_NS }, NULL);
	}
}

static void scan_task_finish(struct task *task)
{
	task->run = NULL;
}

// A scan visits every task of the host, so there is at most one for each tick.
static void start_scan_if_due(struct allocation_tracker *t)
{
	struct shared *shared = sampler_get_shared(t->context.worker_context->sampler);
	if (!t->scan_is_due || !t->may_scan || t->scan_task.run || !shared->started_boot_ns)
		return;
	t->scan_task = (struct task){ scan_task_run, scan_task_finish };
	if (workers_start(t->workers, &t->scan_task) < 0)
		t->scan_task.run = NULL;
	else
		t->scan_is_due = t->may_scan = false;
}

void allocation_tracker_snapshot_heaps(struct allocation_tracker *t)
{
	if (!t->is_enabled)
		return;
	sampler_get_shared(t->context.worker_context->sampler)->heap_generation++;
	vec_foreach(process, &t->processes)
		t->scan_is_due |= (*process)->has_go_heap;
	t->may_scan = true;
	start_scan_if_due(t);
}

// ---- Processes

static bool has_exited(int pidfd)
{
	return pidfd < 0 || poll(&(struct pollfd){ pidfd, POLLIN }, 1, 0) > 0;
}

static void process_task_run(struct task *task)
{
	struct tracked_process *p = (struct tracked_process *)task;
	struct attachment_context *context = &p->tracker->context;
	struct attached_process *attached = &p->attached;
	if (!p->is_updating || has_exited(attached->pidfd)) {
		attached_process_detach(context, attached);
		closep(&attached->pidfd);
		attached->has_go_heap = false;
	}
	// The pid of an exited process may have been reused by the target that was reported.
	if (attached->pidfd < 0 && p->is_updating)
		attached->pidfd = sys_pidfd_open((pid_t)attached->target.pid);
	if (attached->pidfd >= 0 && !p->paths.size)
		attached_process_update(context, attached);
	for (struct cursor c = buffer_cursor(&p->paths); attached->pidfd >= 0 && c.left;)
		attached_process_add_path(context, attached, cursor_string(&c));
	buffer_deinit(&p->paths);
}

// Frees `p` unless it has attachments or queued work.
static void release_process(struct allocation_tracker *t, struct tracked_process *p)
{
	t->scan_is_due |= p->attached.has_go_heap && !p->has_go_heap;
	p->has_go_heap = p->attached.has_go_heap;
	if (p->attached.files.count || p->is_queued)
		return;
	vec_foreach(other, &t->processes)
		if (*other == p)
			*other = t->processes.items[--t->processes.count];
	closep(&p->attached.pidfd);
	vec_deinit(&p->attached.files);
	free(p);
}

static void process_task_finish(struct task *task)
{
	struct tracked_process *p = (struct tracked_process *)task;
	struct allocation_tracker *t = p->tracker;
	p->is_running = false;
	t->running_count--;
	release_process(t, p);
	start_scan_if_due(t);
	start_queued_tasks(t);
}

static void prepare_task(struct allocation_tracker *t, struct tracked_process *p)
{
	p->attached.target = p->target;
	p->is_updating = p->needs_update && !t->is_stopping;
	p->is_queued = false;
}

static void start_queued_tasks(struct allocation_tracker *t)
{
	vec_foreach(process, &t->processes) {
		struct tracked_process *p = *process;
		if (!t->workers || t->running_count == RUNNING_TASKS_MAX)
			return;
		if (!p->is_queued || p->is_running)
			continue;
		prepare_task(t, p);
		p->is_running = workers_start(t->workers, &p->task) == 0;
		p->is_queued = !p->is_running; // until the next tick
		p->needs_update &= p->is_queued;
		t->running_count += p->is_running;
	}
}

static struct tracked_process *get_or_add_process(struct allocation_tracker *t, uint32_t pid)
{
	vec_foreach(process, &t->processes)
		if ((*process)->target.pid == pid)
			return *process;
	struct tracked_process *p = NULL;
	if (t->processes.count < PROCESSES_MAX && vec_reserve(&t->processes, 1) == 0)
		p = malloc(sizeof(*p));
	if (!p)
		return NULL;
	*p = (struct tracked_process){ { process_task_run, process_task_finish },
				       t,
				       { .pidfd = -1 } };
	return t->processes.items[t->processes.count++] = p;
}

static void queue_update(struct allocation_tracker *t, struct target target, struct cursor paths)
{
	struct tracked_process *p = get_or_add_process(t, target.pid);
	if (!p) {
		worker_context_count_incident(t->context.worker_context,
					      INCIDENT_ALLOCATIONS_UNATTACHED);
		return;
	}
	p->target = target;
	p->is_queued = p->needs_update = true;
	if (paths.left)
		buffer_append(&p->paths, paths.pos, paths.left);
	if (t->workers || process_uprobes_have_links())
		return;
	prepare_task(t, p);
	p->needs_update = false;
	process_task_run(&p->task);
	release_process(t, p);
}

void allocation_tracker_add_running(struct allocation_tracker *t, const struct target_list *running)
{
	for (size_t i = 0; i < running->count; i++)
		queue_update(t, running->items[i], (struct cursor){});
}

void allocation_tracker_add_command(struct allocation_tracker *t, uint32_t command_pid,
				    struct cursor command_paths)
{
	if (command_paths.left)
		queue_update(t, (struct target){ command_pid, command_pid }, command_paths);
}

void allocation_tracker_start(struct allocation_tracker *t, struct workers *workers)
{
	t->workers = workers;
	start_queued_tasks(t);
}

void allocation_tracker_handle_record(struct allocation_tracker *t,
				      const struct process_record *record)
{
	if (record->event == PROCESS_MAPPINGS_CHANGED && !t->is_stopping) {
		queue_update(t, (struct target){ record->pid, record->tid }, (struct cursor){});
		start_queued_tasks(t);
	}
	if (record->event == PROCESS_GO_SAMPLING_OFF &&
	    attachment_context_count_incident(&t->context, INCIDENT_GO_SAMPLING_OFF))
		log_warning("%.*s (process %u) " GO_SAMPLING_OFF_ADVICE, COMM_BYTES, record->name,
			    record->pid);
}

void allocation_tracker_tick(struct allocation_tracker *t)
{
	if (!t->is_enabled)
		return;
	vec_foreach(process, &t->processes) {
		struct tracked_process *p = *process;
		p->is_queued = p->is_queued || (!p->is_running && has_exited(p->attached.pidfd));
	}
	start_queued_tasks(t);
	t->may_scan = true;
	start_scan_if_due(t);
}

// Each detachment waits for RCU grace periods, so they run in parallel instead of one by one at
// exit.
void allocation_tracker_stop(struct allocation_tracker *t)
{
	t->is_stopping = true;
	vec_foreach(process, &t->processes)
		(*process)->is_queued = true;
	start_queued_tasks(t);
}
