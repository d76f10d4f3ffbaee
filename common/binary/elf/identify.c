#include "common/binary/elf/identify.h"

#include <nettle/sha2.h>

static int hash_bytes(struct sha256_ctx *hash, const struct file_range *file, uint64_t offset,
		      uint64_t size)
{
	uint8_t chunk[64 * KIB];
	for (uint64_t done = 0; done < size; done += sizeof(chunk)) {
		size_t n = MIN(sizeof(chunk), size - done);
		int r = file_range_read(file, offset + done, n, chunk);
		if (r < 0)
			return r;
		sha256_update(hash, n, chunk);
	}
	return 0;
}

int file_compute_content_id(const struct file_range *file, struct content_id *ret)
{
	struct sha256_ctx hash;
	sha256_init(&hash);
	int r = hash_bytes(&hash, file, 0, file->size);
	if (r == 0)
		sha256_digest(&hash, sizeof(ret->bytes), ret->bytes);
	return r;
}

int file_compute_htlhash(const struct file_range *file, uint8_t ret[static HTLHASH_SIZE])
{
	uint64_t edge_size = MIN(file->size, 4096), length = htobe64(file->size);
	struct sha256_ctx hash;
	sha256_init(&hash);
	int r = hash_bytes(&hash, file, 0, edge_size);
	if (r == 0)
		r = hash_bytes(&hash, file, file->size - edge_size, edge_size);
	if (r < 0)
		return r;
	sha256_update(&hash, sizeof(length), (const uint8_t *)&length);
	sha256_digest(&hash, HTLHASH_SIZE, ret);
	return 0;
}

// Returns the size of the note's descriptor, or 0 if it is absent or exceeds `capacity`.
static int copy_note(const struct elf *elf, const char *owner, uint32_t type, size_t capacity,
		     void *ret)
{
	_cleanup_(buffer_deinit) struct buffer note = {};
	int r = elf_read_note(elf, owner, type, &note);
	if (r < 0)
		return r == -ENOENT ? 0 : r;
	if (note.size > capacity)
		return 0;
	memcpy(ret, note.data, note.size);
	return note.size;
}

int elf_identify(const struct elf *elf, struct file_identity *ret)
{
	*ret = (struct file_identity){};
	for (size_t i = 0; i < elf->segment_count && ret->code_count < CODE_RANGES_MAX; i++) {
		const struct elf_segment *s = &elf->segments[i];
		if (s->type == PT_LOAD && (s->flags & PF_X) && s->file_size)
			ret->code[ret->code_count++] =
				(struct code_range){ s->file_off, s->elf_vaddr, s->file_size };
	}

	int r = copy_note(elf, "GNU", NT_GNU_BUILD_ID, GNU_BUILD_ID_MAX, ret->gnu_build_id);
	if (r < 0)
		return r;
	ret->gnu_build_id_size = r;
	r = copy_note(elf, "Go", NT_GO_BUILD_ID, GO_BUILD_ID_MAX, ret->go_build_id);
	return r < 0 ? r : file_compute_htlhash(&elf->file, ret->htlhash);
}
