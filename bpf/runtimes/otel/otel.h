// Reads the data that OpenTelemetry SDKs publish for profilers: the process context (OTEP 4719),
// which is sent as a code record, and the thread context. Only the uploader parses either.
//
// Both are located by passes over the process's mappings, a few mappings per sample. The interval
// between passes grows with time, and passes stop while the mappings are unchanged.
#pragma once

#include "bpf/runtimes/otel/thread.h"
#include "bpf/unwind/mappings.h"

#define OTEL_SIGNATURE 0x5854435f4c45544f // "OTEL_CTX"
#define OTEL_VERSION 2
#define OTEL_SETS 512
#define OTEL_WAYS 4
#define OTEL_STEPS_PER_SAMPLE 16
#define OTEL_INTERVAL_MAX_NS 1000000000
#define OTEL_PASSES 2 // per change: the first pass may run before the header is written

struct mm_struct___size {
	unsigned long total_vm;
	int map_count;
} __attribute__((preserve_access_index));

#define VM_READ 1
#define VM_PFNMAP 0x400
#define VM_IO 0x4000
#define VM_DONTCOPY 0x20000

struct otel_header {
	__u64 signature;
	__u32 version, payload_size;
	__u64 published_ns; // 0 during an update
	__u64 payload;
};

// Threads update this without a lock, so each address is validated on every use.
struct otel_process {
	__u64 key; // get_process_key()
	__u64 header;
	__u64 exporter; // an address in the code of the file that exports otel_thread_ctx_v1
	__u64 cursor;	// 0 between passes
	__u64 first_ns, pass_ns;
	__u32 map_count, total_vm; // as of the last pass
	__u32 last_used;	   // time of the last sample, in units of 2^20 ns
	__u16 passes_left;
	__u16 total_vm_time; // when total_vm was read, in units of 2^30 ns
};

// Not a hash map: for a short-lived process, one update would cost more than the rest of its
// sample.
DEFINE_SHARED_CACHE(otel_processes, struct otel_process, OTEL_SETS, OTEL_WAYS)

static __always_inline bool otel_header_read(__u64 address, struct otel_header *ret)
{
	return address && !user_read(ret, sizeof(*ret), (void *)address) &&
	       ret->signature == OTEL_SIGNATURE && ret->version == OTEL_VERSION;
}

// Sets w->mapping.
static __always_inline bool otel_is_exporter(struct walk *w, __u64 address)
{
	return address && mapping_find(w, address) && w->mapping.state == TABLE_READY &&
	       w->mapping.descriptor.runtime == RUNTIME_OTEL;
}

// ---- Searching

static __always_inline bool otel_try_header(struct otel_process *p, __u64 address)
{
	struct otel_header header;
	if (!otel_header_read(address, &header))
		return false;
	p->header = address;
	return true;
}

// Returns whether the search should stop for this sample.
static __always_inline bool otel_search_step(struct walk *w, struct otel_process *p,
					     __u64 for_exporter)
{
	// A publisher must mark its header's mapping MADV_DONTFORK, which few other mappings are.
	__u64 required_flags = for_exporter ? VM_EXEC : VM_READ | VM_DONTCOPY;
	__u64 start = vma_find_next(&w->vma, w->mm, p->cursor, required_flags | VM_IO | VM_PFNMAP,
				    required_flags);
	p->cursor = w->vma.last + 1;
	if (!start)
		return !p->cursor;

	if (for_exporter ? otel_is_exporter(w, start) : otel_try_header(p, start)) {
		if (for_exporter)
			p->exporter = start;
		p->cursor = p->pass_ns = 0;
		p->passes_left = OTEL_PASSES;
		return true;
	}
	if (has_pending_page_copies()) {
		p->cursor = start;
		return true;
	}
	if (for_exporter && w->mapping.state < TABLE_READY)
		p->passes_left = OTEL_PASSES;
	return !p->cursor;
}

struct otel_search {
	struct walk *walk;
	struct otel_process *process;
	__u64 for_exporter;
};

static long otel_search_callback(__u32 index, struct otel_search *s)
{
	return otel_search_step(s->walk, s->process, s->for_exporter) != 0;
}

