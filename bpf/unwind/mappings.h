// Resolves an address in the sampled process to its mapping, its file and the file's unwind table.
#pragma once

#include "bpf/core/files.h"
#include "bpf/unwind/arch.h"
#include "bpf/unwind/remapped_text.h"

// Returns the file id for w->vma.found, which maps a file. The first sample in a file sends its
// file_record.
static __always_inline __u32 vma_get_file_id(struct walk *w)
{
	const struct vma *vma = &w->vma.found;
	if (vma->file_off + (vma->end - vma->start) > 1ULL << 32)
		return FILE_ANONYMOUS; // larger than any executable, so it is a JIT's arena
	if (!file_key_read((void *)vma->file, &w->file.key))
		return FILE_ANONYMOUS;

	__u32 id = file_get_id(&w->file.key);
	struct file_slot *slot = file_get_slot(id);
	if (id == FILE_UNKNOWN || slot->reported)
		return id;

	w->file.id = id;
	w->file.sampled = true;
	w->file.start = vma->start;
	w->file.end = vma->end;
	// Set only after sending, so that another CPU's sample cannot precede the file_record.
	if (file_record_send(&w->file, vma->file))
		slot->reported = true;
	else
		w->ring_full = true;
	return id;
}

// Returns false if the kernel has no mm_lock_seq.
static __always_inline bool mm_get_lock_sequence(struct mm_struct *mm, __u32 *ret)
{
	struct mm_struct___int_seq *older = (void *)mm;
	if (bpf_core_field_exists(mm->mm_lock_seq.sequence))
		*ret = mm->mm_lock_seq.sequence;
	else if (bpf_core_field_exists(older->mm_lock_seq))
		*ret = older->mm_lock_seq;
	else
		return false;
	return true;
}

static __always_inline void mapping_read_slot(struct mapping *m)
{
	struct file_slot *slot = file_get_slot(m->file);
	m->state = cpu_load_acquire(&slot->state);
	m->table_offset = slot->table_offset;
	m->descriptor = slot->descriptor;
}

// Since the mapping was cached, the file may have been modified, and its slot may have been freed
// or may need a new file_record.
static __always_inline bool cached_mapping_is_valid(const struct cached_mapping *cached)
{
	if (cached->file == FILE_VDSO)
		return true;
	const struct file_slot *slot = file_get_slot(cached->file);
	struct inode *inode = (void *)cached->inode;
	return slot->reported &&
	       make_file_id(slot->generation, cached->file % FILE_SLOTS) == cached->file &&
	       INODE_TIME_NS(inode, i_ctime) == cached->change_ns;
}

// Initializes w->mappings with the entries of the thread's mapping cache that are still valid.
static __noinline void mapping_cache_load(struct walk *w, struct task_struct *task,
					  struct mapping_cache *cache)
{
	__u32 sequence = 0;
	if (!mm_get_lock_sequence(task->mm, &sequence) || sequence != cache->lock_sequence)
		cache->count = 0;
	cache->lock_sequence = sequence;
#pragma nounroll
	for (__u32 i = 0; i < MAPPING_CACHE_SIZE && i < cache->count; i++) {
		const struct cached_mapping *cached = &cache->mappings[i];
		if (unlikely(!cached_mapping_is_valid(cached))) {
			cache->count = i;
			break;
		}
		w->mappings[i] = (struct mapping){ cached->start, cached->size, cached->file_off,
						   cached->file };
		mapping_read_slot(&w->mappings[i]);
		w->mapping_count++;
	}
}

static __noinline void mapping_cache_update(struct mapping_cache *cache, const struct walk *w)
{
#pragma nounroll
	for (__u32 i = 0; i < MAPPING_CACHE_SIZE && i < w->new_mapping_count; i++) {
		__u64 index = cache->count++ % MAPPING_CACHE_SIZE;
		barrier_var(index);
		cache->mappings[index] = w->new_mappings[i];
	}
}

// Queues w->mapping for the thread's mapping cache. `inode` is 0 for the vDSO.
static __always_inline void mapping_cache_queue(struct walk *w, __u64 inode)
{
	__u64 index = w->new_mapping_count++ % MAPPING_CACHE_SIZE;
	barrier_var(index);
	w->new_mappings[index] = (struct cached_mapping){ w->mapping.start,	 inode,
							  w->file.key.change_ns, w->mapping.size,
							  w->mapping.file_off,	 w->mapping.file };
}

// Looks up `address` in the VMA tree, and sets the address range and the file of w->mapping.
static __always_inline bool mapping_search(struct walk *w, __u64 address)
{
	const struct vma *vma = &w->vma.found;
	// While it compiles, PHP's JIT makes its shared memory writable instead of executable, and
	// the compiler's callers can be in that memory.
	if (!vma_find(&w->vma, w->mm, address) || !(vma->flags & (VM_EXEC | VM_SHARED)))
		return false;
	w->mapping =
		(struct mapping){ vma->start, vma->end - vma->start, vma->file ? vma->file_off : 0,
				  FILE_ANONYMOUS, .is_shared = !!(vma->flags & VM_SHARED) };
	// Code in a VM_SHARED mapping is generated or copied: the flag is set only for a shared
	// mapping of a file that is open for writing, which no dynamic linker creates.
	if (!vma_maps_file(vma)) {
		struct mm_struct *mm = (void *)w->mm;
		if (vma->start == (__u64)BPF_CORE_READ(mm, context.vdso)) {
			w->mapping.file = FILE_VDSO;
			mapping_cache_queue(w, 0);
			return true;
		}
		__s64 file_off = find_remapped_text(w);
		if (file_off < 0)
			return true;
		w->mapping.file_off = file_off;
	}
	w->mapping.file = vma_get_file_id(w);
	struct file *file = (void *)vma->file;
	if (w->mapping.file % FILE_SLOTS >= FILE_FIRST_SLOT)
		mapping_cache_queue(w, (__u64)BPF_CORE_READ(file, f_inode));
	return true;
}

// Sets w->mapping, and returns whether `address` is in executable memory.
BPF_GLOBAL_FUNC int mapping_find(struct walk *w, __u64 address)
{
	if (!w)
		return false;
#pragma nounroll
	for (int i = 0; i < WALK_MAPPINGS_MAX && i < w->mapping_count; i++) {
		if (!unlikely(address - w->mappings[i].start >= w->mappings[i].size)) {
			w->mapping = w->mappings[i];
			return true;
		}
	}

	if (!mapping_search(w, address))
		return false;
	mapping_read_slot(&w->mapping);

	__u64 index = w->mapping_count % WALK_MAPPINGS_MAX;
	barrier_var(index);
	w->mappings[index] = w->mapping;
	w->mapping_count++;
	return true;
}
