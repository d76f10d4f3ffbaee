// The kernel struct members that the programs read. libbpf relocates their offsets with the running
// kernel's BTF (CO-RE), so only names and types matter here. A suffix after "___" marks the
// definition in another kernel version.
#pragma once

#include <linux/bpf.h>
#include <linux/types.h>
#include <stdbool.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>

// The object is built with and without each of these.
#ifndef SCANS
#define SCANS 1	       // off-CPU scans of blocked threads
#define DIRECT_READS 1 // kernel reads without a helper call, through bpf_rdonly_cast()
#endif

#define PF_FORKNOEXEC 0x40
#define PF_IO_WORKER 0x10
#define PF_KTHREAD 0x200000
#define VM_EXEC 4
#define VM_SHARED 8
#define F_WRLCK 1
#define S_IFMT 0170000
#define S_IFREG 0100000

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct list_head {
	struct list_head *next;
};

struct timespec64 {
	__s64 tv_sec;
	long tv_nsec;
};

struct super_block {
	__u32 s_dev;
};

struct file_lock_context {
	struct list_head flc_lease;
};

struct file_lock_core { // from 6.9
	struct list_head flc_list;
	unsigned char flc_type;
};

struct file_lock {
	struct list_head fl_list;
	unsigned char fl_type;
};

struct inode {
	struct file_lock_context *i_flctx;
	unsigned short i_mode;
	struct super_block *i_sb;
	unsigned long i_ino;
	unsigned int i_nlink;
	long long i_size;
	__u32 i_generation;
	void *i_private;
	__s64 i_ctime_sec, i_mtime_sec; // from 6.11
	__u32 i_ctime_nsec, i_mtime_nsec;
};

struct inode___timespec {
	struct timespec64 i_ctime, __i_ctime; // renamed in 6.6
	struct timespec64 i_mtime, __i_mtime; // renamed in 6.7
};

struct qstr {
	const unsigned char *name;
};

struct dentry {
	struct dentry *d_parent;
	struct qstr d_name;
};

struct vfsmount {
	struct dentry *mnt_root;
};

struct mount {
	struct mount *mnt_parent;
	struct dentry *mnt_mountpoint;
	struct vfsmount mnt;
};

struct path {
	struct vfsmount *mnt;
	struct dentry *dentry;
};

struct file {
	struct inode *f_inode;
	struct path f_path;
};

struct fs_struct {
	struct path root;
};

struct fdtable {
	struct file **fd;
};

struct files_struct {
	struct fdtable *fdt;
};

struct rb_node {
	struct rb_node *rb_right, *rb_left;
};

struct rb_root {
	struct rb_node *rb_node;
};

struct maple_tree {
	void *ma_root;
};

struct maple_range_64 {
	unsigned long pivot[15];
	void *slot[16];
};

struct maple_arange_64 {
	unsigned long pivot[9];
	void *slot[10];
};

typedef struct {
	void *vdso;
} mm_context_t;

// A plain int became a seqcount_t in 6.14.
struct mm_struct___int_seq {
	int mm_lock_seq;
};

typedef struct seqcount {
	unsigned int sequence;
} seqcount_t;

struct mm_struct {
	seqcount_t mm_lock_seq;
	struct maple_tree mm_mt;
	struct rb_root mm_rb; // before 6.1 and RHEL 9.5
	unsigned long start_code, arg_start, env_start, env_end;
	unsigned long saved_auxv[1];
	mm_context_t context;
	struct file *exe_file;
};

struct vm_area_struct {
	unsigned long vm_start, vm_end, vm_flags, vm_pgoff;
	struct mm_struct *vm_mm;
	struct file *vm_file;
	struct vm_area_struct *vm_next; // these two exist if mm_rb does
	struct rb_node vm_rb;
};

struct kernfs_node {
	const char *name;
	__u64 id;
	void *priv;
};

struct cgroup_root {
	int hierarchy_id;
};

struct cgroup_subsys_state {
	struct cgroup *cgroup;
	struct cgroup_subsys_state *parent;
};

struct cgroup {
	struct cgroup_subsys_state self;
	int level;
	struct kernfs_node *kn;
	struct cgroup_root *root;
};

struct cgrp_cset_link {
	struct cgroup *cgrp;
	struct list_head cgrp_link;
};

struct css_set {
	struct cgroup *dfl_cgrp;
	struct list_head cgrp_links;
};

struct upid {
	int nr;
	struct pid_namespace *ns;
};

struct pid {
	unsigned int level;
	struct upid numbers[1];
};

typedef struct {
	__u32 val;
} kuid_t;

struct cred {
	kuid_t uid;
};

struct hrtimer {
	void *function;
};

struct hw_perf_event {
	struct hrtimer hrtimer;
	__u64 sample_period, interrupts;
};

struct perf_event_attr {
	__u64 config1;
};

struct perf_event {
	struct perf_event_attr attr;
	struct hw_perf_event hw;
};

struct sched_entity {
	__u64 sum_exec_runtime;
};

struct sched_info {
	unsigned long long run_delay;
};

struct task_struct {
	unsigned int __state;
	int on_cpu, pid;
	struct sched_entity se;
	struct sched_info sched_info;
	unsigned int flags;
	unsigned int in_execve : 1;
	struct mm_struct *mm;
	struct task_struct *real_parent, *group_leader;
	struct pid *thread_pid;
	__u64 start_boottime, self_exec_id;
	char comm[16];
	const struct cred *real_cred;
	struct fs_struct *fs;
	struct files_struct *files;
	struct css_set *cgroups;
	struct perf_event_context *perf_event_ctxp; // an array before 6.2
};

struct bpf_iter_meta {
	struct seq_file *seq;
};

struct bpf_iter__task {
	struct bpf_iter_meta *meta;
	struct task_struct *task;
};

#pragma clang attribute pop

enum maple_type {
	maple_leaf_64 = 1,
	maple_arange_64 = 3,
};

#if DIRECT_READS
extern void *bpf_rdonly_cast(const void *address, __u32 type_id) __ksym;

// The kernel handles faults on a load through a BTF-typed pointer of any type: the result is 0.
#define kernel_load(type, address)                                        \
	(*(const volatile type *)bpf_rdonly_cast((const void *)(address), \
						 bpf_core_type_id_kernel(struct timespec64)))

// `size` must be 1, 2, 4 or 8.
static __always_inline void kernel_read(void *to, __u32 size, const void *from)
{
	__u64 value = size == 8	  ? kernel_load(__u64, from)
		      : size == 4 ? kernel_load(__u32, from)
		      : size == 2 ? kernel_load(__u16, from)
				  : kernel_load(__u8, from);
	if (size == 8)
		__builtin_memcpy(to, &value, 8);
	else if (size == 4)
		__builtin_memcpy(to, &value, 4);
	else if (size == 2)
		__builtin_memcpy(to, &value, 2);
	else
		__builtin_memcpy(to, &value, 1);
}

// Unreadable words are set to 0.
static __always_inline void kernel_read_words(__u64 *to, __u64 count, __u64 from)
{
#pragma nounroll
	for (__u64 i = 0; i < count; i++)
		to[i] = kernel_load(__u64, from + 8 * i);
}

// BPF_CORE_READ() expands to this macro.
#undef bpf_core_read
#define bpf_core_read(to, size, from) kernel_read(to, size, __builtin_preserve_access_index(from))
#else
static __always_inline void kernel_read_words(__u64 *to, __u64 count, __u64 from)
{
	bpf_probe_read_kernel(to, 8 * count, (void *)from);
}
#endif
