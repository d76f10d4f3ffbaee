// Resolves a function or USDT probe to the file offsets at which uprobes attach.
#pragma once

#include "common/binary/go/table.h"
#include "recorder/ipc/examiner_protocol.h"

// `name` is a function name, or PROVIDER:NAME for a USDT probe. `ret` must be zero-initialized.
int probe_sites_find(const struct elf *elf, const char *name, struct probe_sites *ret);

// Converts ELF addresses to file offsets. `semaphore_vaddr` may be 0. Returns false if an address
// is not in the file.
bool probe_site_locate(const struct elf *elf, uint64_t elf_vaddr, uint64_t semaphore_vaddr,
		       struct probe_site *ret);

// Finds the instruction that runs once for each call of the function `name`, with the arguments and
// the stack pointer as they were at its entry. Returns false if there is no such function.
bool probe_site_find_in_go_function(struct go_table *table, const char *name, uint64_t *ret_vaddr);
