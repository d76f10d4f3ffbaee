#include "common/binary/elf/decompress.h"

#include <isa-l/igzip_lib.h>
#include <zstd.h>
#include <zstd_errors.h>

#include "common/vec.h"

#define INPUT_BUFFER_SIZE (64 * KIB)
#define SCRATCH_BUFFER_SIZE (256 * KIB)
#define ZLIB_HEADER_SIZE 2
#define CHECKSUMMED_SIZE_MAX (128 * MIB)
#define CHECKPOINTS_MAX 64
#define CHECKPOINT_INTERVAL_MIN (2 * MIB)

struct checkpoint {
	uint64_t out_off, in_off;
	struct inflate_state *state;
};

struct decompressor {
	struct file_range compressed;
	uint64_t size, out_off, total_output;
	uint64_t in_off; // of the first byte after `input`
	struct cursor input;
	bool at_stream_end;

	struct inflate_state *zlib;
	VEC(struct checkpoint) checkpoints;

	ZSTD_DStream *zstd;

	uint8_t input_buffer[INPUT_BUFFER_SIZE];
	uint8_t scratch_buffer[SCRATCH_BUFFER_SIZE];
};

static void restart_stream(struct decompressor *d)
{
	d->input = (struct cursor){};
	d->out_off = 0;
	d->in_off = d->zlib ? ZLIB_HEADER_SIZE : 0;
	if (d->zlib) {
		isal_inflate_init(d->zlib);
		// The checksum follows the data, and a huge section is rarely read to its end.
		d->zlib->crc_flag =
			d->size <= CHECKSUMMED_SIZE_MAX ? ISAL_ZLIB_NO_HDR_VER : ISAL_DEFLATE;
	} else {
		ZSTD_DCtx_reset(d->zstd, ZSTD_reset_session_only);
	}
}

int decompressor_new(const struct stored_section *stored, struct decompressor **ret)
{
	struct decompressor *d = malloc(sizeof(*d));
	if (!d)
		return -ENOMEM;
	memset(d, 0, offsetof(struct decompressor, input_buffer));
	d->compressed = stored->bytes;
	d->size = stored->uncompressed_size;
	if (stored->compression == COMPRESSION_ZLIB)
		d->zlib = malloc(sizeof(*d->zlib));
	else
		d->zstd = ZSTD_createDStream();
	if (!d->zlib && !d->zstd) {
		free(d);
		return -ENOMEM;
	}
	restart_stream(d);
	*ret = d;
	return 0;
}

void decompressor_free(struct decompressor *d)
{
	if (!d)
		return;
	vec_foreach(checkpoint, &d->checkpoints)
		free(checkpoint->state);
	vec_deinit(&d->checkpoints);
	free(d->zlib);
	ZSTD_freeDStream(d->zstd);
	free(d);
}

static int refill_input(struct decompressor *d)
{
	if (d->input.left || d->in_off >= d->compressed.size)
		return 0;
	size_t size = MIN(INPUT_BUFFER_SIZE, d->compressed.size - d->in_off);
	int r = file_range_read(&d->compressed, d->in_off, size, d->input_buffer);
	if (r < 0)
		return r;
	d->input = cursor_of(d->input_buffer, size);
	d->in_off += size;
	return 0;
}

static int decode_zlib(struct decompressor *d, size_t size, uint8_t *out)
{
	d->zlib->next_in = d->input.left ? (uint8_t *)d->input.pos : d->input_buffer;
	d->zlib->avail_in = d->input.left;
	d->zlib->next_out = out;
	d->zlib->avail_out = size;
	if (isal_inflate(d->zlib) != ISAL_DECOMP_OK)
		return -EBADMSG;
	cursor_take(&d->input, d->input.left - d->zlib->avail_in);
	d->at_stream_end = d->zlib->block_state == ISAL_BLOCK_FINISH;
	return size - d->zlib->avail_out;
}

static int decode_zstd(struct decompressor *d, size_t size, uint8_t *out)
{
	ZSTD_inBuffer input = { d->input.pos, d->input.left };
	ZSTD_outBuffer output = { out, size };
	size_t status = ZSTD_decompressStream(d->zstd, &output, &input);
	if (ZSTD_isError(status))
		return ZSTD_getErrorCode(status) == ZSTD_error_memory_allocation ? -ENOMEM
										 : -EBADMSG;
	cursor_take(&d->input, input.pos);
	d->at_stream_end = status == 0;
	return output.pos;
}

// Calls the decoder once. Returns the number of bytes written to `out`, at most MIN(`size`, GIB).
static int decode_chunk(struct decompressor *d, size_t size, uint8_t *out)
{
	return (d->zlib ? decode_zlib : decode_zstd)(d, MIN(size, GIB), out);
}

