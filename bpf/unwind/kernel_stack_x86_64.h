// Unwinds the kernel stack with the kernel's ORC tables (Documentation/arch/x86/orc-unwinder.rst).
//
// bpf_get_stack() searches those tables for every frame, with several cache misses per search. This
// unwinder caches the entries of caller frames. It supports only the kernel image and the common
// entry types, and its result is used only if it ends exactly at the pt_regs that the task saved on
// kernel entry. All other stacks fall back to the helper.
#pragma once

#include "bpf/arch/cpu.h"
#include "bpf/core/cache.h"
#include "bpf/unwind/context.h"

#define ORC_BLOCK_BYTES 256
#define ORC_ENTRY_BYTES 6

// These ORC register numbers have never changed. The values of ORC_REG_SP and ORC_TYPE_CALL vary,
// and are detected at startup.
#define ORC_REG_UNDEFINED 0
#define ORC_REG_BP 4
#define ORC_REG_SP_INDIRECT 9

union orc_entry {
	__u64 word; // 0: none
	struct {
		__s16 sp_offset, fp_offset;
		// Before Linux 6.4 and RHEL 9.6 the type has 2 bits, and the third is a flag that
		// is clear in the entries of ordinary calls.
		__u16 sp_base : 4, fp_base : 4, type : 3;
	};
};

// Caches the union orc_entry of caller frames, by address.
#define ORC_CACHE_SETS 128
#define ORC_CACHE_WAYS 2

DEFINE_PER_CPU_CACHE(orc_cache, struct cache_word_entry, ORC_CACHE_SETS, ORC_CACHE_WAYS)

// Returns the address of the first instruction that entry `index` covers.
static __always_inline __u64 orc_get_start(__u64 index)
{
	__u64 address = shared.orc.starts + 4 * index;
	return address + kernel_load(__s32, address);
}

BPF_GLOBAL_FUNC __u64 orc_search(__u64 address)
{
	const struct orc_tables *orc = &shared.orc;
	__u64 block = orc->blocks + (address - shared.kernel_start) / ORC_BLOCK_BYTES * 4;
	__u64 low = kernel_load(__u32, block), high = kernel_load(__u32, block + 4) + 1;
	if (high >= orc->count)
		return 0;
	preload_cache_line(kernel_load(__u8, orc->entries + ORC_ENTRY_BYTES * low));
#pragma nounroll
	for (int i = 0; i < 10 && high - low > 1; i++) {
		__u64 middle = (low + high) / 2;
		if (orc_get_start(middle) <= address)
			low = middle;
		else
			high = middle;
	}
	if (orc_get_start(low) > address || orc_get_start(low + 1) <= address)
		return 0;
	return kernel_load(__u64, orc->entries + ORC_ENTRY_BYTES * low) << 16 >> 16;
}

// Locates the ORC tables. kallsyms often lacks orc_lookup, the block index, but the linker places
// it directly after the entries. The entry for a function's first instruction provides the values
// of ORC_REG_SP and ORC_TYPE_CALL.
static __always_inline void kernel_stack_init(void)
{
	struct orc_tables *orc = &shared.orc;
	char starts[] = "__start_orc_unwind_ip", entries[] = "__start_orc_unwind";
	char end[] = "__stop_orc_unwind", function[] = "schedule";
	__u64 address = 0;
	if (bpf_kallsyms_lookup_name(starts, sizeof(starts), 0, &orc->starts) ||
	    bpf_kallsyms_lookup_name(entries, sizeof(entries), 0, &orc->entries) ||
	    bpf_kallsyms_lookup_name(end, sizeof(end), 0, &orc->blocks) ||
	    bpf_kallsyms_lookup_name(function, sizeof(function), 0, &address))
		return;
	orc->count = (orc->blocks - orc->entries) / ORC_ENTRY_BYTES;
	orc->blocks = (orc->blocks + 3) & ~3ULL;
	union orc_entry call = { orc_search(address) };
	orc->sp_register = call.sp_offset == 8 ? call.sp_base : ORC_REG_UNDEFINED;
	orc->call_type = call.type;
}

static __always_inline __u64 orc_find(struct walk *w, __u64 address, bool is_leaf)
{
	struct orc_cache_sets *cache = orc_cache_get(w->context);
	if (cache && is_leaf)
		cache_preload(cache, sizeof(*cache));
	if (!cache || is_leaf)
		return orc_search(address);
	struct orc_cache_set *set = orc_cache_get_set(cache, address);
	__u64 entry;
	if (cache_lookup(set->ways, ORC_CACHE_WAYS, CACHE_PER_CPU, address, &entry))
		return entry;
	entry = orc_search(address);
	cache_insert(set->ways, ORC_CACHE_WAYS, CACHE_PER_CPU, address, entry);
	return entry;
}

static long orc_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	__u64 frame_index = index, pc = w->regs.pc, sp = w->regs.values[REG_SP],
	      *fp = &w->regs.values[REG_FP];
	barrier_var(frame_index);
	if (frame_index >= KERNEL_FRAMES_MAX ||
	    pc - shared.kernel_start >= shared.kernel_end - shared.kernel_start)
		return true;
	w->words[frame_index] = pc;

	union orc_entry entry = { orc_find(w, pc - (frame_index > 0), frame_index == 0) };
	if (entry.sp_base == ORC_REG_BP)
		sp = *fp;
	else if (entry.sp_base == ORC_REG_SP_INDIRECT)
		sp = kernel_load(__u64, sp);
	else if (entry.sp_base != shared.orc.sp_register)
		return true;
	sp += entry.sp_offset;
	if (entry.type != shared.orc.call_type) {
		w->record.kernel_frames = sp == w->user_regs ? frame_index + 1 : 0;
		return true;
	}

	if (entry.fp_base != ORC_REG_UNDEFINED)
		*fp = kernel_load(__u64,
				  (entry.fp_base == ORC_REG_BP ? *fp : sp) + entry.fp_offset);
	w->regs.values[REG_SP] = sp;
	w->regs.pc = kernel_load(__u64, sp - 8);
	return false;
}

// Sets the sample's kernel frames, or returns false. `ctx` is a perf_event program's context.
static __always_inline bool kernel_stack_unwind(struct walk *w, struct task_struct *task,
						const void *ctx)
{
	const volatile struct pt_regs___x86 *r = ctx;
	if (shared.orc.sp_register == ORC_REG_UNDEFINED || !task->mm)
		return false;
	w->regs.pc = r->ip;
	w->regs.values[REG_SP] = r->sp;
	w->regs.values[REG_FP] = r->bp;
	w->user_regs = bpf_task_pt_regs(task);
	struct walk *context = w;
	bpf_loop(KERNEL_FRAMES_MAX - 1, orc_callback, &context, 0);
	return w->record.kernel_frames;
}
