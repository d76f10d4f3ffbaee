// Resolves the addresses of the sampled thread's thread-local variables.
#pragma once

#include "bpf/abi/runtimes/tls.h"
#include "bpf/arch/cpu.h"
#include "bpf/unwind/context.h"

// No program is loaded below this address, so a smaller TLS descriptor argument is an offset and
// not a pointer.
#define TLS_POINTER_MIN 0x200000

// Returns the thread's dynamic thread vector (DTV), which has one TLS block for each module.
static __always_inline __u64 tls_get_dtv(__u64 thread, bool musl)
{
#if defined(__TARGET_ARCH_x86)
	return user_read_word(thread + 8);
#else
	return user_read_word(musl ? thread - 8 : thread);
#endif
}

// `index` is the address of a tls_index: a module id and an offset. Returns 0 if the thread has not
// allocated that module's block.
static __always_inline __u64 tls_get_dynamic_address(__u64 thread, __u64 index, bool musl)
{
	__u64 dtv = tls_get_dtv(thread, musl), module = user_read_word(index);
	if (!module || module > user_read_word(musl ? dtv : dtv - 16))
		return 0;
	__u64 block = user_read_word(dtv + module * (musl ? 8 : 16));
	return (__s64)block > 0 ? block + user_read_word(index + 8) : 0;
}

// Returns the address of the sampled thread's instance of `variable`, which w->mapping's file
// defines, or 0.
BPF_GLOBAL_FUNC __u64 tls_get_address(struct walk *w, const struct tls_variable *variable)
{
	if (!w || !variable)
		return 0;
	__u64 thread = cpu_get_thread_pointer(),
	      location = mapping_get_base(&w->mapping) + variable->offset;
	if (variable->model == TLS_LOCAL_EXEC) {
		// The local-exec model is valid only in the main executable.
		struct mm_struct *mm = (void *)w->mm;
		__u64 program = BPF_CORE_READ(mm, start_code);
		return program - w->mapping.start < w->mapping.size ? thread + variable->offset : 0;
	}
	if (variable->model != TLS_DYNAMIC) {
		location =
			user_read_word(variable->model == TLS_DESCRIPTOR ? location + 8 : location);
		if ((__s64)location < TLS_POINTER_MIN)
			return location ? thread + location : 0;
	}
	return tls_get_dynamic_address(thread, location, variable->musl);
}
