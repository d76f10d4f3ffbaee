// The BPF programs: the CPU sampler, the tracepoints that track targets, and the programs that the
// recorder runs with BPF_PROG_RUN to query the kernel.
#include "bpf/events/goroutines.h"
#include "bpf/events/heap_scan.h"
#include "bpf/events/off_cpu.h"
#include "bpf/events/page_faults.h"
#include "bpf/events/probes.h"
#include "bpf/events/resident.h"
#include "bpf/events/timer_losses.h"
#include "bpf/events/wakers.h"
#include "bpf/unwind/kernel_stack.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

DEFINE_SCRATCH(exec_scratch, struct file_record)
DEFINE_SCRATCH(query_scratch, struct vma_scratch)

SEC("perf_event")
int on_timer(void *ctx)
{
	tail_call_reloaded_program(ctx, &timer_programs, 0);
	struct task_struct *task = bpf_get_current_task_btf();
	struct walk *w = walks_get(0);
	struct task_state *state = w ? target_get_state(task, true, &w->fallback_state) : NULL;
	if (!state || state->before_exec)
		return 0;

	if (settings.memory)
		process_watch_mappings(task);
	bool in_kernel = cpu_was_in_kernel(ctx);
	sample_begin(w, task, state, SAMPLE_CPU);
	w->record.value = settings.period_ns;
	timer_check_for_skips(w, task, state, in_kernel);
	if (in_kernel && unlikely(!kernel_stack_unwind(w, task, ctx)))
		sample_add_kernel_stack(w, bpf_get_stack(ctx, w->words, 8 * KERNEL_FRAMES_MAX, 0),
					0);
	sample_add_user_stack(w, task, in_kernel, &state->mapping_cache);
	state->next_otel_search_ns = w->next_otel_search_ns;
	sample_send(w);
	return 0;
}

// Unlike sched_process_fork, this tracepoint also fires for io_uring worker threads.
SEC("tp_btf/task_newtask")
int on_new_task(__u64 *args)
{
	struct task_state *parent =
		bpf_task_storage_get(&tasks, bpf_get_current_task_btf(), NULL, 0);
	if (parent && !parent->before_exec)
		task_mark((void *)args[0]);
	return 0;
}

// Reports a new executable, so that its unwind table is built before its first sample.
SEC("tp_btf/sched_process_exec")
int on_exec(void *args)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct file_record *record = exec_scratch_get(0);
	if (!record ||
	    (settings.target == TARGET_MARKED && !bpf_task_storage_get(&tasks, task, NULL, 0)) ||
	    !task_passes_filter(task))
		return 0;
	struct task_state *state = settings.marks_tasks ? task_mark(task) : NULL;
	if (state)
		state->before_exec = false;
	// The kernel removes a task's perf events when an exec changes its credentials.
	if (bpf_core_field_exists(task->perf_event_ctxp) && shared.has_target_uprobes &&
	    !BPF_CORE_READ(task, perf_event_ctxp))
		counter_increment(COUNT_PROBE_DETACHED);

	struct file *file = BPF_CORE_READ(task, mm, exe_file);
	if (!file_key_read(file, &record->key))
		return 0;
	record->id = file_get_id(&record->key);
	if (record->id != FILE_UNKNOWN && file_get_slot(record->id)->state == TABLE_UNKNOWN)
		file_record_send(record, (__u64)file);
	return 0;
}

// A CPU that goes offline loses its perf event permanently, so the recorder must reopen it.
SEC("tp_btf/cpuhp_exit")
int on_cpu_change(__u64 *args)
{
	shared.cpu_changed[args[0] % CPUS_MAX] = true;
	shared.cpus_changed = true;
	return 0;
}

