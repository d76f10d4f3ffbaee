// Selects the tasks to profile, and translates their ids to the recorder's PID namespace.
#pragma once

#include "bpf/core/user_memory.h"

#define HIERARCHIES_MAX 16
#define CGROUP_DEPTH_MAX 64
#define CGROUP_PATH_CHUNKS_MAX 1024
#define PROCESS_DEPTH_MAX 65536

static __always_inline struct upid *pid_get_upid(struct pid *pid, __u64 level)
{
	return (void *)pid + bpf_core_field_offset(struct pid, numbers) +
	       level * bpf_core_type_size(struct upid);
}

// Returns the id of `task` in the recorder's PID namespace, or 0 if the task is outside that
// namespace or has been reaped.
static __always_inline __u32 task_get_pid(struct task_struct *task)
{
	struct pid *pid = BPF_CORE_READ(task, thread_pid);
	if (!pid || BPF_CORE_READ(pid, level) < shared.pid_level)
		return 0;
	struct upid *upid = pid_get_upid(pid, shared.pid_level);
	return (__u64)BPF_CORE_READ(upid, ns) == shared.pid_namespace ? BPF_CORE_READ(upid, nr) : 0;
}

static __always_inline struct cgroup *cgroup_get_parent(struct cgroup *cgroup)
{
	return BPF_CORE_READ(cgroup, self.parent, cgroup);
}

// Iterates over the cgroups of `set`, one for each hierarchy. Advances *link, which starts as NULL,
// and returns the next cgroup, or NULL at the end.
static __always_inline struct cgroup *cgroup_next(struct css_set *set, struct list_head **link)
{
	struct list_head *head = (void *)set + bpf_core_field_offset(struct css_set, cgrp_links);
	struct list_head *from = *link ?: head;
	*link = BPF_CORE_READ(from, next);
	struct cgrp_cset_link *entry =
		(void *)*link - bpf_core_field_offset(struct cgrp_cset_link, cgrp_link);
	return *link && *link != head ? BPF_CORE_READ(entry, cgrp) : NULL;
}

static __always_inline __u64 css_set_get_cgroup(__u64 css_set, __u32 hierarchy)
{
	struct css_set *set = (void *)css_set;
	if (!hierarchy)
		return (__u64)BPF_CORE_READ(set, dfl_cgrp);

	struct list_head *link = NULL;
	for (int i = 0; i < HIERARCHIES_MAX; i++) {
		struct cgroup *cgroup = cgroup_next(set, &link);
		if (!cgroup || (__u32)BPF_CORE_READ(cgroup, root, hierarchy_id) == hierarchy)
			return (__u64)cgroup;
	}
	return 0;
}

struct path_hash_state {
	struct cgroup *cgroup;
	__u64 offset, hash;
};

// Hashes the next 8 bytes of the cgroup's name, and moves to the parent at the end of the name.
static long path_hash_callback(__u32 index, struct path_hash_state *h)
{
	struct cgroup *cgroup = h->cgroup;
	if (!BPF_CORE_READ(cgroup, level))
		return 1;
	__u64 chunk[2] = {};
	long size = bpf_probe_read_kernel_str(chunk, sizeof(*chunk) + 1,
					      BPF_CORE_READ(cgroup, kn, name) + h->offset);
	h->hash = (h->hash ^ h->hash >> 29 ^ chunk[0]) * HASH_MULTIPLIER;
	h->offset += sizeof(*chunk);
	if (size <= (long)sizeof(*chunk)) {
		h->cgroup = cgroup_get_parent(cgroup);
		h->offset = 0;
	}
	return 0;
}

static __always_inline __u64 cgroup_hash_path(struct cgroup *cgroup)
{
	struct path_hash_state h = { cgroup };
	bpf_loop(CGROUP_PATH_CHUNKS_MAX, path_hash_callback, &h, 0);
	return h.hash;
}

// Cgroup ids are never reused, so a cached result never becomes stale.
static __always_inline bool cgroup_has_path(struct cgroup *cgroup, struct cgroup_ref *ref)
{
	__u64 id = BPF_CORE_READ(cgroup, kn, id);
	if (id == ref->id)
		return true;
	// A cgroup's files also consume ids, so cgroup ids have a regular stride and need hashing.
	__u64 *mismatched =
		&ref->mismatched_ids[(id * HASH_MULTIPLIER >> 32) % CGROUP_MISMATCH_CACHE_SIZE];
	if (id == *mismatched || (__u32)BPF_CORE_READ(cgroup, level) != ref->level)
		return false;
	bool has_path = cgroup_hash_path(cgroup) == ref->path_hash;
	*(has_path ? &ref->id : mismatched) = id;
	return has_path;
}

