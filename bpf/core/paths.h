// Copies the paths of files and cgroups while the task that refers to them is still alive.
#pragma once

#include "bpf/core/task_filter.h"

#define PATH_COMPONENTS_MAX 128

struct path_walk {
	struct reversed_path *out;
	struct dentry *dentry, *root_dentry;
	struct mount *mount, *root_mount;
	struct cgroup *cgroup;
};

// Returns whether `component` fitted in `out`.
static __always_inline bool path_append(struct reversed_path *out, const void *component)
{
	__u64 offset = out->size;
	barrier_var(offset);
	if (offset >= PATH_BYTES)
		return false;
	long n = bpf_probe_read_kernel_str(out->components + offset, 256, component);
	if (n <= 0 || offset + n >= PATH_BYTES)
		return false;
	out->size = offset + n;
	return true;
}

static __always_inline struct mount *get_mount(struct vfsmount *mnt)
{
	return (void *)mnt - bpf_core_field_offset(struct mount, mnt);
}

static long file_path_callback(__u32 index, struct path_walk *w)
{
	struct dentry *dentry = w->dentry;
	struct mount *mount = w->mount;
	bool done = dentry == w->root_dentry && mount == w->root_mount;

	if (!done && dentry == BPF_CORE_READ(mount, mnt.mnt_root)) {
		w->dentry = BPF_CORE_READ(mount, mnt_mountpoint);
		w->mount = BPF_CORE_READ(mount, mnt_parent);
		done = w->mount == mount;
	} else if (!done) {
		if (!path_append(w->out, BPF_CORE_READ(dentry, d_name.name)))
			return 1;
		w->dentry = BPF_CORE_READ(dentry, d_parent);
		done = w->dentry == dentry; // for example a memfd
	}
	w->out->truncated = !done;
	return done;
}

// The path is relative to the sampled task's root directory.
BPF_GLOBAL_FUNC int file_read_path(__u64 file_address, struct reversed_path *out)
{
	if (!out)
		return 0;
	struct file *file = (void *)file_address;
	struct task_struct *task = get_sampled_task();
	struct fs_struct *fs = BPF_CORE_READ(task, fs);
	struct path_walk w = {
		.out = out,
		.dentry = BPF_CORE_READ(file, f_path.dentry),
		.mount = get_mount(BPF_CORE_READ(file, f_path.mnt)),
		.root_dentry = BPF_CORE_READ(fs, root.dentry),
		.root_mount = get_mount(BPF_CORE_READ(fs, root.mnt)),
	};
	out->size = out->truncated = 0;
	if (file)
		bpf_loop(PATH_COMPONENTS_MAX, file_path_callback, &w, 0);
	return 0;
}

static long cgroup_path_callback(__u32 index, struct path_walk *w)
{
	struct cgroup *cgroup = w->cgroup;
	w->cgroup = cgroup_get_parent(cgroup);
	w->out->truncated = w->cgroup != NULL;
	return !w->out->truncated || !path_append(w->out, BPF_CORE_READ(cgroup, kn, name));
}

static __always_inline __u64 cgroup_get_depth(struct cgroup *cgroup)
{
	return (__u32)BPF_CORE_READ(cgroup, level);
}

// The path is relative to the hierarchy's root, regardless of the cgroup namespace. With several
// hierarchies the deepest cgroup is used, because it is the one that distinguishes containers.
BPF_GLOBAL_FUNC int cgroup_read_path(struct reversed_path *out)
{
	if (!out)
		return 0;
	struct task_struct *task = get_sampled_task();
	struct css_set *set = BPF_CORE_READ(task, cgroups);
	struct path_walk w = { .out = out, .cgroup = BPF_CORE_READ(set, dfl_cgrp) };

	struct list_head *link = NULL;
	for (int i = 0; i < HIERARCHIES_MAX; i++) {
		struct cgroup *cgroup = cgroup_next(set, &link);
		if (!cgroup)
			break;
		if (cgroup_get_depth(cgroup) > cgroup_get_depth(w.cgroup))
			w.cgroup = cgroup;
	}
	out->size = out->truncated = 0;
	bpf_loop(PATH_COMPONENTS_MAX, cgroup_path_callback, &w, 0);
	return 0;
}