// Writes a (pid, tid) pair for each target that is already running, and marks the task if
// settings.marks_tasks is set.
SEC("iter/task")
int find_targets(struct bpf_iter__task *ctx)
{
	struct task_struct *task = ctx->task;
	if (!task)
		return 0;
	if (settings.target == TARGET_MARKED ? !task_descends_from_root(task)
					     : !task_is_selected(task))
		return 0;
	struct task_state *state = settings.marks_tasks ? task_mark(task) : NULL;
	if (state && settings.off_cpu && !task_is_on_cpu(task))
		off_cpu_begin(&state->off_cpu, task, task->__state, 1);

	__u32 ids[] = { task_get_pid(task->group_leader), task_get_pid(task) };
	if (task->mm && !task_is_excluded(task))
		bpf_seq_write(ctx->meta->seq, ids, sizeof(ids));
	return 0;
}

// ---- Run by the recorder, in its own context

SEC("syscall")
int detect_kernel_environment(void *ctx)
{
	struct pid *pid = BPF_CORE_READ((struct task_struct *)bpf_get_current_task(), thread_pid);
	shared.pid_level = BPF_CORE_READ(pid, level);
	struct upid *upid = pid_get_upid(pid, shared.pid_level);
	shared.pid_namespace = (__u64)BPF_CORE_READ(upid, ns);

	// Without the helper, the recorder reads /proc/kallsyms.
	if (!bpf_core_enum_value_exists(enum bpf_func_id, BPF_FUNC_kallsyms_lookup_name))
		return 0;

	// These lookups fail and leave zeros if kernel addresses are hidden from the recorder.
	char start[] = "_stext", end[] = "_etext";
	bpf_kallsyms_lookup_name(start, sizeof(start), 0, &shared.kernel_start);
	bpf_kallsyms_lookup_name(end, sizeof(end), 0, &shared.kernel_end);
	kernel_stack_init();
	char first[] = "__sched_text_start", last[] = "__sched_text_end";
	if (settings.off_cpu) {
		bpf_kallsyms_lookup_name(first, sizeof(first), 0, &shared.scheduler_start);
		bpf_kallsyms_lookup_name(last, sizeof(last), 0, &shared.scheduler_end);
	}
	if (settings.wakers)
		wakers_init();
	return 0;
}

// args[0] is the file descriptor of a cgroup directory, and args[1] the index of the entry of
// shared.cgroups to fill in.
SEC("raw_tp")
int resolve_cgroup(__u64 *args)
{
	struct file *file = get_open_file(args[0]);
	struct kernfs_node *node = BPF_CORE_READ(file, f_inode, i_private);
	struct cgroup *cgroup = BPF_CORE_READ(node, priv);

	__u64 index = args[1];
	if (!cgroup || index > EXCLUSIONS_MAX)
		return false;
	struct cgroup_ref *ref = &shared.cgroups[index];
	ref->id = BPF_CORE_READ(node, id);
	ref->hierarchy = BPF_CORE_READ(cgroup, root, hierarchy_id);
	ref->level = BPF_CORE_READ(cgroup, level);
	ref->path_hash = cgroup_hash_path(cgroup);
	return true;
}

// args[0] is an O_PATH descriptor. Returns whether opening its file would break a lease.
SEC("raw_tp")
int check_lease(__u64 *args)
{
	return file_has_write_lease(get_open_file(args[0]));
}

// args[0] is an address at which the recorder has mapped a file, and args[1] is whether to assign
// the file a slot.
SEC("raw_tp")
int describe_file(__u64 *args)
{
	struct task_struct *task = (void *)bpf_get_current_task();
	struct file_record *record = &shared.describe_result;
	struct vma_scratch *s = query_scratch_get(0);
	if (!s || !vma_find(s, (__u64)BPF_CORE_READ(task, mm), args[0]) ||
	    !file_key_read((void *)s->found.file, &record->key))
		return false;

	record->id = args[1] ? file_get_id(&record->key) : FILE_UNKNOWN;
	record->start = s->found.start;
	record->end = s->found.end;
	file_describe(record, s->found.file);
	return true;
}