static __always_inline __u64 otel_get_next_pass_ns(const struct otel_process *p)
{
	__u64 interval_ns = p->pass_ns > p->first_ns ? (p->pass_ns - p->first_ns) / 3 : 0;
	return p->pass_ns +
	       (interval_ns < OTEL_INTERVAL_MAX_NS ? interval_ns : OTEL_INTERVAL_MAX_NS);
}

static __always_inline int otel_pass_is_due(struct otel_process *p, __u64 mm_address, __u64 now_ns)
{
	if (!p || now_ns < otel_get_next_pass_ns(p))
		return false;
	struct mm_struct___size *mm = (void *)mm_address;
	__u32 map_count = BPF_CORE_READ(mm, map_count), total_vm = BPF_CORE_READ(mm, total_vm);
	// A growing heap changes total_vm constantly, so that triggers a pass at most about once a
	// second.
	__u16 total_vm_time = now_ns >> 30;
	bool changed = map_count != p->map_count ||
		       (total_vm != p->total_vm && total_vm_time != p->total_vm_time);
	if (changed) {
		p->map_count = map_count;
		p->total_vm = total_vm;
		p->total_vm_time = total_vm_time;
	}
	__u32 remaining = changed ? OTEL_PASSES : p->passes_left;
	p->pass_ns = now_ns;
	p->passes_left = remaining ? remaining - 1 : 0;
	return remaining != 0;
}

// ---- Sampling

// Returns NULL between the passes of a process that publishes no context, so that its samples have
// no extra cost.
static __always_inline struct otel_process *otel_get_process(struct walk *w)
{
	if (!unlikely(w->record.time_boot_ns >= w->next_otel_search_ns))
		return NULL;
	__u64 key = get_process_key(w);
	struct otel_process *set = otel_processes_at(key);
	if (!set)
		return NULL;

	// A new process evicts the least recently sampled one.
	__u32 now = w->record.time_boot_ns >> 20;
	__u64 way = 0;
	for (__u64 i = 1; i < OTEL_WAYS && set[way].key != key; i++)
		if (set[i].key == key || now - set[i].last_used > now - set[way].last_used)
			way = i;
	if (set[way].key != key)
		set[way] = (struct otel_process){ key, .first_ns = w->record.time_boot_ns };
	set[way].last_used = now;
	return &set[way];
}

// Appends the process context as a pseudo-frame after the outermost frame. Returns whether the
// process has a context.
BPF_GLOBAL_FUNC int otel_push_context(struct walk *w, __u64 address)
{
	struct otel_header h;
	if (!w || !otel_header_read(address, &h))
		return false;
	if (!h.published_ns)
		return true;
	__u64 key = hash_word(hash_word(get_process_key(w), address), h.published_ns);
	__u64 serial = code_record_lookup(key);
	if (!serial) {
		code_begin(w, FRAME_PROCESS_CONTEXT);
		if (h.payload_size > CODE_BYTES_MAX)
			counter_increment(COUNT_LABEL_TRUNCATED);
		else if (code_copy(w, h.payload, h.payload_size) &&
			 user_read_word(address + offsetof(struct otel_header, published_ns)) ==
				 h.published_ns)
			serial = code_send(w, key);
	}
	if (serial)
		code_frame_push(w, serial, 0);
	return true;
}

// Must run last, because it looks up mappings that are not on the stack.
BPF_GLOBAL_FUNC int otel_end(struct walk *w, struct otel_process *p, __u64 published)
{
	if (!w || !p)
		return 0;
	if (published && otel_is_exporter(w, p->exporter)) {
		__u64 record = user_read_word(otel_get_variable_address(w));
		return record ? otel_add_label(w, record) : 0;
	}
	if (p->cursor || otel_pass_is_due(p, w->mm, w->record.time_boot_ns))
		bpf_loop(OTEL_STEPS_PER_SAMPLE, otel_search_callback,
			 &(struct otel_search){ w, p, published }, 0);
	if (!p->header && !p->cursor)
		w->next_otel_search_ns = otel_get_next_pass_ns(p);
	return 0;
}
