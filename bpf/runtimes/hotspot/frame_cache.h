// Resolves a pc in a compiled method to its Java frames with the VM's debug info, and caches them.
//
// Debug info exists for calls and safepoints. A PcDesc refers to a scope, which has a method, a
// bytecode index and the sender scope that it is inlined into.
#pragma once

#include "bpf/runtimes/hotspot/code_record.h"
#include "bpf/runtimes/hotspot/cpu.h"

#define HOTSPOT_FRAME_CACHE_ENTRIES 8192
#define HOTSPOT_CACHED_FRAMES_MAX 11
#define HOTSPOT_PC_SEARCH_STEPS_MAX 16
#define HOTSPOT_PC_DESCS_PER_READ (HOTSPOT_COPY_BYTES / sizeof(struct hotspot_pc_desc))
#define HOTSPOT_REEXECUTE 1

struct hotspot_pc_desc {
	__s32 offset; // from the start of the code
	__u32 scope, objects, flags;
};

// A prefix of struct hotspot_frame_entry. Only return addresses are cached.
struct hotspot_frame_cache_entry {
	__u64 words[__builtin_offsetof(struct hotspot_frame_entry, frames) / 8 +
		    HOTSPOT_CACHED_FRAMES_MAX];
};

DEFINE_CACHE(hotspot_frame_cache, struct hotspot_frame_cache_entry, HOTSPOT_FRAME_CACHE_ENTRIES)

static __always_inline __u64 hotspot_get_frame_key(const struct walk *w)
{
	return hash_word(w->process_key, w->regs.pc);
}

// Looks up the current return address in the frame cache. On a hit, sets w->hotspot.entry and
// returns true.
BPF_GLOBAL_FUNC int hotspot_lookup_cached_frames(struct walk *w)
{
	if (!w)
		return false;
	struct hotspot_frame_entry *entry = &w->hotspot.entry;
	if (w->hotspot.entry_pc == w->regs.pc)
		return true;
	w->hotspot.entry_pc = 0;
	__u64 key = hotspot_get_frame_key(w);
	const struct hotspot_frame_cache_entry *cached = hotspot_frame_cache_at(key);
	if (!cached)
		return false;
	cache_copy(entry, cached, sizeof(*cached));
	if (entry->key != key || !code_is_cached(entry->oldest_serial))
		return false;

	// Compile IDs are unique, but a freed nmethod retains its ID until it is overwritten.
	if (!hotspot_header_read(w, entry->blob,
				 w->hotspot.vm.vmstruct_fields[HS_COMPILE_ID] + 4) ||
	    hotspot_get_blob_field(w, __u32, HS_COMPILE_ID) != entry->compile_id ||
	    hotspot_get_blob_field(w, __u32, HS_BLOB_SIZE) != entry->blob_size)
		return will_retry_after_copy();
	w->hotspot.entry_pc = w->regs.pc;
	return true;
}

static __always_inline int hotspot_cache_frames(struct walk *w)
{
	w->hotspot.entry_pc = w->regs.pc;
	struct hotspot_frame_entry *entry = &w->hotspot.entry;
	entry->key = hotspot_get_frame_key(w);
	struct hotspot_frame_cache_entry *cached = hotspot_frame_cache_at(entry->key);
	if (cached && entry->count <= HOTSPOT_CACHED_FRAMES_MAX)
		cache_copy(cached, entry, sizeof(*cached));
	return 0;
}

// Appends `method` to w->hotspot.entry as the caller of the frames there. As in the VM's stack
// traces, a hidden method is omitted, unless it is the leaf.
BPF_GLOBAL_FUNC int hotspot_append_frame(struct walk *w, __u64 method, __u32 position)
{
	if (!w || !hotspot_method_find(w, method))
		return false;
	struct hotspot_frame_entry *entry = &w->hotspot.entry;
	const struct hotspot_method *m = &w->hotspot.method;
	__u64 count = entry->count;
	barrier_var(count);
	if (count >= HOTSPOT_SCOPES_MAX || position > m->bytecode_size + 1)
		return false;
	if (m->hidden && (count || !w->regs.interrupted))
		return true;

	if (count)
		entry->frames[(count - 1) % HOTSPOT_SCOPES_MAX].file_off |= HOTSPOT_INLINED;
	entry->frames[count] = (struct user_frame){ make_file_id(m->serial, FILE_CODE), position };
	entry->count++;
	if (m->serial < entry->oldest_serial)
		entry->oldest_serial = m->serial;
	return true;
}

