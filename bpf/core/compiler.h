// Compiler attributes and hints for BPF code.
//
// Linux 6.1 allows a call depth of 8 and 512 bytes of stack in total, and the unwinder uses most of
// both. Work outside the unwinder is therefore put in `static __noinline` functions: their locals
// are then not part of the program's frame, which stays on the stack while the unwinder runs.
#pragma once

#include <linux/types.h>

#include <bpf/bpf_helpers.h>

// A global function: verified once and independently of its callers. Its parameters must be scalars
// or pointers to plain memory, which it must check for NULL, and it must return a scalar.
#define BPF_GLOBAL_FUNC __attribute__((noinline))

#define READ_ONCE(x) (*(volatile typeof(x) *)&(x))

// Moves a branch out of the hot path. A sample starts with cold CPU caches, and each cache line of
// code that it executes costs more than a line of data. Recent versions of libbpf define it.
#ifndef unlikely
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#endif

// Forces a load of `value`, whose cache line is needed later. The profiled program evicts the CPU
// caches between two samples, and overlapping misses cost little more than a single one.
#define preload_cache_line(value) __asm__ volatile("" : : "r"(value))
