// Goroutine samples: the stacks of parked goroutines, found by a periodic scan of runtime.allgs.
//
// A scan examines at most GOROUTINES_PER_SCAN goroutines of a process, one from each equal stratum
// of the list. Every goroutine has the same probability of being examined, and the weight
// compensates for it.
//
// The process is not stopped, so a goroutine can run while its stack is copied. Its g is therefore
// read before and after the copy. The runtime changes the g whenever the goroutine runs or its
// stack moves.
#pragma once

#include "bpf/events/sample.h"
#include "bpf/events/scan.h"

#define GOROUTINES_PER_SCAN 128
#define GO_G_WORDS 46 // covers `labels`, and no release has a smaller g
#define GO_STATUS_WAITING 4
#define GO_STATUS_SCAN 0x1000
#define GO_WAIT_REASON_OFFSET 32  // from atomicstatus
#define GO_CREATOR_PC_DISTANCE 64 // from gopc to labels
#define GO_STACK_PAGES_PER_COPY 8
#define GO_REASON_LABEL "\0" LABEL_WAIT_REASON // with the flag byte and the key's NUL

union go_g_copy {
	struct go_g g;
	__u64 words[GO_G_WORDS];
};

struct goroutine_scan {
	// The process.
	__u64 task;
	struct go_layout layout;
	__u64 base; // mapping_get_base() of its Go file
	__u64 list, count;
	__u32 stratum_count, next_stratum;

	// The goroutine.
	__u64 address; // 0 between goroutines
	union go_g_copy before, after;
	bool needs_check; // the next pass may copy pages of the stack
	bool has_changed;
	__u16 reason;
	char reason_text[GO_WAIT_REASON_BYTES_MAX + 1];
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__uint(key_size, 4);
	__uint(value_size, sizeof(struct goroutine_scan));
} goroutine_scans SEC(".maps");

static __always_inline struct goroutine_scan *goroutine_scan_get(void)
{
	__u32 zero = 0;
	return bpf_map_lookup_elem(&goroutine_scans, &zero);
}

static __always_inline bool task_read_memory(struct task_struct *task, void *to, __u32 size,
					     __u64 from)
{
	return !bpf_copy_from_user_task(to, size, (void *)from, task, 0);
}

static __always_inline __u64 goroutine_get_word(const struct goroutine_scan *s, __u64 offset)
{
	__u64 index = offset / 8;
	barrier_var(index);
	return index < GO_G_WORDS ? s->before.words[index] : 0;
}

// Starts the scan of a process. Returns false if it has no goroutines that can be found.
static __noinline bool goroutine_scan_open_process(struct goroutine_scan *s, struct walk *w,
						   struct task_struct *task)
{
	w->mm = (__u64)task->mm;
	w->mapping_count = w->new_mapping_count = 0;
	scan_set_sampled_task(task);
	bool is_go = runtime_find_mapping(w, RUNTIME_GO);
	shared.scanner = 0;
	if (!is_go)
		return false;

	const struct go_layout *layout = go_get_layout(&w->mapping);
	s->base = mapping_get_base(&w->mapping);
	if (!layout || !layout->allgs) {
		counter_increment(COUNT_GOROUTINES_NOT_FOUND);
		return false;
	}
	s->layout = *layout;
	if (!task_read_memory(task, &s->list, 16, s->base + layout->allgs) || s->count >> 32)
		return false;
	s->stratum_count = s->count < GOROUTINES_PER_SCAN ? s->count : GOROUTINES_PER_SCAN;
	s->next_stratum = 0;
	s->address = 0;
	s->reason = GO_WAIT_REASONS_MAX;
	return true;
}

// The recorder advances the phase by the golden ratio, so consecutive scans cover a stratum evenly.
// Each stratum adds a different constant, so that a periodic pattern in the list cannot alias.
static __always_inline __u64 goroutine_scan_get_index(const struct goroutine_scan *s, __u64 stratum)
{
	__u32 fraction = shared.goroutine_scan.phase + hash_word(settings.hash_seed, stratum);
	return (stratum * s->count + (fraction * s->count >> 32)) / s->stratum_count;
}