BPF_GLOBAL_FUNC int css_set_is_under_cgroup(__u64 css_set, struct cgroup_ref *ref)
{
	if (!ref)
		return false;
	struct cgroup *cgroup = (void *)css_set_get_cgroup(css_set, ref->hierarchy);
	for (int i = 0; i < CGROUP_DEPTH_MAX; i++) {
		if ((__u32)BPF_CORE_READ(cgroup, level) <= ref->level)
			break;
		cgroup = cgroup_get_parent(cgroup);
	}
	return cgroup_has_path(cgroup, ref);
}

static __always_inline bool task_is_under_cgroup(struct task_struct *task, __u32 cgroup_index)
{
	return css_set_is_under_cgroup((__u64)BPF_CORE_READ(task, cgroups),
				       &shared.cgroups[cgroup_index]);
}

static __always_inline bool task_is_excluded(struct task_struct *task)
{
	for (__u32 i = 0; i < EXCLUSIONS_MAX && i < settings.excluded_uid_count; i++)
		if (BPF_CORE_READ(task, real_cred, uid.val) == settings.excluded_uids[i])
			return true;
	for (__u32 i = 0; i < EXCLUSIONS_MAX && i < settings.excluded_cgroup_count; i++)
		if (task_is_under_cgroup(task, 1 + i))
			return true;
	return false;
}

// For TARGET_CGROUP and TARGET_ALL.
static __always_inline bool task_is_selected(struct task_struct *task)
{
	if (settings.target == TARGET_CGROUP)
		return task_is_under_cgroup(task, 0);
	return !shared.pid_level || task_get_pid(task);
}

// For a task that has a task_state. The scanning thread is not a target while it unwinds another
// task.
static __always_inline bool task_passes_filter(struct task_struct *task)
{
	return (settings.target == TARGET_MARKED || task_is_selected(task)) &&
	       !task_is_excluded(task) && !is_scanning();
}

// Returns the task_state of `task`, or NULL if it is not a target. If the state cannot be
// allocated, `fallback` is used for this sample; if that is NULL, the sample is counted as lost.
static __always_inline struct task_state *
target_get_state(struct task_struct *task, bool may_allocate, struct task_state *fallback)
{
	if (settings.target == TARGET_MARKED) {
		struct task_state *state = bpf_task_storage_get(&tasks, task, NULL, 0);
		return state && task_passes_filter(task) ? state : NULL;
	}

	// A task never changes its PID namespace, so one that has a state needs no second check.
	struct task_state *state = settings.target == TARGET_ALL && !settings.marks_tasks
					   ? bpf_task_storage_get(&tasks, task, NULL, 0)
					   : NULL;
	if (state)
		return task_is_excluded(task) ? NULL : state;
	if (!task_passes_filter(task))
		return NULL;
	state = bpf_task_storage_get(&tasks, task, NULL,
				     may_allocate ? BPF_LOCAL_STORAGE_GET_F_CREATE : 0);
	if (!state && fallback)
		*fallback = (struct task_state){};
	else if (!state)
		counter_increment(COUNT_NO_MEMORY);
	return state ?: fallback;
}

static __always_inline struct task_state *task_mark(struct task_struct *task)
{
	struct task_state *state =
		bpf_task_storage_get(&tasks, task, NULL, BPF_LOCAL_STORAGE_GET_F_CREATE);
	if (!state)
		counter_increment(COUNT_CHILD_UNMARKED);
	return state;
}

// The barrier retains the mask. Linux 6.1 does not derive the bounds of a 64-bit OR.
static __always_inline __u32 get_root_pid(__u64 index)
{
	barrier_var(index);
	return shared.root_pids[index % ROOT_PIDS_MAX];
}

// A binary search.
BPF_GLOBAL_FUNC int pid_is_root(__u32 pid)
{
	__u64 index = 0;
	for (int bit = ROOT_PID_BITS - 1; bit >= 0; bit--) {
		__u64 pivot = get_root_pid(index + (1u << bit));
		// Adds the bit if pivot >= pid. A branch would make the verifier follow every path.
		__u64 difference = pid - pivot - 1;
		barrier_var(difference);
		index += difference >> 63 << bit;
	}
	return pid && get_root_pid(index) == pid;
}

struct ancestor_search {
	struct task_struct *task;
	bool found;
};

static long ancestor_search_callback(__u32 index, struct ancestor_search *a)
{
	struct task_struct *task = a->task;
	__u32 pid = task_get_pid(BPF_CORE_READ(task, group_leader));
	a->found = pid_is_root(pid);
	a->task = BPF_CORE_READ(task, real_parent);
	return a->found || !pid;
}

static __always_inline bool task_descends_from_root(struct task_struct *task)
{
	struct ancestor_search a = { task };
	bpf_loop(PROCESS_DEPTH_MAX, ancestor_search_callback, &a, 0);
	return a.found;
}
