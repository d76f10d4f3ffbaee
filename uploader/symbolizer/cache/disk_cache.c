// A block consists of a header, its arrays in their in-memory layout, and a trailer. Readers take
// no lock: they stop at a truncated block, and delete the file on a checksum mismatch. A writer
// holds an flock(), and truncates the file to zero if it does not end in a valid trailer.
#include "uploader/symbolizer/cache/disk_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/uio.h>
#include <zstd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "common/io.h"
#include "common/text.h"

// A file is always loaded entirely, so it is reset when it exceeds its largest block by this much.
#define GROWTH_MAX (8 * MIB)
#define BLOCK_COST_MIN (2 * KIB)
#define ARRAY_COUNT 5

// Text of this size consists of template names, which compress tenfold in less time than writing
// them takes.
#define COMPRESS_TEXT_MIN (4 * MIB)

struct block_header {
	uint32_t count, frame_count, string_count, text_size;
	uint64_t stored_text_size, checksum;
};

struct block_trailer {
	uint64_t total_cost, largest_cost; // memory usage of the blocks so far when loaded
	uint64_t end_check;		   // the bitwise complement of its end offset
};

struct byte_array {
	void *bytes;
	uint64_t size;
};

struct block_arrays {
	struct byte_array items[ARRAY_COUNT];
	uint64_t size;
};

static struct block_arrays get_block_arrays(const struct result_block *b, struct byte_array text)
{
	struct block_arrays arrays = { {
		{ b->addresses, b->count * sizeof(*b->addresses) },
		{ b->results, b->count * sizeof(*b->results) },
		{ b->frames, b->frame_count * sizeof(*b->frames) },
		{ b->strings, b->string_count * sizeof(*b->strings) },
		text,
	} };
	for (size_t i = 0; i < ARRAY_COUNT; i++)
		arrays.size += arrays.items[i].size;
	return arrays;
}

static uint64_t compute_checksum(const struct cache_key *key, const struct block_header *h,
				 const struct block_arrays *arrays)
{
	uint64_t sum = XXH3_64bits_withSeed(key, sizeof(*key), h->text_size);
	for (size_t i = 0; i < ARRAY_COUNT; i++)
		sum = XXH3_64bits_withSeed(arrays->items[i].bytes, arrays->items[i].size, sum);
	return sum;
}

struct file_name {
	char text[2 * sizeof(struct cache_key) + sizeof(".names")];
};

static struct file_name format_file_name(const struct cache_key *key)
{
	struct file_name name;
	hex_encode(key, sizeof(*key), name.text);
	memcpy(name.text + 2 * sizeof(*key), ".names", sizeof(".names"));
	return name;
}

static int decompress_text(struct result_block *b, size_t stored_size)
{
	_cleanup_free_ char *compressed = take_ptr(&b->text);
	b->text = malloc(b->text_size);
	if (!b->text)
		return -ENOMEM;
	return ZSTD_decompress(b->text, b->text_size, compressed, stored_size) == b->text_size
		       ? 0
		       : -EBADMSG;
}

// -ENODATA: the block is truncated. -EBADMSG: it is corrupt.
static int read_block(const struct file_range *file, const struct cache_key *key, uint64_t *offset,
		      struct result_block *b)
{
	struct block_header h;
	if (file_range_read(file, *offset, sizeof(h), &h) < 0)
		return -ENODATA;
	*offset += sizeof(h);
	*b = (struct result_block){ h.count, h.frame_count, h.string_count, h.text_size };
	struct block_arrays arrays =
		get_block_arrays(b, (struct byte_array){ NULL, h.stored_text_size });
	if (MAX(arrays.size, h.stored_text_size) > file->size - *offset)
		return -ENODATA;

	b->addresses = arrays.items[0].bytes = malloc(arrays.items[0].size + 1);
	b->results = arrays.items[1].bytes = malloc(arrays.items[1].size + 1);
	b->frames = arrays.items[2].bytes = malloc(arrays.items[2].size + 1);
	b->strings = arrays.items[3].bytes = malloc(arrays.items[3].size + 1);
	b->text = arrays.items[4].bytes = malloc(arrays.items[4].size + 1);
	for (size_t i = 0; i < ARRAY_COUNT; i++) {
		if (!arrays.items[i].bytes)
			return -ENOMEM;
		if (file_range_read(file, *offset, arrays.items[i].size, arrays.items[i].bytes) < 0)
			return -ENODATA;
		*offset += arrays.items[i].size;
	}
	*offset += sizeof(struct block_trailer);
	if (compute_checksum(key, &h, &arrays) != h.checksum)
		return -EBADMSG;
	return b->text_size < COMPRESS_TEXT_MIN ? 0 : decompress_text(b, h.stored_text_size);
}

