// Finds the Erlang process that the sampled scheduler thread is running.
//
// The VM stores a pointer to ErtsSchedulerData under a pthread key. Among the words near the thread
// pointer, the right one is that whose `thread` member is the sampled thread's pthread_t.
#pragma once

#include "bpf/arch/cpu.h"
#include "bpf/core/cache.h"
#include "bpf/core/files.h"
#include "bpf/unwind/context.h"

#define BEAM_SCHEDULER_CACHE_ENTRIES 1024
#define BEAM_STACK_SEARCH_WORDS 64
#define BEAM_PROCESS_NOT_FOUND 1 // an unreadable address
#define BEAM_SCAN_BYTES_MAX (256 * 1024)
#define BEAM_UNKNOWN_STACK_POINTER 1 // in no process's stack

// In JIT code, the thread's stack continues at most this far below the X registers.
#define BEAM_THREAD_STACK_DISTANCE_MAX 256

// ErtsSchedulerData
struct beam_scheduler {
	__u64 registers, timers[3], thread, match_process, unused[15], process;
	__u32 type, padding;
};

#define BEAM_SCHEDULER_TYPE_COUNT 3

// Word indexes in the VM's Process: stop, heap, hend, i and current. Only on x86-64 does
// frame_pointer follow stop.
#define BEAM_FRAME_POINTER_WORDS CALL_PUSHES_RETURN_ADDRESS
#define BEAM_PROCESS_STACK 11
#define BEAM_PROCESS_HEAP (23 + BEAM_FRAME_POINTER_WORDS)
#define BEAM_PROCESS_STACK_END (24 + BEAM_FRAME_POINTER_WORDS)
#define BEAM_PROCESS_RESUME (30 + BEAM_FRAME_POINTER_WORDS)
#define BEAM_PROCESS_FUNCTION (57 + BEAM_FRAME_POINTER_WORDS)
#define BEAM_PROCESS_WORDS (BEAM_PROCESS_FUNCTION + 1)
#define BEAM_PROCESS_TAIL_WORDS 64 // one of these later words points to its scheduler

// The address of a thread's ErtsSchedulerData. An entry has no key, because beam_scheduler_read()
// validates it.
DEFINE_CACHE(beam_scheduler_cache, __u64, BEAM_SCHEDULER_CACHE_ENTRIES)

static __always_inline const struct beam_scheduler *beam_get_scheduler(const struct walk *w)
{
	return (const void *)w->beam.buffer;
}

// Reads `address` as an ErtsSchedulerData, and returns whether it belongs to `thread`.
static __always_inline bool beam_scheduler_read(struct walk *w, __u64 address, __u64 thread)
{
	const struct beam_scheduler *s = beam_get_scheduler(w);
	return address && address % 64 == 0 &&
	       !user_read(w->beam.buffer, sizeof(*s), (void *)address) &&
	       thread - s->thread <= PTHREAD_DISTANCE_MAX && s->registers &&
	       s->type < BEAM_SCHEDULER_TYPE_COUNT;
}

static long beam_scheduler_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	__u64 thread = cpu_get_thread_pointer(),
	      word = user_read_word(thread - PTHREAD_DISTANCE_MAX + 8 * (__u64)index);
	w->beam.search_result[0] = beam_scheduler_read(w, word, thread) ? word : 0;
	return w->beam.search_result[0] != 0;
}

// Returns whether `address` is a Process that runs on `scheduler`.
static __always_inline bool beam_process_runs_on(struct walk *w, __u64 address, __u64 scheduler)
{
	if (address % 8 ||
	    user_read(w->beam.buffer, 8 * (BEAM_PROCESS_WORDS + BEAM_PROCESS_TAIL_WORDS),
		      (void *)address) ||
	    w->beam.buffer[0] % 16 != 3) // the tag of a pid
		return false;
	for (int i = 0; i < BEAM_PROCESS_TAIL_WORDS; i++)
		if (w->beam.buffer[BEAM_PROCESS_WORDS + i] == scheduler)
			return true;
	return false;
}

static long beam_saved_process_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	__u64 word = user_read_word(w->regs.values[REG_SP] - 8 * (__u64)index);
	w->beam.search_result[1] =
		beam_process_runs_on(w, word, w->beam.search_result[0]) ? word : 0;
	return w->beam.search_result[1] != 0;
}

// Loads the thread's ErtsSchedulerData for beam_get_scheduler(), and sets search_result[0] to its
// address. Returns false if the thread is not a scheduler.
static __always_inline bool beam_scheduler_find(struct walk *w)
{
	__u64 thread = cpu_get_thread_pointer();
	__u64 *cached = beam_scheduler_cache_at(hash_word(settings.hash_seed, thread));
	if (!cached)
		return false;
	struct beam_walk *b = &w->beam;
	b->search_result[0] = READ_ONCE(*cached);
	if (beam_scheduler_read(w, b->search_result[0], thread))
		return true;
	struct walk *context = w;
	bpf_loop(PTHREAD_KEYS_SEARCH_WORDS, beam_scheduler_callback, &context, 0);
	if (b->search_result[0])
		*cached = b->search_result[0];
	return b->search_result[0];
}

// Returns the address of the current Process, 0 if the scheduler has none, or
// BEAM_PROCESS_NOT_FOUND.
BPF_GLOBAL_FUNC __u64 beam_process_find(struct walk *w)
{
	if (!w || !beam_scheduler_find(w))
		return BEAM_PROCESS_NOT_FOUND;
	struct walk *context = w;
	struct beam_walk *b = &w->beam;
	const struct beam_scheduler *s = beam_get_scheduler(w);
	if (!s->process || s->process != s->match_process)
		return s->process;
	// A match specification runs as a pseudo-process. The BIF has saved the real one on the
	// stack.
	bpf_loop(BEAM_STACK_SEARCH_WORDS, beam_saved_process_callback, &context, 0);
	return b->search_result[1] ?: BEAM_PROCESS_NOT_FOUND;
}

// Reads the Process at `process`, and returns whether `sp` is within its stack. An `sp` of 0
// selects the saved stack pointer, Process.stop.
static __always_inline bool beam_process_read(struct walk *w, __u64 process, __u64 sp)
{
	struct beam_walk *b = &w->beam;
	if (user_read(b->buffer, 8 * BEAM_PROCESS_WORDS, (void *)process))
		return false;
	b->heap = b->buffer[BEAM_PROCESS_HEAP];
	b->scan_address = sp ?: b->buffer[BEAM_PROCESS_STACK];
	b->stack_end = b->buffer[BEAM_PROCESS_STACK_END] - 8; // the last word returns to the VM
	// The garbage collector moves the stack and frees the old heap before it updates
	// Process.heap.
	b->stack_moved = b->scan_address < b->heap || b->scan_address > b->stack_end + 8;
	if (b->stack_moved) {
		b->heap = b->scan_address;
		b->stack_end = b->scan_address + BEAM_SCAN_BYTES_MAX + 8;
	}
	b->scan_limit = b->stack_end < b->scan_address + BEAM_SCAN_BYTES_MAX
				? b->stack_end
				: b->scan_address + BEAM_SCAN_BYTES_MAX;
	return !sp || !b->stack_moved;
}