static __always_inline void goroutine_read_reason(struct goroutine_scan *s,
						  struct task_struct *task, __u16 reason)
{
	struct go_string text = {};
	task_read_memory(task, &text, sizeof(text),
			 s->base + s->layout.wait_reasons + reason * sizeof(text));
	// Two comparisons of the size would be merged into one of a copy, which Linux 6.12 and
	// earlier do not relate to the size.
	__u64 last_index = text.size - 1;
	barrier_var(last_index);
	if (last_index < GO_WAIT_REASON_BYTES_MAX &&
	    task_read_memory(task, s->reason_text, last_index + 1, text.address))
		s->reason_text[last_index + 1] = 0;
	else
		__builtin_memcpy(s->reason_text, "other", sizeof("other"));
	s->reason = reason;
}

// Examines one stratum, and stops the loop if its goroutine is parked.
static long goroutine_select_callback(__u32 index, struct task_struct **task)
{
	struct goroutine_scan *s = goroutine_scan_get();
	if (!s || s->next_stratum >= s->stratum_count)
		return 1;
	__u64 address = 0, element = s->list + 8 * goroutine_scan_get_index(s, s->next_stratum++);
	// A g refers to itself, which rejects an element of a list that was being replaced. One
	// that has an m is running on the system stack, whatever its status.
	if (!task_read_memory(*task, &address, sizeof(address), element) ||
	    !task_read_memory(*task, &s->before, sizeof(s->before), address) ||
	    s->before.g.sched_g != address || s->before.g.m)
		return 0;
	__u32 status = goroutine_get_word(s, s->layout.g_status);
	__u8 reason = goroutine_get_word(s, s->layout.g_status + GO_WAIT_REASON_OFFSET);
	if ((status & ~GO_STATUS_SCAN) != GO_STATUS_WAITING || reason >= GO_WAIT_REASONS_MAX ||
	    s->layout.ignored_wait_reasons >> reason & 1)
		return 0;
	__u64 creator_pc = goroutine_get_word(s, s->layout.g_labels - GO_CREATOR_PC_DISTANCE);
	if (function_range_contains(&s->layout.gcenable, creator_pc - s->base))
		return 0;
	if (reason != s->reason)
		goroutine_read_reason(s, *task, reason);
	s->address = address;
	return 1;
}

// Selects the next parked goroutine, and requests the innermost pages of its stack. Returns false
// if the process has no more.
static __noinline bool goroutine_scan_advance(struct goroutine_scan *s, struct memory_copy *copy,
					      struct task_struct *task)
{
	bpf_loop(GOROUTINES_PER_SCAN, goroutine_select_callback, &task, 0);
	if (!s->address)
		return false;
	scan_discard_pages(copy);
	__u64 page = s->before.g.sched_sp / COPY_PAGE_BYTES * COPY_PAGE_BYTES;
#pragma nounroll
	for (int i = 0; i < GO_STACK_PAGES_PER_COPY && page < s->before.g.stack_high; i++) {
		memory_copy_find(page, 1, false);
		page += COPY_PAGE_BYTES;
	}
	s->needs_check = true;
	s->has_changed = false;
	return true;
}

// Sets s->has_changed if the g differs from its first copy.
static __noinline void goroutine_check_unchanged(struct goroutine_scan *s, struct task_struct *task)
{
	__u64 difference = !task_read_memory(task, &s->after, sizeof(s->after), s->address);
#pragma nounroll
	for (int i = 0; i < GO_G_WORDS; i++)
		difference |= s->before.words[i] ^ s->after.words[i];
	s->has_changed |= difference != 0;
	s->needs_check = s->before.g.stack_high - s->before.g.sched_sp >
			 (GO_STACK_PAGES_PER_COPY - 1) * COPY_PAGE_BYTES;
}

