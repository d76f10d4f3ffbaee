// Continues in managed code after a failure of native unwinding.
//
// A method that calls native code links an InlinedCallFrame (coreclr's vm/frames.h), which is in
// its own stack frame, into the Frame chain of its Thread. The runtime is stripped, so the
// thread-local pointer to the Thread is found by trying each word of the runtime's TLS block.
#pragma once

#include "bpf/runtimes/common/gap.h"
#include "bpf/runtimes/common/tls.h"
#include "bpf/runtimes/dotnet/code_heaps.h"

#define DOTNET_CHAIN_FRAMES_MAX 16 // that are skipped because they have been unwound
#define DOTNET_METHOD_FRAME_BYTES_MAX 65536

#define DOTNET_FRAME_NEXT_OFFSET 8

// The last members of an InlinedCallFrame. The return address is 0 outside the call.
struct dotnet_call_site {
	__u64 sp, return_address, fp;
};

// Sets w->dotnet.call_frame to the first Frame that has not been unwound, if word `index` of the
// TLS block points to a Thread and that Frame is an active InlinedCallFrame.
static long dotnet_thread_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	struct dotnet_walk *d = &w->dotnet;
	struct dotnet_call_site *site = (void *)d->words;
	__u64 thread = user_read_word(d->tls_block + 8 * index);
	__u64 address = thread ? user_read_word(thread + d->layout.thread_frame_offset) : 0;
	for (int i = 0; i < DOTNET_CHAIN_FRAMES_MAX && address && address < d->unwound_sp; i++)
		address = user_read_word(address + DOTNET_FRAME_NEXT_OFFSET);
	if (address < d->unwound_sp ||
	    user_read(site, sizeof(*site), address + d->layout.call_site_offset) ||
	    site->sp < d->unwound_sp || address - site->sp > DOTNET_METHOD_FRAME_BYTES_MAX ||
	    site->fp - address > DOTNET_METHOD_FRAME_BYTES_MAX ||
	    !dotnet_range_find(w, site->return_address))
		return 0;
	d->call_frame = address;
	return 1;
}

// Records a gap frame, and continues in the method that called native code.
BPF_GLOBAL_FUNC int dotnet_resume(struct walk *w)
{
	if (!w || !dotnet_layout_read(w))
		return STEP_NATIVE;
	struct dotnet_walk *d = &w->dotnet;
	if (d->unwound_sp < d->last_cfa)
		d->unwound_sp = d->last_cfa;
	d->unwound_sp = d->unwound_sp ?: w->regs.values[REG_SP];
	d->tls_block = tls_get_address(w, &d->layout.tls_block);
	d->call_frame = 0;
	struct walk *context = w;
	bpf_loop(d->tls_block ? d->layout.tls_word_count : 0, dotnet_thread_callback, &context, 0);

	struct dotnet_call_site *site = (void *)d->words;
	if (!d->call_frame || !stack_contains(w, d->call_frame) ||
	    user_read(site, sizeof(*site), d->call_frame + d->layout.call_site_offset) ||
	    !gap_push(w))
		return STEP_NATIVE;
	d->unwound_sp = d->call_frame + 1;
	d->last_cfa = 0;
	return gap_continue_at(w, site->return_address, site->sp, site->fp);
}
