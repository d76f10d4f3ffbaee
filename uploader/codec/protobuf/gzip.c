#include "uploader/codec/protobuf/gzip.h"

#include <isa-l/igzip_lib.h>

#define CHUNK (256 * KIB)

int gzip_compress(const void *bytes, size_t size, struct buffer *out)
{
	// Incompressible data goes in stored blocks, with five bytes of overhead for each 64 KiB.
	size_t bound = size + size / 8192 + KIB;
	if (bound > UINT32_MAX)
		return -EFBIG;
	_cleanup_free_ struct {
		struct isal_zstream stream;
		uint8_t scratch[ISAL_DEF_LVL1_SMALL];
	} *z = malloc(sizeof(*z));
	uint8_t *destination = buffer_reserve(out, bound);
	if (!z || !destination)
		return -ENOMEM;

	isal_deflate_stateless_init(&z->stream);
	z->stream.gzip_flag = IGZIP_GZIP;
	z->stream.end_of_stream = 1;
	z->stream.level = 1;
	z->stream.level_buf = z->scratch;
	z->stream.level_buf_size = sizeof(z->scratch);
	z->stream.next_in = (uint8_t *)bytes;
	z->stream.avail_in = size;
	z->stream.next_out = destination;
	z->stream.avail_out = bound;
	if (isal_deflate_stateless(&z->stream) != COMP_OK)
		return -ENOBUFS;
	out->size += z->stream.total_out;
	return 0;
}

static int decompress_member(struct inflate_state *z, size_t input_size, size_t limit,
			     struct buffer *out)
{
	isal_inflate_reset(z);
	z->crc_flag = ISAL_GZIP;
	while (z->block_state != ISAL_BLOCK_FINISH) {
		z->next_out = buffer_reserve(out, CHUNK);
		z->avail_out = CHUNK;
		if (!z->next_out)
			return -ENOMEM;
		if (isal_inflate(z) != ISAL_DECOMP_OK)
			return -EBADMSG;
		out->size += CHUNK - z->avail_out;
		if (out->size > limit)
			return -EFBIG;
		if (out->size >
		    GZIP_EXPANSION_BASE + GZIP_EXPANSION_MAX * (input_size - z->avail_in))
			return -E2BIG;
		if (z->avail_out && z->block_state != ISAL_BLOCK_FINISH)
			return -EBADMSG;
	}
	return 0;
}

int gzip_decompress(const void *bytes, size_t size, size_t limit, struct buffer *out)
{
	if (size > UINT32_MAX)
		return -EFBIG;
	_cleanup_free_ struct inflate_state *z = malloc(sizeof(*z));
	if (!z)
		return -ENOMEM;
	isal_inflate_init(z);
	z->next_in = (uint8_t *)bytes;
	z->avail_in = size;

	int r;
	do
		r = decompress_member(z, size, limit, out);
	while (r == 0 && z->avail_in);
	return r;
}