// A parked goroutine's saved pc is a return address, and Go code has no callee-saved registers. It
// has no system stack, so unwinding fails at a call from C.
static __always_inline void goroutine_load_registers(struct walk *w, const struct goroutine_scan *s)
{
	const struct go_g *g = &s->before.g;
	w->regs.pc = g->sched_pc;
	w->regs.values[REG_SP] = w->leaf_sp = g->sched_sp;
	w->regs.saved_at[SAVED_FP] = w->regs.saved_at[SAVED_BASE_REGISTER] = SAVED_LOST;
	w->regs.interrupted = w->in_syscall = w->on_new_stack = false;
	w->go = (struct go_stacks){
		.goroutine = s->address,
		.low = g->stack_low,
		.high = g->stack_high,
		.goroutine_sp = g->sched_sp,
		.parked_labels = goroutine_get_word(s, s->layout.g_labels),
		.loaded = true,
	};
}

static __noinline void goroutine_begin_sample(struct walk *w, const struct goroutine_scan *s,
					      struct task_struct *task, struct task_state *state)
{
	sample_begin(w, task, state, SAMPLE_GOROUTINE);
	w->record.value = shared.goroutine_scan.elapsed_ns * s->count / s->stratum_count;
	bool has_stack = unwind_begin(w, task, false) && !s->has_changed;
	w->result = has_stack ? STEP_CALLER : TRUNCATED_STACK_READ;
	goroutine_load_registers(w, s);
}

// Returns a walk for the next pass over a goroutine of `task`, or NULL if there is none.
static __noinline struct walk *goroutine_scan_begin(struct task_struct *task)
{
	struct goroutine_scan *s = goroutine_scan_get();
	struct memory_copy *copy = memory_copy_get();
	if (!s || !copy)
		return NULL;
	bool is_open = s->task == (__u64)task;
	s->task = 0;
	struct task_state *state =
		task->mm && task == task->group_leader ? target_get_state(task, true, NULL) : NULL;
	struct walk *w = state && !state->before_exec ? walk_acquire() : NULL;
	if (!w)
		return NULL;
	if ((!is_open && !goroutine_scan_open_process(s, w, task)) ||
	    (!s->address && !goroutine_scan_advance(s, copy, task))) {
		walk_release(w);
		return NULL;
	}

	s->task = (__u64)task;
	scan_begin_pass(copy, task);
	if (s->needs_check)
		goroutine_check_unchanged(s, task);
	goroutine_begin_sample(w, s, task, state);
	return w;
}

// Unlike unwind_callback(), it lets no runtime resume: those would add the frames of a thread.
static long goroutine_unwind_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	if (w->result != STEP_CALLER)
		return 1;
	int r = unwind_fast_path(w);
	w->result = r == STEP_NATIVE ? unwind_frame(w) : r;
	return 0;
}

static __always_inline void goroutine_add_reason(struct walk *w, const struct goroutine_scan *s)
{
	char *label = label_reserve(w, sizeof(GO_REASON_LABEL) + sizeof(s->reason_text));
	if (!label)
		return;
	__builtin_memcpy(label, GO_REASON_LABEL, sizeof(GO_REASON_LABEL));
	w->record.label_bytes += sizeof(GO_REASON_LABEL) +
				 bpf_probe_read_kernel_str(label + sizeof(GO_REASON_LABEL),
							   sizeof(s->reason_text), s->reason_text);
}

// Sends the sample, unless it needs another pass.
static __noinline void goroutine_scan_end(struct walk *w, struct task_struct *task)
{
	struct goroutine_scan *s = goroutine_scan_get();
	struct otel_process *otel = otel_get_process(w);
	if (otel && otel->header)
		otel_push_context(w, otel->header);
	if (s)
		goroutine_add_reason(w, s);
	go_end(w);
	unwind_set_truncation(w);
	if (!scan_end_pass(task) && s) {
		s->address = 0;
		sample_send_with_trailer(w, s->count / s->stratum_count, 0);
	}
	walk_release(w);
}

SEC("iter.s/task")
int scan_goroutines(struct bpf_iter__task *ctx)
{
	struct task_struct *task = ctx->task;
	struct walk *w = task ? goroutine_scan_begin(task) : NULL;
	if (!w)
		return 0;
	struct walk *context = w;
	bpf_loop(UNWIND_ITERATIONS_MAX, goroutine_unwind_callback, &context, 0);
	goroutine_scan_end(w, task);
	return 1;
}
