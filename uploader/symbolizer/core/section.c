#include "uploader/symbolizer/core/section.h"

#include "uploader/symbolizer/core/open_file.h"

#define LOAD_ENTIRELY_MAX (16 * MIB)
#define READ_AHEAD_MIN KIB
#define READ_AHEAD_MAX (16 * KIB) // a larger window costs more page faults than it saves calls
#define STREAM_READ_AHEAD (128 * KIB)
#define SYSCALL_COST (4 * KIB)
#define LOOKBEHIND_MAX (4 * MIB)
#define PASSES_MAX 16
#define ZSTD_RESTARTS_MAX 2
#define EAGER_SPILL_MAX (64 * MIB)
#define SPILL_MAX (4 * GIB)
#define DISK_PER_MEMORY 8 // spilled bytes per byte accounted as memory, which bounds them

struct span {
	uint64_t start, end;
};

void section_init(struct section *s, const struct elf *elf, const struct elf_section *header)
{
	*s = (struct section){};
	if (!header)
		return;
	s->error = elf_get_section_storage(elf, header, &s->stored);
	s->size = s->error ? header->size : s->stored.uncompressed_size;
	if (!s->error && s->size > SECTION_SIZE_MAX)
		s->error = -EFBIG;
}

void section_deinit(struct section *s)
{
	if (s->is_spilled)
		close(s->stored.bytes.fd);
	decompressor_free(s->decompressor);
	buffer_deinit(&s->window);
	*s = (struct section){};
}

static int read_bytes(struct section *s, uint64_t offset, size_t size, uint8_t *ret)
{
	if (s->bytes_processed > PASSES_MAX * s->size + 4 * GIB)
		return -ETIME;
	if (!s->stored.compression) {
		s->bytes_processed += size;
		return file_range_read(&s->stored.bytes, offset, size, ret);
	}
	if (!s->decompressor && decompressor_new(&s->stored, &s->decompressor) < 0)
		return -ENOMEM;
	uint64_t before = decompressor_get_total_output(s->decompressor);
	int r = decompressor_read(s->decompressor, offset, size, ret);
	s->bytes_processed += MAX(size, decompressor_get_total_output(s->decompressor) - before);
	return r;
}

// Moves the window to [`start`, `end`), reusing the bytes that it already contains.
static int fill_window(struct section *s, uint64_t start, uint64_t end)
{
	uint64_t window_pos = start - s->window_off;
	size_t retained = window_pos < s->window.size ? s->window.size - window_pos : 0;
	if (retained && window_pos)
		memmove(s->window.data, s->window.data + window_pos, retained);
	s->window_off = start;
	s->window.size = retained;
	if (end - start <= retained)
		return 0;

	size_t missing = end - start - retained;
	uint8_t *destination = buffer_reserve(&s->window, missing);
	int r = destination ? read_bytes(s, start + retained, missing, destination) : -ENOMEM;
	if (r == 0)
		s->window.size += missing;
	return r;
}

// Readers constantly seek backward a short distance, within one unit's part of a table, which is
// very expensive in a compressed stream. So `lookbehind` adapts to the distance of those seeks.
static struct span choose_stream_window(struct section *s, uint64_t offset, uint64_t size)
{
	uint64_t backward_distance = s->window_off - offset;
	if (offset < s->window_off && backward_distance <= LOOKBEHIND_MAX)
		s->lookbehind = MIN(2 * MAX(s->lookbehind, backward_distance), LOOKBEHIND_MAX);
	uint64_t behind = MAX(s->lookbehind, STREAM_READ_AHEAD / 2);
	uint64_t lower_bound = offset < s->window_off ? 0 : s->window_off;
	return (struct span){ offset - MIN(offset - lower_bound, behind),
			      offset + size + MAX(s->lookbehind, STREAM_READ_AHEAD) };
}

static struct span choose_window(struct section *s, uint64_t offset, uint64_t size)
{
	if (offset < s->window_off && s->size <= LOAD_ENTIRELY_MAX &&
	    s->backward_seek_cost >= s->size / 2)
		return (struct span){ 0, s->size };
	if (s->stored.compression)
		return choose_stream_window(s, offset, size);
	bool is_sequential = offset - s->window_off <= s->window.size + SYSCALL_COST;
	s->read_ahead =
		MIN((is_sequential ? 2 * s->read_ahead : 0) + READ_AHEAD_MIN, READ_AHEAD_MAX);
	return (struct span){ offset, offset + size + s->read_ahead };
}

void section_replace_contents(struct section *s, int *fd, uint64_t size)
{
	section_deinit(s);
	s->is_spilled = true;
	s->size = size;
	s->stored = (struct stored_section){ { take_fd(fd), 0, size }, .uncompressed_size = size };
}

// Decompresses `s` into a temporary file. On failure it remains a stream, whose reads then report
// any corruption.
static void spill_to_file(struct section *s, uint64_t size_max)
{
	s->spill_on_first_read = false;
	if (!s->stored.compression || s->size > size_max)
		return;
	_cleanup_close_ int fd = open_temporary_file();
	if (fd >= 0 && decompress_to_fd(&s->stored, fd) == 0)
		section_replace_contents(s, &fd, s->size);
}

struct cursor section_move_window(struct section *s, uint64_t offset, uint64_t size)
{
	if (s->error || offset >= s->size)
		return (struct cursor){ .failed = true };
	size = MIN(size, s->size - offset);
	assert(size <= SECTION_VIEW_MAX);
	bool is_backward_seek = offset < s->window_off;
	if (s->spill_on_first_read)
		spill_to_file(s, EAGER_SPILL_MAX);
	else if (is_backward_seek && s->stored.compression == COMPRESSION_ZSTD &&
		 s->restarts++ == ZSTD_RESTARTS_MAX)
		spill_to_file(s, SPILL_MAX);

	uint64_t bytes_processed = s->bytes_processed;
	struct span span = choose_window(s, offset, size);
	s->error = fill_window(s, span.start, MIN(span.end, s->size));
	if (s->error)
		return (struct cursor){ .failed = true };
	if (is_backward_seek)
		s->backward_seek_cost += s->bytes_processed - bytes_processed + SYSCALL_COST;
	return cursor_at(buffer_cursor(&s->window), offset - span.start);
}

const char *section_read_string(struct section *s, uint64_t offset, size_t *ret_size)
{
	for (uint64_t required = 1; required <= SECTION_STRING_MAX;) {
		struct cursor c = section_view(s, offset, required);
		if (c.failed || c.left < required)
			break;
		*ret_size = strnlen((const char *)c.pos, MIN(c.left, SECTION_STRING_MAX));
		if (*ret_size < MIN(c.left, SECTION_STRING_MAX))
			return (const char *)c.pos;
		required = *ret_size + 1;
	}
	return NULL;
}

void section_release_memory(struct section *s)
{
	s->bytes_processed = s->lookbehind = 0;
	if (!s->decompressor)
		s->backward_seek_cost = s->read_ahead = 0;
	if (!s->decompressor || s->window.capacity > 2 * LOAD_ENTIRELY_MAX)
		buffer_deinit(&s->window);
}

size_t section_get_memory_usage(const struct section *s)
{
	return s->window.capacity +
	       (s->decompressor ? decompressor_get_memory_usage(s->decompressor) : 0) +
	       (s->is_spilled ? MIN(s->size, EAGER_SPILL_MAX) / DISK_PER_MEMORY : 0);
}
