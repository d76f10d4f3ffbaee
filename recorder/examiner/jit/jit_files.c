// Each job receives the index that the previous job wrote, and parses only what the JIT has
// appended since.
//
// Neither format has reliable timestamps. An entry that may be newer than a sample symbolizes it
// only if all entries that may have covered the address at the sample's time have the same name.
//
// A JIT that buffers its output may have replaced any entry without having flushed the replacement.
// Such a file symbolizes only samples older than its last write, which flushed all earlier entries.
#include "recorder/examiner/jit/jit_files.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "recorder/examiner/jit/jit_formats.h"

#define FINGERPRINT_BYTES 256
#define BUFFER_BYTES_MIN 1024
#define BLOCK_BYTES 4096 // buffered writes are usually a multiple of this

// Followed by `count` entries.
struct index_header {
	struct jit_position position;
	uint64_t fingerprint; // distinguishes an appended file from a rewritten one
	uint64_t count;
};

struct lookup {
	struct jit_query query;
	uint32_t request_index;
	bool is_resolved;
	const struct jit_entry *match;
};

static uint64_t compute_fingerprint(struct jit_file *f, uint64_t end)
{
	size_t size = MIN(end, FINGERPRINT_BYTES);
	struct cursor c = jit_file_read_at(f, end - size, size);
	return c.left >= size ? XXH3_64bits(c.pos, size) : 0;
}

static int index_load(int fd, struct jit_file *f, struct index_header *header,
		      struct jit_entries *entries)
{
	struct file_range index = { fd, 0, UINT32_MAX };
	if (file_range_read(&index, 0, sizeof(*header), header) < 0 ||
	    header->fingerprint != compute_fingerprint(f, header->position.offset))
		*header = (struct index_header){};
	if (!header->count)
		return 0;
	int r = vec_reserve(entries, header->count)
			?: file_range_read(&index, sizeof(*header),
					   header->count * sizeof(*entries->items), entries->items);
	entries->count = r < 0 ? 0 : header->count;
	return r;
}

static int write_at(int fd, size_t offset, const void *bytes, size_t size)
{
	return lseek(fd, offset, SEEK_SET) < 0 ? -errno : write_all(fd, bytes, size);
}

// Evicts the oldest entries when the index would exceed `limit` bytes. Sets `ret_end` to the file
// offset after the last complete entry.
static int index_update(int fd, uint64_t limit, struct jit_file *f, uint64_t since_boot_ns,
			struct jit_entries *entries, uint64_t *ret_end)
{
	const size_t entry_size = sizeof(*entries->items);
	struct index_header header;
	size_t capacity = (limit - sizeof(header)) / entry_size;
	int r = index_load(fd, f, &header, entries) ?: 1;
	size_t stored_count = entries->count;
	while (r > 0) {
		r = jit_file_read_entry(f, &header.position, since_boot_ns, entries);
		if (entries->count <= capacity)
			continue;
		size_t retained_count = capacity / 4 * 3;
		memmove(entries->items, entries->items + entries->count - retained_count,
			retained_count * entry_size);
		entries->count = retained_count;
		stored_count = 0;
	}

	*ret_end = header.position.offset;
	header.fingerprint = compute_fingerprint(f, header.position.offset);
	header.count = entries->count;
	if (r == 0 && stored_count < entries->count)
		r = write_at(fd, sizeof(header) + stored_count * entry_size,
			     entries->items + stored_count,
			     (entries->count - stored_count) * entry_size);
	return r ?: write_at(fd, 0, &header, sizeof(header));
}

// Whether the file ends as it would after the flush of a full buffer. Zeros after the last entry,
// which ends at `end`, are preallocated space.
static bool is_buffered(struct jit_file *f, uint64_t end)
{
	if (f->range.size < BUFFER_BYTES_MIN)
		return false;
	if (end == f->range.size)
		return end % BLOCK_BYTES == 0;
	struct cursor trailer = jit_file_read_at(f, end, sizeof(uint64_t));
	return cursor_le64(&trailer) || trailer.failed;
}

static int compare_by_address(const void *left, const void *right)
{
	const struct lookup *a = left, *b = right;
	return COMPARE(a->query.address, b->query.address);
}

static int compare_by_request_index(const void *left, const void *right)
{
	return COMPARE(((const struct lookup *)left)->request_index,
		       ((const struct lookup *)right)->request_index);
}

// Applies `entry` to the lookups whose address it covers. Call it for the newest entry first.
static void match_entry(const struct jit_entry *entry, struct lookup *lookups, size_t count)
{
	size_t low = 0;
	for (size_t high = count; low < high;) {
		size_t middle = (low + high) / 2;
		if (lookups[middle].query.address < entry->start)
			low = middle + 1;
		else
			high = middle;
	}
	for (; low < count && lookups[low].query.address - entry->start < entry->size; low++) {
		struct lookup *s = &lookups[low];
		if (s->is_resolved)
			continue;
		bool is_ambiguous = s->match && s->match->name_hash != entry->name_hash;
		s->match = is_ambiguous ? NULL : s->match ?: entry;
		s->is_resolved = is_ambiguous || entry->since_boot_ns <= s->query.time_boot_ns;
	}
}

static void append_result(struct jit_file *f, const struct lookup *s, struct buffer *out)
{
	size_t start = out->size;
	buffer_le(out, 0, 4);
	if (s->match)
		jit_file_append_code_record(f, s->match, s->query.address, out);
	if (!out->failed)
		memcpy(out->data + start, &(uint32_t){ out->size - start - 4 }, 4);
}

int jit_files_symbolize(const int fds[static JOB_FDS], uint64_t index_limit, struct buffer *out)
{
	_cleanup_(buffer_deinit) struct buffer request_bytes = {};
	int r = read_to_end(fds[FD_EXTRA], GIB, &request_bytes);
	struct cursor c = buffer_cursor(&request_bytes);
	struct jit_request request;
	cursor_copy(&c, &request, sizeof(request));

	_cleanup_vec_ VEC(struct lookup) lookups = {};
	while (r == 0 && c.left) {
		struct lookup s = { .request_index = lookups.count };
		cursor_copy(&c, &s.query, sizeof(s.query));
		r = vec_push(&lookups, s);
	}

	struct jit_file f = { { fds[FD_INPUT], 0, MIN(request.file_size, UINT32_MAX) } };
	_cleanup_vec_ struct jit_entries entries = {};
	jit_file_init(&f);
	uint64_t end = 0;
	r = r
		    ?: index_update(fds[FD_OUTPUT], index_limit, &f, request.written_boot_ns,
				    &entries, &end);
	if (is_buffered(&f, end))
		vec_foreach(s, &lookups)
			s->is_resolved = s->query.time_boot_ns >= request.flushed_boot_ns;

	vec_sort(&lookups, compare_by_address);
	// Entries beyond 4 GiB are not read and may have replaced any other, so a larger file
	// resolves nothing.
	for (size_t i = entries.count; r == 0 && request.file_size <= UINT32_MAX && i--;)
		match_entry(&entries.items[i], lookups.items, lookups.count);
	vec_sort(&lookups, compare_by_request_index);
	vec_foreach(s, &lookups)
		append_result(&f, s, out);
	buffer_deinit(&f.window);
	return r ?: out->failed ? -ENOMEM : 0;
}
