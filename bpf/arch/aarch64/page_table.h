// The format of arm64 page table entries (arch/arm64/include/asm/pgtable-prot.h).
#pragma once

#include "bpf/core/maps.h"

#define ENTRY_VALID 0x1
#define ENTRY_TABLE 0x2
#define ENTRY_WRITABLE (1ULL << 51)
#define ENTRY_SPECIAL (1ULL << 56)
#define ENTRY_ADDRESS_MASK 0xfffffffff000ULL

#define DIRECT_MAP_ALIGNMENT (1ULL << 29) // with 64 KiB pages; otherwise twice that

static __always_inline bool entry_is_table(__u64 entry)
{
	return (entry & (ENTRY_VALID | ENTRY_TABLE)) == (ENTRY_VALID | ENTRY_TABLE);
}

// The bit that marks an inaccessible page varies between kernel versions, so such a page is treated
// as swapped out.
static __always_inline bool entry_is_present(__u64 entry)
{
	return entry & ENTRY_VALID;
}

// Returns whether `entry` has a page whose address is not in ENTRY_ADDRESS_MASK.
static __always_inline bool entry_hides_address(__u64 entry)
{
	return false;
}
