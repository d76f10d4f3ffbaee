// Looks up the VMA of an address in the task's VMA tree, without taking the mmap lock. The tree is
// a maple tree, or a red-black tree before Linux 6.1 and RHEL 9.5.
//
// bpf_find_vma() works only once per interrupt, and fails while the process is mapping memory. The
// tree can change during a lookup, so the resulting VMA is checked to belong to the process and to
// contain the address, and a failed lookup is repeated.
#pragma once

#include "bpf/core/maps.h"

#define NODE_WORDS 32
#define LEAF_SLOTS 16
#define NODE_MASK 0xffULL // nodes are aligned; these pointer bits encode the node type
#define TREE_DEPTH_MAX 8
#define RB_TREE_DEPTH_MAX 48 // at most 2 log2(n + 1), so enough for 16 million VMAs
#define TREE_ATTEMPTS_MAX 3

struct vma {
	__u64 start, end, file_off, file, flags;
};

struct vma_scratch {
	struct vma found;
	__u64 last; // last address of the entry that the lookup has reached
	__u64 words[NODE_WORDS];
};

static __always_inline bool kernel_has_maple_tree(void)
{
	return bpf_core_field_exists(struct mm_struct, mm_mt);
}

// Returns a word-sized member of the kernel object at `address`. Unlike BPF_CORE_READ(), it needs
// no stack space, which is scarce at this call depth.
#define READ_MEMBER(s, type, address, member)                                               \
	(kernel_read_words((s)->words, 1, (address) + bpf_core_field_offset(type, member)), \
	 (s)->words[0])

// Returns the first VMA below `node` that ends after `address`, or 0.
static __always_inline __u64 rb_tree_search(struct vma_scratch *s, __u64 node, __u64 address)
{
	__u64 found = 0;
#pragma nounroll
	for (int depth = 0; depth < RB_TREE_DEPTH_MAX && node; depth++) {
		__u64 vma = node - bpf_core_field_offset(struct vm_area_struct, vm_rb);
		if (READ_MEMBER(s, struct vm_area_struct, vma, vm_end) <= address) {
			node = READ_MEMBER(s, struct rb_node, node, rb_right);
			continue;
		}
		found = vma;
		if (READ_MEMBER(s, struct vm_area_struct, vma, vm_start) <= address)
			break;
		node = READ_MEMBER(s, struct rb_node, node, rb_left);
	}
	return found;
}

// Returns the child of the node `entry` that covers `address`, or 0. Each pivot is the last address
// of its slot.
static __always_inline __u64 maple_find_child(struct vma_scratch *s, __u64 entry, __u64 address)
{
	__u64 node = entry & ~NODE_MASK;
	kernel_read_words(s->words, NODE_WORDS, node);
	if ((s->words[0] & ~NODE_MASK) == node) // a dead node is its own parent
		return 0;

	__u64 pivot = bpf_core_field_offset(struct maple_range_64, pivot) / 8;
	__u64 pivots = bpf_core_field_size(struct maple_range_64, pivot) / 8;
	__u64 slot = bpf_core_field_offset(struct maple_range_64, slot) / 8;
	if ((entry >> 3 & 15) == bpf_core_enum_value(enum maple_type, maple_arange_64)) {
		pivot = bpf_core_field_offset(struct maple_arange_64, pivot) / 8;
		pivots = bpf_core_field_size(struct maple_arange_64, pivot) / 8;
		slot = bpf_core_field_offset(struct maple_arange_64, slot) / 8;
	}

	__u64 i = 0;
	while (i < pivots && address > s->words[(pivot + i) % NODE_WORDS])
		i++;
	if (i < pivots)
		s->last = s->words[(pivot + i) % NODE_WORDS];
	return s->words[(slot + i) % NODE_WORDS];
}

static __always_inline bool maple_is_leaf(__u64 entry)
{
	return (entry >> 3 & 15) == bpf_core_enum_value(enum maple_type, maple_leaf_64);
}

// One function serves both kinds of tree, because a program's functions are limited in number,
// including those that only dead code calls.
BPF_GLOBAL_FUNC __u64 vma_tree_descend(struct vma_scratch *s, __u64 node, __u64 address)
{
	if (!s)
		return 0;
	return kernel_has_maple_tree() ? maple_find_child(s, node, address)
				       : rb_tree_search(s, node, address);
}

static __always_inline __u64 rb_tree_find_vma(struct vma_scratch *s, __u64 mm, __u64 address)
{
	return vma_tree_descend(s, READ_MEMBER(s, struct mm_struct, mm, mm_rb.rb_node), address);
}

static __always_inline __u64 maple_find_vma(struct vma_scratch *s, struct mm_struct *mm,
					    __u64 address)
{
	__u64 entry = (__u64)BPF_CORE_READ(mm, mm_mt.ma_root);
	bool leaf = false;
	for (int depth = 0; depth < TREE_DEPTH_MAX && entry && !leaf; depth++) {
		leaf = maple_is_leaf(entry);
		entry = vma_tree_descend(s, entry, address);
	}
	return leaf ? entry : 0;
}

