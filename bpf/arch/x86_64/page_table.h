// The format of x86-64 page table entries (arch/x86/include/asm/pgtable_types.h).
#pragma once

#include "bpf/core/maps.h"

#define ENTRY_PRESENT 0x1
#define ENTRY_WRITABLE 0x2
#define ENTRY_HUGE 0x80
#define ENTRY_PROT_NONE 0x100 // present but inaccessible; its address bits are inverted
#define ENTRY_SPECIAL 0x200
#define ENTRY_ADDRESS_MASK 0x3ffffffff000ULL // excludes the bits of memory encryption

#define DIRECT_MAP_ALIGNMENT (1ULL << 30)

static __always_inline bool entry_is_table(__u64 entry)
{
	return (entry & (ENTRY_PRESENT | ENTRY_HUGE)) == ENTRY_PRESENT;
}

static __always_inline bool entry_is_present(__u64 entry)
{
	return entry & (ENTRY_PRESENT | ENTRY_PROT_NONE);
}

// Returns whether `entry` has a page whose address is not in ENTRY_ADDRESS_MASK.
static __always_inline bool entry_hides_address(__u64 entry)
{
	return (entry & (ENTRY_PRESENT | ENTRY_PROT_NONE)) == ENTRY_PROT_NONE;
}
