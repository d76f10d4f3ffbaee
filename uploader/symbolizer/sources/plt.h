// Maps PLT stubs to their target functions using only .rela.plt, because a bundle contains no code.
#pragma once

#include "common/binary/elf/elf.h"
#include "common/vec.h"

#define PLT_STUB_SIZE 16

struct plt_stub {
	uint64_t start;
	uint64_t resolver; // for a stub without a name: the address of its STT_GNU_IFUNC symbol
	uint32_t name;	   // an offset into .dynstr
};

struct plt_stubs {
	struct plt_stub *items;
	size_t count, capacity;
};

// Appends nothing unless the section sizes exactly match a known PLT layout. Returns 0 or -ENOMEM.
int plt_read(const struct elf *elf, struct plt_stubs *out);
