// Computes a mapped file's key, assigns its slot in the file table, and sends the file_record that
// makes the recorder examine it.
#pragma once

#include "bpf/core/hash.h"
#include "bpf/core/paths.h"

// The top bits of i_ctime_nsec are flags, which even stat() sets (multigrain timestamps, 6.13).
#define NANOSECONDS_MASK 0x3fffffff

static __always_inline __u64 make_timestamp_ns(__u64 seconds, __u64 nanoseconds)
{
	return seconds * 1000000000 + (nanoseconds & NANOSECONDS_MASK);
}

#define INODE_TIME_NS(inode, time)                                                      \
	({                                                                              \
		struct inode___timespec *old_ = (void *)(inode);                        \
		__u64 ns_;                                                              \
		if (bpf_core_field_exists((inode)->time##_sec))                         \
			ns_ = make_timestamp_ns(BPF_CORE_READ(inode, time##_sec),       \
						BPF_CORE_READ(inode, time##_nsec));     \
		else if (bpf_core_field_exists(old_->__##time))                         \
			ns_ = make_timestamp_ns(BPF_CORE_READ(old_, __##time.tv_sec),   \
						BPF_CORE_READ(old_, __##time.tv_nsec)); \
		else                                                                    \
			ns_ = make_timestamp_ns(BPF_CORE_READ(old_, time.tv_sec),       \
						BPF_CORE_READ(old_, time.tv_nsec));     \
		ns_;                                                                    \
	})

// Returns false if `file` is not a regular file.
static __always_inline bool file_key_read(struct file *file, struct file_key *ret)
{
	struct inode *inode = BPF_CORE_READ(file, f_inode);
	*ret = (struct file_key){
		.inode = BPF_CORE_READ(inode, i_ino),
		.size = BPF_CORE_READ(inode, i_size),
		.change_ns = INODE_TIME_NS(inode, i_ctime),
		.device = BPF_CORE_READ(inode, i_sb, s_dev),
		.generation = BPF_CORE_READ(inode, i_generation),
	};
	return (BPF_CORE_READ(inode, i_mode) & S_IFMT) == S_IFREG;
}

// `link` is the list node of a lease.
static __always_inline unsigned char lease_get_type(void *link)
{
	if (bpf_core_type_exists(struct file_lock_core)) {
		struct file_lock_core *lease =
			link - bpf_core_field_offset(struct file_lock_core, flc_list);
		return BPF_CORE_READ(lease, flc_type);
	}
	struct file_lock *lease = link - bpf_core_field_offset(struct file_lock, fl_list);
	return BPF_CORE_READ(lease, fl_type);
}

// A write lease excludes other leases, so only the first one is read.
static __always_inline bool file_has_write_lease(struct file *file)
{
	struct file_lock_context *locks = BPF_CORE_READ(file, f_inode, i_flctx);
	struct list_head *first = BPF_CORE_READ(locks, flc_lease.next);
	return locks && first != &locks->flc_lease && lease_get_type(first) == F_WRLCK;
}

static __always_inline struct file *task_get_open_file(struct task_struct *task, __u64 fd)
{
	struct file *file = NULL, **files = BPF_CORE_READ(task, files, fdt, fd);
	bpf_probe_read_kernel(&file, sizeof(file), files + fd);
	return file;
}

static __always_inline struct file *get_open_file(__u64 fd)
{
	return task_get_open_file((void *)bpf_get_current_task(), fd);
}

static __always_inline struct file_slot *file_get_slot(__u64 id)
{
	barrier_var(id);
	return &shared.files[id % FILE_SLOTS];
}

// Returns the id of the file with `key`, claiming a slot if it has none, or FILE_UNKNOWN if all
// candidate slots are in use.
BPF_GLOBAL_FUNC __u32 file_get_id(const struct file_key *key)
{
	if (!key)
		return FILE_UNKNOWN;
	__u64 tag = hash_word(settings.hash_seed, key->inode);
	tag = hash_word(hash_word(tag, key->size), key->change_ns);
	tag = hash_word(tag, (__u64)key->device << 32 | key->generation) | 1;
	__u32 first =
		FILE_FIRST_SLOT + (__u32)(tag >> 32) % (FILE_SLOTS - FILE_FIRST_SLOT - FILE_PROBES);

	// Slots are freed in any order, so a free one does not end the search.
	for (__u32 i = 0; i < 2 * FILE_PROBES; i++) {
		__u32 index = first + i % FILE_PROBES;
		struct file_slot *slot = file_get_slot(index);
		if (i >= FILE_PROBES)
			__sync_val_compare_and_swap(&slot->tag, 0, tag);
		__u32 generation = READ_ONCE(slot->generation);
		if (READ_ONCE(slot->tag) == tag)
			return make_file_id(generation, index);
	}
	shared.file_table_full = true;
	return FILE_UNKNOWN;
}

// Fills in the type, thread, metadata and path of `record`. The caller sets its key.
BPF_GLOBAL_FUNC int file_describe(struct file_record *record, __u64 file_address)
{
	if (!record)
		return 0;
	struct inode *inode = BPF_CORE_READ((struct file *)file_address, f_inode);
	record->type = RECORD_FILE;
	record->tid = task_get_pid(get_sampled_task());
	record->modify_ns = INODE_TIME_NS(inode, i_mtime);
	record->links = BPF_CORE_READ(inode, i_nlink);
	return file_read_path(file_address, &record->path);
}

// Wakes the recorder, which must open the file before the process exits.
static __always_inline bool file_record_send(struct file_record *record, __u64 file_address)
{
	file_describe(record, file_address);
	__u64 size = record->path.size % PATH_BYTES;
	return ring_send(record, offsetof(struct file_record, path.components) + size, true);
}