// Decodes the next UNSIGNED5 value in w->hotspot.code. Returns the value in the low 32 bits and the
// offset of the next in the high 32 bits. `previous` is the previous result, or 0.
BPF_GLOBAL_FUNC __u64 hotspot_decode_unsigned5(struct walk *w, __u64 previous)
{
	if (!w)
		return 0;
	__u64 offset = previous >> 32 & 15;
	__u32 value = 0, bias = hotspot_is_biased(w);
	for (int i = 0; i < HOTSPOT_UNSIGNED5_BYTES_MAX; i++) {
		__u8 byte = w->hotspot.code[offset++];
		value += (byte - bias) << 6 * i;
		if (byte < HOTSPOT_UNSIGNED5_CONTINUATION)
			break;
	}
	return offset << 32 | value;
}

// Decodes the scope at `offset` into w->hotspot.scope, and returns whether that succeeded.
BPF_GLOBAL_FUNC int hotspot_scope_read(struct walk *w, __u32 offset)
{
	if (!w || user_read(w->hotspot.code, 3 * HOTSPOT_UNSIGNED5_BYTES_MAX,
			    (void *)(w->hotspot.scopes + offset)))
		return false;
	struct hotspot_scope *scope = &w->hotspot.scope;
	__u64 sender = hotspot_decode_unsigned5(w, 0), index = hotspot_decode_unsigned5(w, sender);
	scope->sender_offset = sender;
	scope->position = hotspot_decode_unsigned5(w, index);
	scope->position += !scope->position; // on entry, before the first bytecode
	scope->method_pointer = w->hotspot.metadata + 8 * ((__u32)index - 1ULL);
	return true;
}

// Returns `a < b` as 1 or 0. It is branchless so that the verifier has only one path to explore.
static __always_inline __u64 hotspot_is_less(__s64 a, __s64 b)
{
	__u64 is_less = a - b;
	barrier_var(is_less);
	is_less >>= 63;
	barrier_var(is_less);
	return is_less;
}

// Searches the `count` PcDescs at `pcs` for the first whose pc offset is at least `offset`; the
// last PcDesc always qualifies. Copies it to w->hotspot.object and returns its byte offset there,
// or -1 on failure.
static __always_inline __s64 hotspot_pc_desc_search(struct walk *w, __u64 pcs, __u64 count,
						    __s32 offset)
{
	const __u64 size = sizeof(struct hotspot_pc_desc);
	for (int i = 0; i < HOTSPOT_PC_SEARCH_STEPS_MAX && count > HOTSPOT_PC_DESCS_PER_READ; i++) {
		__u64 half = count / 2;
		count -= half;
		pcs += hotspot_is_less(hotspot_read(__s32, pcs + (count - 1) * size), offset) *
		       half * size;
	}
	if (!hotspot_copy(w->hotspot.object, pcs, count * size))
		return -1;
	const struct hotspot_pc_desc *copied = (void *)w->hotspot.object;
	for (__u64 i = 0; i < HOTSPOT_PC_DESCS_PER_READ && i < count; i++)
		if (copied[i].offset >= offset)
			return i * size;
	return -1;
}

// Returns the scope offset of the first PcDesc at or after `pc` in w->hotspot.blob, or 0 if control
// does not appear to flow from `pc` to it. Sets w->hotspot.entry.exact.
static __always_inline __u32 hotspot_scope_find(struct walk *w, __u64 pc)
{
	struct hotspot_walk *h = &w->hotspot;
	__u64 blob = h->blob.address, base = blob;
	h->metadata = hotspot_get_blob_field(w, __u32, HS_METADATA);
	if (h->vm.version < 25) {
		h->metadata += blob;
		h->scopes = hotspot_get_blob_field(w, __u64, HS_SCOPES);
	} else {
		base = hotspot_get_blob_field(w, __u64, HS_IMMUTABLE_DATA);
		h->metadata += hotspot_get_blob_field(w, __u64, HS_MUTABLE_DATA);
		h->scopes = base + hotspot_get_blob_field(w, __u32, HS_SCOPES);
	}

	__u64 pcs = base + hotspot_get_blob_field(w, __u32, HS_PCS);
	__u64 end = base + hotspot_get_blob_field(w, __u32, HS_PCS_END);
	__s32 offset = pc - h->blob.code;
	__s64 desc_offset = hotspot_pc_desc_search(
		w, pcs, (end - pcs) / sizeof(struct hotspot_pc_desc), offset);
	if (desc_offset < 0)
		return 0;
	struct hotspot_pc_desc desc =
		*(const struct hotspot_pc_desc *)hotspot_index_copy(h->object, desc_offset);
	h->entry.exact = desc.offset == offset;
	if (h->entry.exact)
		return desc.scope;

	// Uncommon traps are at the end of the method, far from the branches that reach them.
	bool is_uncommon_trap =
		desc.flags & HOTSPOT_REEXECUTE && hotspot_follows_call(h->blob.code + desc.offset);
	return is_uncommon_trap || hotspot_contains_epilogue(w, pc, desc.offset - offset)
		       ? 0
		       : desc.scope;
}