int disk_cache_load(struct cache_directory *c, const struct cache_key *key,
		    struct result_store *store)
{
	_cleanup_close_ int fd = cache_directory_open_file(c, format_file_name(key).text, O_RDONLY);
	struct file_range file;
	int r = fd < 0 ? -ENOENT : file_range_of(fd, &file);
	for (uint64_t offset = 0; r == 0;) {
		_cleanup_(result_block_deinit) struct result_block block = {};
		r = read_block(&file, key, &offset, &block) ?: result_store_add(store, &block);
	}
	if (r == -EBADMSG)
		unlinkat(cache_directory_get_fd(c), format_file_name(key).text, 0);
	return r == -ENOMEM ? r : 0;
}

// Computes the trailer for appending `size` bytes. First truncates the file to zero if it is
// invalid or would exceed a limit.
static int prepare_append(const struct cache_directory *c, int fd, uint64_t size, uint64_t cost,
			  struct block_trailer *ret)
{
	struct file_range file;
	int r = file_range_of(fd, &file);
	if (r < 0)
		return r;
	struct block_trailer t = {};
	if (file_range_read(&file, file.size - sizeof(t), sizeof(t), &t) < 0 ||
	    t.end_check != ~file.size || file.size + size > c->limit / 2 ||
	    t.total_cost + cost > GROWTH_MAX + MAX(t.largest_cost, cost)) {
		if (file.size && ftruncate(fd, 0) < 0)
			return -errno;
		t = (struct block_trailer){ .end_check = UINT64_MAX };
	}
	*ret = (struct block_trailer){ t.total_cost + cost, MAX(t.largest_cost, cost),
				       t.end_check - size };
	return 0;
}

static void append_block(struct cache_directory *c, const struct cache_key *key,
			 const struct result_block *b, struct byte_array text)
{
	struct block_arrays arrays = get_block_arrays(b, text);
	struct block_trailer t;
	uint64_t size = sizeof(struct block_header) + arrays.size + sizeof(t);
	uint64_t cost = MAX(size - text.size + b->text_size, BLOCK_COST_MIN);
	if (size > c->limit / 2)
		return;
	_cleanup_close_ int fd = cache_directory_open_file(c, format_file_name(key).text,
							   O_RDWR | O_CREAT | O_APPEND);
	if (fd < 0 || flock(fd, LOCK_EX | LOCK_NB) < 0 || prepare_append(c, fd, size, cost, &t) < 0)
		return;

	struct block_header h = { b->count, b->frame_count, b->string_count, b->text_size,
				  text.size };
	h.checksum = compute_checksum(key, &h, &arrays);
	struct iovec parts[ARRAY_COUNT + 2] = { { &h, sizeof(h) },
						[ARRAY_COUNT + 1] = { &t, sizeof(t) } };
	for (size_t i = 0; i < ARRAY_COUNT; i++)
		parts[i + 1] = (struct iovec){ arrays.items[i].bytes, arrays.items[i].size };
	if (writev(fd, parts, ARRAY_SIZE(parts)) != (ssize_t)size)
		unlinkat(cache_directory_get_fd(c), format_file_name(key).text, 0);
	cache_directory_account_write(c, size);
}

void disk_cache_append(struct cache_directory *c, const struct cache_key *key,
		       const struct result_block *b)
{
	if (cache_directory_get_fd(c) < 0)
		return;
	if (b->text_size < COMPRESS_TEXT_MIN) {
		append_block(c, key, b, (struct byte_array){ b->text, b->text_size });
		return;
	}
	size_t size = ZSTD_compressBound(b->text_size);
	_cleanup_free_ char *compressed = malloc(size);
	if (compressed &&
	    !ZSTD_isError(size = ZSTD_compress(compressed, size, b->text, b->text_size, 1)))
		append_block(c, key, b, (struct byte_array){ compressed, size });
}
