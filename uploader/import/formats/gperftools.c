// The binary format of gperftools' CPU profiler, in words of the profiled program:
//
//	0, 3, 0, the period in microseconds, 0
//	for each stack: a count, a depth, and that many addresses, leaf first
//	0, 1, 0
//
// The text of /proc/PID/maps follows.
#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>

#include "common/binary/elf/identify.h"
#include "common/log.h"
#include "common/text.h"
#include "uploader/import/formats/readers.h"

#define MAPPINGS_MAX 65536 // above the default of vm.max_map_count

struct code_mapping {
	uint64_t start, limit, file_off, inode;
	const char *path;
	uint32_t index; // in the profile; 0 until a frame uses it
};

struct reader {
	struct profile *p;
	size_t word_size;
	uint64_t period_ns;
	time_t written_unix_s;
	VEC(struct code_mapping) mappings; // by address
};

static void reader_deinit(struct reader *r)
{
	vec_deinit(&r->mappings);
}

// Returns 0 if `c` does not start with the header.
static size_t detect_word_size(struct cursor contents)
{
	for (size_t size = 8; size >= 4; size /= 2) {
		struct cursor c = contents;
		uint64_t count = cursor_le(&c, size), depth = cursor_le(&c, size);
		uint64_t version = cursor_le(&c, size);
		if (count == 0 && depth == 3 && version == 0 && !c.failed)
			return size;
	}
	return 0;
}

bool gperftools_recognize(struct cursor contents)
{
	return detect_word_size(contents);
}

// Returns the count of the next stack, or 0 at the trailer and on an overrun.
static uint64_t take_stack(struct cursor *c, size_t word_size, struct cursor *ret_addresses)
{
	uint64_t count = cursor_le(c, word_size), depth = cursor_le(c, word_size);
	*ret_addresses = cursor_split(c, MIN(depth, UINT32_MAX) * word_size);
	return c->failed ? 0 : count;
}

static int compare_mappings(const void *left, const void *right)
{
	const struct code_mapping *a = left, *b = right;
	return COMPARE(a->start, b->start);
}

static int compare_address(const void *key, const void *element)
{
	const struct code_mapping *m = element;
	uint64_t address = *(const uint64_t *)key;
	return address < m->start ? -1 : address >= m->limit;
}

static int read_mappings(struct reader *r, char *text, size_t size)
{
	struct line_reader lines = line_reader_make(text, size);
	for (char *line; r->mappings.count < MAPPINGS_MAX && (line = line_reader_next(&lines));) {
		struct code_mapping m = {};
		char permissions[5];
		int path_off = 0;
		// NOLINTNEXTLINE(cert-err34-c): a number that overflows matches no address
		sscanf(line, "%" SCNx64 "-%" SCNx64 " %4s %" SCNx64 " %*s %" SCNu64 " %n", &m.start,
		       &m.limit, permissions, &m.file_off, &m.inode, &path_off);
		m.path = line + path_off;
		if (path_off && strchr(permissions, 'x') && vec_push(&r->mappings, m) < 0)
			return -ENOMEM;
	}
	vec_sort(&r->mappings, compare_mappings);
	return 0;
}

// The format has no build IDs. The file at the mapping's path is the profiled one if it has the
// same inode, and is not newer than the profile.
static bool identify_file(const struct reader *r, const struct code_mapping *m,
			  struct file_identity *ret)
{
	struct stat st;
	if (m->path[0] != '/' || stat(m->path, &st) < 0 || !S_ISREG(st.st_mode) ||
	    st.st_ino != m->inode || st.st_ctime > r->written_unix_s)
		return false;
	_cleanup_close_ int fd = open(m->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	_cleanup_(elf_freep) struct elf *elf = NULL;
	struct file_range file;
	return file_range_of(fd, &file) == 0 && elf_new(&file, &elf) == 0 &&
	       elf_identify(elf, ret) == 0;
}

static uint32_t add_mapping(struct reader *r, const struct code_mapping *from)
{
	struct mapping m = { from->start, from->limit, from->file_off, .space = ADDRESS_FOREIGN,
			     .path = profile_add_string(r->p, from->path) };
	struct file_identity id;
	if (identify_file(r, from, &id)) {
		char hex[2 * GNU_BUILD_ID_MAX + 1];
		m.gnu_build_id = profile_add_string(
			r->p, hex_encode(id.gnu_build_id, id.gnu_build_id_size, hex));
		m.htlhash = profile_add_string(r->p, hex_encode(id.htlhash, HTLHASH_SIZE, hex));
	}
	return profile_add_mapping(r->p, &m);
}

static uint32_t add_location(struct reader *r, uint64_t address)
{
	struct code_mapping *m = r->mappings.count
					 ? bsearch(&address, r->mappings.items, r->mappings.count,
						   sizeof(*m), compare_address)
					 : NULL;
	if (m && !m->index)
		m->index = add_mapping(r, m);
	return profile_add_location(r->p, m ? m->index : 0, address, FRAME_NATIVE, NULL, 0);
}

static uint64_t get_address(const struct reader *r, struct cursor addresses, size_t index)
{
	struct cursor c = cursor_at(addresses, index * r->word_size);
	return cursor_le(&c, r->word_size);
}

static void add_sample(struct reader *r, uint64_t count, struct cursor addresses)
{
	struct sample sample = { .kind = SAMPLE_CPU,
				 .count = count,
				 .value = count * r->period_ns };
	for (size_t i = addresses.left / r->word_size; i--;) {
		uint64_t address = get_address(r, addresses, i);
		// The leaf comes from the signal's context, and some unwinders then report it
		// again.
		if (i != 1 || address != get_address(r, addresses, 0))
			sample.stack = profile_add_stack(r->p, sample.stack,
							 add_location(r, address - (i > 0)));
	}
	profile_add_sample(r->p, &sample);
}

int gperftools_read(struct profile *p, const struct foreign_file *file)
{
	buffer_append(file->contents, "", 1);
	if (file->contents->failed)
		return -ENOMEM;
	struct cursor stacks = cursor_of(file->contents->data, file->contents->size - 1), addresses;
	_cleanup_(reader_deinit) struct reader r = { p, detect_word_size(stacks) };
	take_stack(&stacks, r.word_size, &addresses); // the header has the form of a stack
	r.period_ns = get_address(&r, addresses, 1) * NS_PER_US;

	struct cursor maps = stacks;
	while (take_stack(&maps, r.word_size, &addresses))
		if (check_stack_depth(file, addresses.left / r.word_size) < 0)
			return -EBADMSG;
	if (maps.failed) {
		log_error(
			"%s is a truncated gperftools profile; the program must exit normally or call ProfilerStop()",
			file->path);
		return -EBADMSG;
	}
	struct stat st;
	r.written_unix_s = stat(file->path, &st) == 0 ? st.st_mtime : 0;
	if (read_mappings(&r, (char *)maps.pos, maps.left) < 0)
		return -ENOMEM;
	p->period_ns = p->period_ns ?: r.period_ns;
	for (uint64_t count; !p->failed && (count = take_stack(&stacks, r.word_size, &addresses));)
		add_sample(&r, count, addresses);
	return 0;
}