enum hotspot_code_region {
	HOTSPOT_PROLOGUE,
	HOTSPOT_BODY,
	HOTSPOT_EPILOGUE,
};

// Sets w->hotspot.entry for `pc` in w->hotspot.blob, and returns whether that succeeded.
BPF_GLOBAL_FUNC int hotspot_resolve_frames(struct walk *w, __u64 pc,
					   enum hotspot_code_region region)
{
	if (!w)
		return false;
	const struct hotspot_blob *b = &w->hotspot.blob;
	struct hotspot_frame_entry *entry = &w->hotspot.entry;
	w->hotspot.entry_pc = 0;
	entry->blob = b->address;
	entry->blob_size = b->size;
	entry->compile_id = hotspot_get_blob_field(w, __u32, HS_COMPILE_ID);
	entry->frame_bytes = b->frame_bytes;
	entry->oldest_serial = shared.code_serial;
	entry->native = b->kind == BLOB_NATIVE;
	entry->count = entry->exact = 0;

	struct hotspot_scope *scope = &w->hotspot.scope;
	scope->sender_offset =
		region == HOTSPOT_BODY && !entry->native ? hotspot_scope_find(w, pc) : 0;
	if (!scope->sender_offset)
		return hotspot_append_frame(w, hotspot_get_blob_field(w, __u64, HS_METHOD),
					    region == HOTSPOT_PROLOGUE);

	// Without DebugNonSafepoints, the instructions before a PcDesc may belong to any inlined
	// method, so only the outermost, compiled method is reported for them.
	bool is_precise = entry->exact || w->hotspot.vm.debug_non_safepoints;
	for (int i = 0; i < HOTSPOT_SCOPES_MAX && scope->sender_offset; i++) {
		if (!hotspot_scope_read(w, scope->sender_offset))
			return false;
		if ((is_precise || !scope->sender_offset) &&
		    !hotspot_append_frame(w, user_read_word(scope->method_pointer),
					  scope->position))
			return false;
	}
	return !scope->sender_offset;
}

// Marks the only frame of w->hotspot.entry, whose pc has no debug info, as possibly that of an
// inlined method. Returns whether that succeeded.
BPF_GLOBAL_FUNC int hotspot_mark_inexact(struct walk *w)
{
	__u64 serial =
		w ? hotspot_get_inexact_serial(w, hotspot_get_blob_field(w, __u64, HS_METHOD)) : 0;
	if (w && serial)
		w->hotspot.entry.frames[0].file = make_file_id(serial, FILE_CODE);
	return serial != 0;
}

// Pushes the frames of w->hotspot.entry. Returns false if the sample has no capacity for them.
BPF_GLOBAL_FUNC int hotspot_push_frames(struct walk *w)
{
	if (!w)
		return false;
	const struct hotspot_frame_entry *entry = &w->hotspot.entry;
	__u64 count = entry->count, first_index = w->record.kernel_frames + w->record.user_frames;
	barrier_var(count);
	barrier_var(first_index);
	if (count > HOTSPOT_SCOPES_MAX || first_index > KERNEL_FRAMES_MAX + USER_FRAMES_MAX ||
	    w->record.user_frames + count > USER_FRAMES_MAX)
		return false;
	for (__u64 i = 0; i < count; i++)
		w->words[first_index + i] = *(const __u64 *)&entry->frames[i];
	w->record.user_frames += count;
	return true;
}
