// Converts a MethodDesc (coreclr's vm/method.hpp) to a frame.
//
// A method of an assembly is recorded as an offset in the assembly's file
// (format/runtimes/dotnet.h), so no metadata is read here. A dynamic method has its name in memory,
// and is recorded with a code record.
#pragma once

#include "bpf/runtimes/dotnet/code_heaps.h"
#include "bpf/unwind/mappings.h"
#include "format/runtimes/dotnet.h"

#define DOTNET_ROW_BITS 12 // bits of the metadata row in a MethodDesc (low) and its chunk (high)
#define DOTNET_KIND_MASK 7
#define DOTNET_KIND_DYNAMIC 7

struct dotnet_method {
	__u16 row;
	__u8 chunk_offset, flags; // `chunk_offset` is in words
	__u16 slot, kind;
};

struct dotnet_chunk {
	__u64 type, next;
	__u16 sizes, row;
};

// `frame` is a struct user_frame as one word, or 0 for none. A code record's serial number extends
// into the bits of the file offset.
static __always_inline bool dotnet_is_code_record(__u64 frame)
{
	return frame % FILE_SLOTS == FILE_CODE;
}

static __always_inline __u64 dotnet_send_code_record(struct walk *w, __u64 key)
{
	__u64 serial = code_record_lookup(key) ?: code_send(w, key);
	return serial ? serial << FILE_SLOT_BITS | FILE_CODE : 0;
}

// `text` contains the characters, and `size` includes the terminating NUL.
BPF_GLOBAL_FUNC __u64 dotnet_get_constant_frame(struct walk *w, __u64 text, __u64 size)
{
	if (!w)
		return 0;
	code_begin(w, FRAME_DOTNET);
	code_put(w, text, size);
	return dotnet_send_code_record(w, hash_word(settings.hash_seed + FRAME_DOTNET, text));
}

static __always_inline __u64 dotnet_get_stub_frame(struct walk *w)
{
	__u64 text = 0;
	__builtin_memcpy(&text, DOTNET_STUB_NAME, sizeof(DOTNET_STUB_NAME));
	return dotnet_get_constant_frame(w, text, sizeof(DOTNET_STUB_NAME));
}

static __always_inline __u64 dotnet_get_unnamed_frame(struct walk *w)
{
	return dotnet_get_constant_frame(w, 0, 1);
}

static __always_inline __u64 dotnet_get_dynamic_frame(struct walk *w)
{
	code_begin(w, FRAME_DOTNET);
	if (!code_copy_string(
		    w, user_read_word(w->dotnet.method + w->dotnet.layout.dynamic_name_offset)))
		return dotnet_get_unnamed_frame(w);
	return dotnet_send_code_record(w, code_record_hash(w));
}

// Returns whether the code record or file that a cached `frame` refers to is still valid in the
// recorder.
static __always_inline bool dotnet_frame_is_valid(__u64 frame)
{
	if (dotnet_is_code_record(frame))
		return code_is_cached(frame >> FILE_SLOT_BITS);
	const struct file_slot *slot = file_get_slot(frame);
	return frame && slot->reported &&
	       make_file_id(slot->generation, frame % FILE_SLOTS) == (__u32)frame;
}

// Returns the frame that metadata row 0 of `module` would have.
static __always_inline __u64 dotnet_get_module_frame(struct walk *w, __u64 module)
{
	const __u16 *chain = w->dotnet.layout.image_chain;
	__u64 image = module;
	for (int i = 0; i < DOTNET_IMAGE_CHAIN_MAX && chain[i]; i++)
		image = user_read_word(image + chain[i]);
	if (!image)
		return dotnet_get_unnamed_frame(w);
	__u64 file = vma_find(&w->vma, w->mm, image) ? vma_get_file_id(w) : FILE_UNKNOWN;
	__u64 offset = image - w->vma.found.start + w->vma.found.file_off;
	if (file == FILE_UNKNOWN)
		return 0;
	if (file == FILE_ANONYMOUS || offset >= DOTNET_METHODS)
		return dotnet_get_unnamed_frame(w);
	return (DOTNET_METHODS + offset) << 32 | file;
}

// Returns the frame for w->dotnet.method, or 0 if the method is unreadable.
BPF_GLOBAL_FUNC __u64 dotnet_get_method_frame(struct walk *w)
{
	if (!w || !dotnet_layout_read(w))
		return 0;
	struct dotnet_walk *d = &w->dotnet;
	struct dotnet_method *method = (void *)d->words;
	struct dotnet_chunk *chunk = (void *)(d->words + 1);
	if (user_read(method, sizeof(*method), (void *)d->method))
		return 0;
	if ((method->kind & DOTNET_KIND_MASK) == DOTNET_KIND_DYNAMIC)
		return dotnet_get_dynamic_frame(w);
	if (user_read(chunk, sizeof(*chunk),
		      (void *)(d->method - 8 * method->chunk_offset - DOTNET_CHUNK_BYTES)))
		return 0;

	__u64 module = user_read_word(chunk->type + DOTNET_TYPE_MODULE_OFFSET);
	if (!module)
		return 0;
	if (!dotnet_cache_lookup(w, dotnet_make_key(w, DOTNET_KEY_MODULE, module)) ||
	    !dotnet_frame_is_valid(d->entry.frame)) {
		d->entry.frame = dotnet_get_module_frame(w, module);
		dotnet_cache_insert(w, dotnet_make_key(w, DOTNET_KEY_MODULE, module));
	}
	__u64 mask = (1 << DOTNET_ROW_BITS) - 1;
	__u64 row = (chunk->row & mask) << DOTNET_ROW_BITS | (method->row & mask);
	return d->entry.frame +
	       (!d->entry.frame || dotnet_is_code_record(d->entry.frame) ? 0 : row << 32);
}

static __always_inline bool dotnet_push_frame(struct walk *w, __u64 frame)
{
	return frame_push(w, frame, dotnet_is_code_record(frame) ? 0 : frame >> 32);
}