// Sets s->found from the VMA at `entry`, which can be 0. Returns whether it is the one of
// `address`.
static __always_inline bool vma_read(struct vma_scratch *s, __u64 entry, __u64 mm, __u64 address)
{
	if (!entry)
		return false;

	// Copying the struct once is cheaper than a helper call for each member.
	__u64 count = bpf_core_type_size(struct vm_area_struct) / 8;
	kernel_read_words(s->words, count < NODE_WORDS ? count : NODE_WORDS, entry);
	const struct vm_area_struct *vma = (void *)s->words;
	s->found = (struct vma){
		.start = vma->vm_start,
		.end = vma->vm_end,
		.file_off = vma->vm_pgoff * settings.page_size,
		.file = (__u64)vma->vm_file,
		.flags = vma->vm_flags,
	};
	return (__u64)vma->vm_mm == mm && address >= s->found.start && address < s->found.end;
}

// Sets s->found to the VMA that contains `address`, and returns whether there is one.
BPF_GLOBAL_FUNC int vma_find(struct vma_scratch *s, __u64 mm, __u64 address)
{
	if (!s)
		return false;
	// With one loop, the compiler would hoist a relocation of a missing member above the test.
	if (kernel_has_maple_tree()) {
		for (int i = 0; i < TREE_ATTEMPTS_MAX; i++)
			if (vma_read(s, maple_find_vma(s, (void *)mm, address), mm, address))
				return true;
		return false;
	}
#pragma nounroll
	for (int i = 0; i < TREE_ATTEMPTS_MAX; i++)
		if (vma_read(s, rb_tree_find_vma(s, mm, address), mm, address))
			return true;
	return false;
}

static __always_inline __u64 rb_tree_find_next(struct vma_scratch *s, __u64 mm, __u64 address,
					       __u64 mask, __u64 required_flags)
{
	__u64 vma = rb_tree_find_vma(s, mm, address);
#pragma nounroll
	for (int i = 0; i < LEAF_SLOTS; i++) {
		__u64 end = READ_MEMBER(s, struct vm_area_struct, vma, vm_end);
		if (end <= address || READ_MEMBER(s, struct vm_area_struct, vma, vm_mm) != mm) {
			s->last = ~0ULL; // the end of the list, or a freed VMA
			break;
		}
		s->last = end - 1;
		if ((READ_MEMBER(s, struct vm_area_struct, vma, vm_flags) & mask) == required_flags)
			return READ_MEMBER(s, struct vm_area_struct, vma, vm_start);
		vma = READ_MEMBER(s, struct vm_area_struct, vma, vm_next);
	}
	return 0;
}

static __always_inline __u64 maple_find_next(struct vma_scratch *s, __u64 mm, __u64 address,
					     __u64 mask, __u64 required_flags)
{
	s->last = ~0ULL;
	__u64 entry = (__u64)BPF_CORE_READ((struct mm_struct *)mm, mm_mt.ma_root);
	for (int depth = 0; depth < TREE_DEPTH_MAX && entry && !maple_is_leaf(entry); depth++)
		entry = vma_tree_descend(s, entry, address);
	if (!maple_is_leaf(entry) || s->last < address) {
		s->last = ~0ULL;
		return 0;
	}
	kernel_read_words(s->words, NODE_WORDS, entry & ~NODE_MASK);

	__u64 pivot = bpf_core_field_offset(struct maple_range_64, pivot) / 8;
	__u64 slot = bpf_core_field_offset(struct maple_range_64, slot) / 8;
	for (__u64 i = 0, last = 0; i < LEAF_SLOTS && last < s->last; i++) {
		last = i < LEAF_SLOTS - 1 ? s->words[(pivot + i) % NODE_WORDS] : s->last;
		struct vm_area_struct *vma = (void *)s->words[(slot + i) % NODE_WORDS];
		if (vma && last >= address &&
		    (BPF_CORE_READ(vma, vm_flags) & mask) == required_flags) {
			s->last = last;
			return BPF_CORE_READ(vma, vm_start);
		}
	}
	return 0;
}

// Returns the start of the first VMA at or after `address` whose flags, ANDed with `mask`, equal
// `required_flags`, or 0. Searches at most LEAF_SLOTS VMAs, and sets s->last to the last address
// searched, or to ~0 if the search cannot continue.
BPF_GLOBAL_FUNC __u64 vma_find_next(struct vma_scratch *s, __u64 mm, __u64 address, __u64 mask,
				    __u64 required_flags)
{
	if (!s)
		return 0;
	return kernel_has_maple_tree() ? maple_find_next(s, mm, address, mask, required_flags)
				       : rb_tree_find_next(s, mm, address, mask, required_flags);
}
