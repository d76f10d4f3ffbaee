// The state of a sample in progress (struct walk), and access to the user stack and the unwind
// tables.
#pragma once

#include "bpf/abi/aarch64/emulator.h"
#include "bpf/abi/allocations.h"
#include "bpf/abi/runtimes/beam.h"
#include "bpf/abi/runtimes/cpython.h"
#include "bpf/abi/runtimes/dotnet.h"
#include "bpf/abi/runtimes/go.h"
#include "bpf/abi/runtimes/hotspot_walk.h"
#include "bpf/abi/runtimes/lua.h"
#include "bpf/abi/runtimes/luajit.h"
#include "bpf/abi/runtimes/perl.h"
#include "bpf/abi/runtimes/php.h"
#include "bpf/abi/runtimes/ruby.h"
#include "bpf/abi/runtimes/v8.h"
#include "bpf/core/threads.h"
#include "bpf/core/vma.h"
#include "bpf/unwind/step.h"

#define WINDOW_BYTES 2048
#define WINDOW_BYTES_BELOW 64 // a frame's saved registers are below its return address
#define PAGE_BYTES_MIN 4096
#define WALK_MAPPINGS_MAX 8

struct stack_memory {
	__u64 start, size; // of the window
	__u64 words[WINDOW_BYTES / 8];
};

// An executable mapping, with a copy of the fields of its file's slot.
struct mapping {
	__u64 start, size;
	__u32 file_off; // of `start`
	__u32 file;
	__u16 state; // enum table_state
	__u16 is_shared;
	__u32 table_offset;
	struct table_descriptor descriptor;
};

