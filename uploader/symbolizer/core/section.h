// A sliding window over one ELF section, compressed or not.
//
// A sequential reader needs little memory regardless of the section's size. A small section with
// random access is soon loaded entirely, and a zstd section whose stream restarts repeatedly is
// decompressed into a temporary file (spilled). A zero-initialized section is empty.
#pragma once

#include "common/binary/elf/decompress.h"

#define SECTION_SIZE_MAX (16 * GIB) // uncompressed
#define SECTION_VIEW_MAX (24 * MIB)
#define SECTION_STRING_MAX MIB

struct section {
	struct stored_section stored;
	uint64_t size; // uncompressed
	struct decompressor *decompressor;
	bool spill_on_first_read; // at the first read, because many batches will read it
	bool is_spilled;	  // `stored` is then a temporary file that we own

	struct buffer window;
	uint64_t window_off;
	size_t read_ahead, lookbehind;
	unsigned restarts;	     // of a zstd stream
	uint64_t backward_seek_cost; // in bytes, cumulative
	uint64_t bytes_processed;    // read or decompressed since section_release_memory()

	// Why the contents are unavailable. -EBADMSG: corrupt. -EFBIG: the section is too large.
	// -ETIME: `bytes_processed` exceeded its limit. -ENOTSUP: unknown compression type.
	int error;
};

// `header` may be NULL. A failure is stored in `error`.
void section_init(struct section *s, const struct elf *elf, const struct elf_section *header);
void section_deinit(struct section *s);

// Makes `s` read the first `size` bytes of the temporary file `*fd`, and takes ownership of it.
void section_replace_contents(struct section *s, int *fd, uint64_t size);

struct cursor section_move_window(struct section *s, uint64_t offset, uint64_t size);

// Returns at least `size` bytes from `offset`, or the remainder of the section, and often more.
// They are valid until the next call for `s`. `size` must not exceed SECTION_VIEW_MAX.
static inline struct cursor section_view(struct section *s, uint64_t offset, uint64_t size)
{
	uint64_t window_pos = offset - s->window_off;
	if (window_pos < s->window.size &&
	    (size <= s->window.size - window_pos || s->window_off + s->window.size == s->size))
		return cursor_of(s->window.data + window_pos, s->window.size - window_pos);
	return section_move_window(s, offset, size);
}

// The result is valid as long as that of section_view(). NULL: there is no NUL terminator within
// the section or within SECTION_STRING_MAX bytes.
const char *section_read_string(struct section *s, uint64_t offset, size_t *ret_size);

// Ends a batch of reads: releases memory where possible, and resets `bytes_processed`.
void section_release_memory(struct section *s);
size_t section_get_memory_usage(const struct section *s);
