// Stratified sampling of memory: one pseudo-random byte in each block of MEMORY_BLOCK_BYTES.
//
// A page's position is its offset in its VMA plus vm_pgoff, and a block's key combines that with
// the root of the VMA's anon_vma. The kernel preserves both across mremap(), fork() and the
// splitting and merging of VMAs, so a sampled page keeps its key wherever it is mapped.
#pragma once

#include "bpf/arch/page_table.h"
#include "bpf/core/hash.h"
#include "bpf/core/vma.h"

#define VM_MAYSHARE 0x80
#define VM_HUGETLB 0x400000
#define VM_NOT_IN_RSS_ANON (VM_MAYSHARE | VM_HUGETLB)

struct anon_vma {
	struct anon_vma *root;
} __attribute__((preserve_access_index));

struct vm_area_struct___anonymous {
	struct anon_vma *anon_vma;
} __attribute__((preserve_access_index));

// Returns the key of block 0 of the VMA that vma_find() has just found, or 0 if the VMA has no
// pages that count as RssAnon.
static __always_inline __u64 vma_get_base_key(const struct vma_scratch *s)
{
	struct anon_vma *anon_vma = ((const struct vm_area_struct___anonymous *)s->words)->anon_vma;
	if (!anon_vma || s->found.flags & VM_NOT_IN_RSS_ANON)
		return 0;
	return hash_word(settings.hash_seed, (__u64)BPF_CORE_READ(anon_vma, root));
}

// Returns the position of the sampled byte of `block`.
static __always_inline __u64 block_get_sampled_position(__u64 base_key, __u64 block)
{
	return block << MEMORY_BLOCK_SHIFT | hash_word(base_key, block) % MEMORY_BLOCK_BYTES;
}

// Returns the first block whose sampled byte is at or after `position`.
static __always_inline __u64 find_next_sampled_block(__u64 base_key, __u64 position)
{
	__u64 block = position >> MEMORY_BLOCK_SHIFT;
	return block + (block_get_sampled_position(base_key, block) < position);
}
