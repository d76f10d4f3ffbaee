// Reads a process's page tables, without a lock. A table can be freed during a lookup, which then
// returns a wrong entry, so a result is only a sample.
//
// Entries hold physical addresses, and no helper or guaranteed symbol gives the offset of the
// kernel's direct map. The recorder therefore searches for it with check_page_table_layout.
#pragma once

#if defined(__TARGET_ARCH_x86)
#include "bpf/arch/x86_64/page_table.h"
#elif defined(__TARGET_ARCH_arm64)
#include "bpf/arch/aarch64/page_table.h"
#endif

#define PAGE_TABLE_LEVELS_MAX 5
#define ENTRY_FLAG_MASK 0xfff

struct mm_struct___page_table {
	void *pgd;
} __attribute__((preserve_access_index));

struct page_entry {
	__u64 value;	// 0 if nothing is mapped
	__u64 location; // the entry's kernel address
	__u64 size;	// the bytes that it covers
};

static __always_inline __u64 page_table_get_root(__u64 mm)
{
	return (__u64)BPF_CORE_READ((struct mm_struct___page_table *)mm, pgd);
}

static __always_inline __u64 page_table_read_entry(__u64 location)
{
	__u64 value;
	kernel_read_words(&value, 1, location);
	return value;
}

// Reads the entry for `address` from the table at `level`, where 0 is the lowest.
static __always_inline void page_table_index(__u64 table, __u64 level, __u64 address,
					     struct page_entry *ret)
{
	__u64 index_bits = shared.page_tables.page_shift - 3;
	__u64 shift = shared.page_tables.page_shift + level * index_bits;
	ret->size = 1ULL << shift;
	ret->location = table + 8 * (address >> shift & ((1ULL << index_bits) - 1));
	ret->value = page_table_read_entry(ret->location);
}

static __always_inline __u64 entry_get_kernel_address(__u64 entry)
{
	return (entry & ENTRY_ADDRESS_MASK) + shared.page_tables.direct_map_offset;
}

// Finds the lowest entry that covers `address`.
BPF_GLOBAL_FUNC int page_table_lookup(__u64 root, __u64 address, struct page_entry *ret)
{
	if (!ret)
		return 0;
	__u64 table = root, level = shared.page_tables.level_count;
#pragma nounroll
	for (int i = 0; i < PAGE_TABLE_LEVELS_MAX && level; i++) {
		page_table_index(table, --level, address, ret);
		if (!entry_is_table(ret->value))
			break;
		table = entry_get_kernel_address(ret->value);
	}
	return 0;
}

// The recorder's page at args[0] starts with the random number args[1]. Returns whether a lookup
// finds that number, with shared.page_tables.level_count and the direct map offset that is
// `candidate` steps from the one that would put two of the recorder's tables closest together.
SEC("raw_tp")
int check_page_table_layout(__u64 *args)
{
	struct page_table_layout *layout = &shared.page_tables;
	__u64 mm = (__u64)BPF_CORE_READ((struct task_struct *)bpf_get_current_task(), mm);
	__u64 root = page_table_get_root(mm), address = args[0], level = layout->level_count - 1;
	struct page_entry entry;
	page_table_index(root, level, address, &entry);
	if (!entry_is_table(entry.value))
		return false;
	layout->direct_map_offset =
		((root - (entry.value & ENTRY_ADDRESS_MASK)) & -DIRECT_MAP_ALIGNMENT) +
		layout->candidate * DIRECT_MAP_ALIGNMENT;

	// A wrong offset yields arbitrary data, which must not be followed as an address.
	__u64 table_flags = entry.value & ENTRY_FLAG_MASK;
#pragma nounroll
	for (int i = 0; i < PAGE_TABLE_LEVELS_MAX && level; i++) {
		if ((entry.value & ENTRY_FLAG_MASK) != table_flags)
			return false;
		page_table_index(entry_get_kernel_address(entry.value), --level, address, &entry);
	}
	return entry_is_present(entry.value) &&
	       page_table_read_entry(entry_get_kernel_address(entry.value)) == args[1];
}
