// Determines the access model and offset of a thread-local variable, for BPF's tls_get_address().
#pragma once

#include "bpf/abi/runtimes/tls.h"
#include "recorder/examiner/unwind/table.h"

// `variable` is a symbol of .dynsym. -ENOENT: it is not thread-local.
int tls_find(const struct table *t, const struct elf_symbol *variable, struct tls_variable *ret);

// The same, for the GOT slot at `elf_vaddr`. -ENOENT: the slot has no TLS relocation.
int tls_find_by_slot(const struct table *t, uint64_t elf_vaddr, struct tls_variable *ret);

// The same, for the start of the file's TLS block. -ENOENT: it has none.
int tls_find_block(const struct table *t, struct tls_variable *ret);