#define RUNTIME_WALK_MEMBER(id, name, on_demand, ...) \
	RUNTIME_IF(on_demand, struct name##_walk name;)

struct walk {
	__u64 mm;
	__u64 user_regs;      // address of the task's saved pt_regs
	__u32 context;	      // index into the per-CPU scratch maps
	__u32 result;	      // result of the last step
	bool chained;	      // the current frame was reached by a frame pointer
	bool ring_full;	      // a record that the sample refers to was not sent
	bool in_syscall;      // the leaf's pc is just past its system call instruction
	bool on_new_stack;    // see clone.h
	bool urgent;	      // wake the recorder for this sample
	bool jit_lookup_done; // another lookup would not change `jit`
	__u8 mapping_count, new_mapping_count;
	__u16 runtimes_entered; // bit mask, by runtime id
	__u32 code_bytes;	// size of the code records sent by this sample
	__u64 process_key;	// 0 until get_process_key() is called
	__u64 leaf_sp;
	__u64 emulated_count; // instructions, in this sample
	__u64 search_result;  // the state of a bpf_loop() that calls no other
	__u64 next_otel_search_ns;
	__u64 off_cpu_ns[OFF_CPU_STATE_COUNT], off_cpu_since_ns;
	struct unwind_rule rule;
	struct frame_registers regs;
	struct mapping mapping; // of the current frame
	struct mapping jit;	// of the runtime that generates anonymous code, or RUNTIME_NONE
	struct mapping mappings[WALK_MAPPINGS_MAX];
	struct stack_memory stack;
	struct vma_scratch vma;
	struct go_stacks go;
	// Mappings that this walk looked up in the maple tree, to add to the thread's cache.
	struct cached_mapping new_mappings[MAPPING_CACHE_SIZE];

	union {
		struct file_record file;
		struct thread_scratch thread;
	};

	struct task_state fallback_state;
#ifdef __TARGET_ARCH_arm64
	struct aarch64_emulator emulator;
#endif
	struct allocation_walk allocation;
	EACH_RUNTIME(RUNTIME_WALK_MEMBER)

	// Last, because a load or store has a 16-bit offset. A shallow stack touches only the
	// start.
	struct sample_record record;
	__u64 words[KERNEL_FRAMES_MAX + USER_FRAMES_MAX +
		    (LABEL_BYTES_MAX + sizeof(struct sample_trailer)) / 8];
};

// Calls `callback` up to `count` times, and returns the w->search_result that it has set, or 0. The
// verifier explores a callback once, but a plain loop once for each iteration.
static __always_inline __u64 walk_search(struct walk *w, __u32 count,
					 long (*callback)(__u32 index, struct walk **context))
{
	struct walk *context = w;
	w->search_result = 0;
	bpf_loop(count, callback, &context, 0);
	return w->search_result;
}

// Copies the stack around `address` into the window. The window never crosses a page boundary,
// because a read that extends into an unmapped page fails entirely.
BPF_GLOBAL_FUNC int stack_fill(struct stack_memory *memory, __u64 address)
{
	if (!memory || address % 8)
		return false;
	__u64 page_offset = address % PAGE_BYTES_MIN,
	      bytes_below = page_offset < WINDOW_BYTES_BELOW ? page_offset : WINDOW_BYTES_BELOW;
	__u64 size = PAGE_BYTES_MIN - page_offset + bytes_below;
	barrier_var(size);
	if (size > WINDOW_BYTES)
		size = WINDOW_BYTES;
	memory->start = address - bytes_below;
	memory->size = user_read_in_leaf(memory->words, size, (void *)memory->start) ? 0 : size;
	return memory->size != 0;
}

// Rotating the offset right by 3 bits checks `address` for bounds and 8-byte alignment in one
// comparison.
static __always_inline bool stack_window_contains(const struct stack_memory *memory, __u64 address)
{
	__u64 offset = address - memory->start;
	return (offset >> 3 | offset << 61) < memory->size / 8;
}

static __always_inline __u64 stack_get_word(const struct stack_memory *memory, __u64 address)
{
	return memory->words[(address - memory->start) % WINDOW_BYTES / 8];
}

STEP_INLINE bool stack_read(struct stack_memory *memory, __u64 address, __u64 *ret)
{
	if (unlikely(!stack_window_contains(memory, address)) && !stack_fill(memory, address))
		return false;
	*ret = stack_get_word(memory, address);
	return true;
}

// Like stack_read(), but fails instead of moving the window.
static __always_inline bool stack_peek(const struct stack_memory *memory, __u64 address, __u64 *ret)
{
	*ret = stack_get_word(memory, address);
	return stack_window_contains(memory, address);
}

// Steps to the caller by w->rule, which must be RULE_CFA or RULE_CFA_LOADED.
BPF_GLOBAL_FUNC int unwind_by_rule(struct walk *w)
{
	return w ? step_by_rule(&w->regs, &w->stack, &w->rule) : TRUNCATED_UNSUPPORTED;
}

// Returns 0 if `address` is unreadable.
static __always_inline __u64 user_read_word(__u64 address)
{
	__u64 word;
	user_read(&word, sizeof(word), (void *)address);
	return word;
}

// Returns a pointer to `word_count` words at `word_offset` in the unwind tables, or NULL. The
// recorder aligns tables so that no rule or layout crosses a slab boundary.
static __always_inline const __u32 *table_get_words(__u32 word_offset, __u32 word_count)
{
	__u32 slab_index = word_offset >> SLAB_SHIFT, zero = 0;
	void *slab = bpf_map_lookup_elem(&slabs, &slab_index);
	const __u32 *base = slab ? bpf_map_lookup_elem(slab, &zero) : NULL;
	__u64 offset = word_offset & (SLAB_WORDS - word_count);
	barrier_var(offset);
	return base ? base + offset : NULL;
}

// Returns the runtime layout at the start of the mapping's unwind table, or NULL.
static __always_inline const void *mapping_get_layout(const struct mapping *m)
{
	return table_get_words(m->table_offset, RUNTIME_LAYOUT_WORDS);
}

// Returns the address that corresponds to file offset 0 in this mapping. Addresses in layouts are
// relative to it.
static __always_inline __u64 mapping_get_base(const struct mapping *m)
{
	return m->start - m->file_off;
}

// A return address can be past the end of the calling function, so 1 is subtracted from it.
static __always_inline __u64 frame_get_code_address(const struct walk *w)
{
	return w->regs.pc - (!w->regs.interrupted | w->in_syscall);
}

// Returns false if the sample already has the maximum number of frames.
static __always_inline bool frame_push(struct walk *w, __u32 file, __u32 file_off)
{
	__u64 word_index = w->record.kernel_frames + w->record.user_frames;
	barrier_var(word_index);
	if (w->record.user_frames >= USER_FRAMES_MAX ||
	    word_index >= KERNEL_FRAMES_MAX + USER_FRAMES_MAX)
		return false;
	*(struct user_frame *)&w->words[word_index] = (struct user_frame){ file, file_off };
	w->record.user_frames++;
	return true;
}

// Returns the recorded user frame at `index`, where 0 is the leaf.
static __always_inline struct user_frame *walk_get_frame(struct walk *w, __u64 index)
{
	__u64 word_index = w->record.kernel_frames + index;
	barrier_var(word_index);
	return (void *)&w
		->words[unlikely(word_index >= KERNEL_FRAMES_MAX + USER_FRAMES_MAX) ? 0
										    : word_index];
}
