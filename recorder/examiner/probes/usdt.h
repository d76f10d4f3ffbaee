// Reads USDT probes from their ELF notes (SystemTap's sys/sdt.h).
#pragma once

#include "bpf/abi/allocations.h"
#include "common/binary/elf/elf.h"

struct usdt_probe {
	uint64_t elf_vaddr, semaphore_vaddr; // the second is 0 without a semaphore
	const char *provider, *name, *arguments;
};

typedef int (*usdt_visitor)(const struct elf *elf, const struct usdt_probe *probe, void *context);

// Calls `visit` for each probe, and stops at its first nonzero result.
int usdt_visit_probes(const struct elf *elf, usdt_visitor visit, void *context);

// Parses the argument at `index` of a probe's `arguments`, such as "8@%rdi -4@16(%rsp)". Returns
// false if it is missing, or if it or an earlier one has an unsupported form.
bool usdt_parse_argument(const char *arguments, size_t index, struct probe_argument *ret);