// A checkpoint is only an optimization, so an allocation failure is ignored.
static void save_checkpoint(struct decompressor *d)
{
	uint64_t interval = MAX(CHECKPOINT_INTERVAL_MIN, d->size / CHECKPOINTS_MAX);
	if (d->out_off < interval * (d->checkpoints.count + 1) ||
	    vec_reserve(&d->checkpoints, 1) < 0)
		return;
	struct checkpoint checkpoint = { d->out_off, d->in_off - d->input.left,
					 malloc(sizeof(*d->zlib)) };
	if (!checkpoint.state)
		return;
	*checkpoint.state = *d->zlib;
	d->checkpoints.items[d->checkpoints.count++] = checkpoint;
}

static int decode_exact(struct decompressor *d, size_t size, uint8_t *ret)
{
	while (size) {
		int r = refill_input(d);
		if (r < 0)
			return r;
		size_t input_left = d->input.left;
		int produced = decode_chunk(d, size, ret);
		if (produced < 0 || (!produced && d->input.left == input_left))
			return produced ?: -EBADMSG;
		ret += produced;
		size -= produced;
		d->out_off += produced;
		d->total_output += produced;
		if (d->zlib)
			save_checkpoint(d);
	}
	return 0;
}

// Decodes up to `offset`. Writes the output to `fd`, or discards it if `fd` is negative.
static int decode_until(struct decompressor *d, uint64_t offset, int fd)
{
	int r = 0;
	while (r == 0 && d->out_off < offset) {
		size_t size = MIN(SCRATCH_BUFFER_SIZE, offset - d->out_off);
		r = decode_exact(d, size, d->scratch_buffer);
		if (r == 0 && fd >= 0)
			r = write_all(fd, d->scratch_buffer, size);
	}
	return r;
}

// Resumes from the last checkpoint at or before `offset`, unless the current position is closer.
static void seek_to_checkpoint(struct decompressor *d, uint64_t offset)
{
	size_t count = d->checkpoints.count;
	while (count && d->checkpoints.items[count - 1].out_off > offset)
		count--;
	const struct checkpoint *nearest = count ? &d->checkpoints.items[count - 1] : NULL;
	if (nearest && (offset < d->out_off || nearest->out_off > d->out_off)) {
		*d->zlib = *nearest->state;
		d->input = (struct cursor){};
		d->in_off = nearest->in_off;
		d->out_off = nearest->out_off;
	} else if (offset < d->out_off) {
		restart_stream(d);
	}
}

int decompressor_read(struct decompressor *d, uint64_t offset, size_t size, uint8_t *ret)
{
	seek_to_checkpoint(d, offset);
	return decode_until(d, offset, -1) ?: decode_exact(d, size, ret);
}

uint64_t decompressor_get_total_output(const struct decompressor *d)
{
	return d->total_output;
}

size_t decompressor_get_memory_usage(const struct decompressor *d)
{
	return sizeof(*d) + (d->zlib ? (d->checkpoints.count + 1) * sizeof(*d->zlib)
				     : ZSTD_sizeof_DStream(d->zstd));
}

int decompress_to_fd(const struct stored_section *stored, int fd)
{
	_cleanup_(decompressor_freep) struct decompressor *d = NULL;
	return decompressor_new(stored, &d) ?: decode_until(d, d->size, fd);
}

// With the entire `input` available, zstd decodes directly into `ret` without a window buffer.
static int decode_entire_stream(struct decompressor *d, struct cursor input, uint8_t *ret)
{
	d->input = cursor_at(input, d->in_off);
	d->in_off = d->compressed.size;
	if (d->zlib)
		d->zlib->crc_flag = ISAL_ZLIB_NO_HDR_VER;
	int r = decode_exact(d, d->size, ret);
	// The checksum may still be unread. Any further output means that the size is wrong.
	if (r == 0 && !d->at_stream_end)
		r = decode_chunk(d, 1, d->scratch_buffer);
	return r < 0 ? r : r == 0 && d->at_stream_end ? 0 : -EBADMSG;
}

int elf_read_section_decompressed(const struct elf *elf, const struct elf_section *section,
				  size_t limit, struct buffer *out)
{
	out->size = 0;
	struct stored_section stored;
	int r = elf_get_section_storage(elf, section, &stored);
	if (r < 0)
		return r;
	if (stored.uncompressed_size > limit)
		return -EFBIG;
	if (stored.compression == COMPRESSION_NONE)
		return elf_read_section(elf, section, out);

	_cleanup_(buffer_deinit) struct buffer input = {};
	r = elf_read(elf, stored.bytes.offset - elf->file.offset, stored.bytes.size, &input);
	if (r < 0)
		return r;
	_cleanup_(decompressor_freep) struct decompressor *d = NULL;
	if (!buffer_reserve(out, stored.uncompressed_size) || decompressor_new(&stored, &d) < 0)
		return -ENOMEM;
	r = decode_entire_stream(d, buffer_cursor(&input), out->data);
	if (r == 0)
		out->size = stored.uncompressed_size;
	return r;
}
