#include "format/spool.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>

#include "common/storage/checksum.h"
#include "common/text.h"
#include "format/block.h"

const char *spool_area_name(enum spool_area area)
{
	static const char *const names[] = { "open", "ready", "sent", "rejected", "objects" };
	return names[area];
}

bool spool_is_area_name(const char *name)
{
	for (int area = 0; area < SPOOL_AREA_COUNT; area++)
		if (streq(name, spool_area_name(area)))
			return true;
	return false;
}

int spool_open_at(int dir_fd, const char *path, struct spool **ret)
{
	_cleanup_(spool_freep) struct spool *s = malloc(sizeof(*s));
	if (!s)
		return -ENOMEM;
	memset(s, -1, sizeof(*s));
	s->fd = openat(dir_fd, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (s->fd < 0)
		return -errno;

	// Some copying tools drop empty directories, so ENOENT is not an error.
	int error = 0;
	for (int area = 0; area < SPOOL_AREA_COUNT; area++) {
		s->area_fds[area] = openat(s->fd, spool_area_name(area),
					   O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
		if (s->area_fds[area] < 0 && errno != ENOENT)
			error = -errno;
	}
	if (s->area_fds[SPOOL_READY] < 0 && error != -EACCES &&
	    faccessat(s->fd, SPOOL_LOCK_NAME, F_OK, AT_EACCESS) < 0)
		return -EMEDIUMTYPE;
	if (!error)
		*ret = take_ptr(&s);
	return error;
}

int spool_open(const char *path, struct spool **ret)
{
	return spool_open_at(AT_FDCWD, path, ret);
}

void spool_free(struct spool *s)
{
	if (!s)
		return;
	closep(&s->fd);
	for (int area = 0; area < SPOOL_AREA_COUNT; area++)
		closep(&s->area_fds[area]);
	free(s);
}

void spool_restore_directory(struct spool *s, enum spool_area area)
{
	const char *name = spool_area_name(area);
	struct stat ready;
	if (s->area_fds[area] >= 0 || fstat(s->area_fds[SPOOL_READY], &ready) < 0)
		return;
	bool is_new = mkdirat(s->fd, name, 0700) == 0;
	s->area_fds[area] = openat(s->fd, name, O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	if (is_new)
		fchmod(s->area_fds[area], ready.st_mode & (S_ISGID | S_IRWXU | S_IRWXG));
}

struct spool_name spool_entry_name(const struct spool_entry *e)
{
	char counts[40] = "", progress[20] = "";
	if (e->area != SPOOL_OPEN)
		snprintf(counts, sizeof(counts), "-%u-%" PRIu64, e->samples, e->lost);
	if (e->done || e->attempts)
		snprintf(progress, sizeof(progress), "-%u-%u", e->done, e->attempts);

	struct spool_name name;
	snprintf(name.text, sizeof(name.text), "%012" PRIu64 "%s%s.seg", e->sequence, counts,
		 progress);
	return name;
}

struct spool_name spool_reason_name(const struct spool_entry *entry)
{
	struct spool_name name;
	snprintf(name.text, sizeof(name.text), "%012" PRIu64 ".reason", entry->sequence);
	return name;
}

struct spool_name spool_bundle_name(const struct content_id *id)
{
	struct spool_name name;
	hex_encode(id->bytes, sizeof(id->bytes), name.text);
	return name;
}

size_t spool_name_numbers(const char *name, uint64_t *ret, size_t max_count)
{
	size_t count = 0;
	char *end;
	for (const char *at = name; count < max_count; at = end + 1) {
		ret[count++] = strtoull(at, &end, 10);
		if (*end != '-')
			break;
	}
	return count;
}

bool spool_entry_parse(const char *name, struct spool_entry *ret)
{
	uint64_t numbers[5] = {};
	size_t count = spool_name_numbers(name, numbers, ARRAY_SIZE(numbers));
	*ret = (struct spool_entry){
		.sequence = numbers[0],
		.samples = numbers[1],
		.lost = numbers[2],
		.done = numbers[3],
		.attempts = numbers[4],
		.area = count == 1 ? SPOOL_OPEN : SPOOL_READY,
	};
	return ret->lost <= SEGMENT_LOST_MAX && streq(name, spool_entry_name(ret).text);
}

bool spool_bundle_parse(const char *name, struct content_id *ret)
{
	return hex_decode(name, sizeof(ret->bytes), ret->bytes) == sizeof(ret->bytes) &&
	       streq(name, spool_bundle_name(ret).text);
}

int directory_visit(int dir_fd, int (*visit)(void *context, const char *name), void *context)
{
	if (dir_fd < 0)
		return 0;
	_cleanup_close_ int fd = openat(dir_fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	_cleanup_closedir_ DIR *dir = fd < 0 ? NULL : fdopendir(fd);
	if (!dir)
		return -errno;
	take_fd(&fd);

	for (;;) {
		errno = 0;
		const struct dirent *entry = readdir(dir);
		if (!entry)
			return -errno;
		if (streq(entry->d_name, ".") || streq(entry->d_name, ".."))
			continue;
		int r = visit(context, entry->d_name);
		if (r < 0)
			return r;
	}
}

struct list_context {
	enum spool_area area;
	struct spool_entries *list;
};

static int list_entry(void *context, const char *name)
{
	const struct list_context *l = context;
	struct spool_entry entry;
	if (!spool_entry_parse(name, &entry) ||
	    (entry.area == SPOOL_OPEN) != (l->area == SPOOL_OPEN))
		return 0;
	entry.area = l->area;
	return vec_push(l->list, entry);
}

static int compare_entries(const void *left, const void *right)
{
	const struct spool_entry *a = left, *b = right;
	return COMPARE(a->sequence, b->sequence) ?: COMPARE(a->area, b->area)
						 ?: COMPARE(a->samples, b->samples);
}

int spool_list(const struct spool *s, enum spool_area area, struct spool_entries *list)
{
	int r = directory_visit(s->area_fds[area], list_entry,
				&(struct list_context){ area, list });
	vec_sort(list, compare_entries);
	return r;
}

int spool_open_file(const struct spool *s, enum spool_area area, const char *name,
		    struct file_range *ret)
{
	if (s->area_fds[area] < 0)
		return -ENOENT;
	_cleanup_close_ int fd = openat(s->area_fds[area], name,
					O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
	if (fd < 0)
		return errno == ELOOP || errno == ENXIO ? -EBADMSG : -errno;
	int r = file_range_of(fd, ret);
	if (r == 0)
		take_fd(&fd);
	return r;
}

int spool_read_bytes(const struct file_range *file, struct buffer *out)
{
	size_t size = MIN(file->size, SEGMENT_BYTES_MAX);
	if (!buffer_reserve(out, size))
		return -ENOMEM;
	out->size = size;
	if (file_range_read(file, 0, size, out->data) == 0)
		return 0;

	for (size_t at = 0; at < size; at += 4 * KIB) {
		size_t n = MIN(4 * KIB, size - at);
		int r = file_range_read(file, at, n, out->data + at);
		if (r < 0 && r != -EIO && r != -EBADMSG)
			return r;
		if (r < 0)
			memset(out->data + at, 0, n);
	}
	return 0;
}

int spool_entry_decode(const struct spool_entry *entry, const struct file_range *file,
		       struct segment **ret)
{
	_cleanup_(buffer_deinit) struct buffer bytes = {};
	int r = spool_read_bytes(file, &bytes);
	if (r < 0)
		return r;

	r = segment_decode(bytes.data, bytes.size, entry->samples + entry->lost, ret);
	if (r == -EBADMSG && (r = segment_new(ret)) == 0) {
		// A recorder that could not write leaves its loss count in an empty file's name.
		bool is_loss_marker = !file->size && !entry->samples;
		(*ret)->lost[is_loss_marker ? LOST_DISK_FULL : LOST_DAMAGED] =
			entry->samples + entry->lost;
		(*ret)->damaged_bytes = bytes.size;
		(*ret)->finished = is_loss_marker && entry->lost;
	}
	if (r < 0)
		return r;
	(*ret)->sequence = (*ret)->sequence ?: entry->sequence;
	(*ret)->damaged_bytes += file->size - bytes.size;
	if (file->size > bytes.size)
		(*ret)->exceeded_limit = "64 MiB";
	return 0;
}

bool spool_is_recording(const struct spool *s)
{
	_cleanup_close_ int fd =
		openat(s->fd, SPOOL_LOCK_NAME, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
	if (fd < 0)
		return errno != ENOENT;
	struct flock lock = { .l_type = F_RDLCK };
	return fcntl(fd, F_OFD_GETLK, &lock) < 0 || lock.l_type != F_UNLCK;
}

int spool_read_interruption_marker(int lock_fd, struct buffer *out, struct spool_entry *ret_entry)
{
	struct file_range file;
	int r = file_range_of(lock_fd, &file) ?: spool_read_bytes(&file, out);
	if (r < 0)
		return r;

	// The marker is overwritten in place, so the end of a longer one may follow it.
	struct cursor remainder = buffer_cursor(out);
	struct block block;
	if (!block_next(&remainder, &block) || block.state != BLOCK_VALID)
		return -ENOENT;
	out->size = block.size;
	*ret_entry = (struct spool_entry){ .sequence = block.sequence, .area = SPOOL_READY };
	return 0;
}

bool spool_has_entry(const struct spool *s, const struct spool_entry *entry)
{
	struct stat st;
	return fstatat(s->area_fds[entry->area], spool_entry_name(entry).text, &st,
		       AT_SYMLINK_NOFOLLOW) == 0;
}

int spool_rename_segment(const struct spool *s, const struct spool_entry *from,
			 struct spool_entry *to)
{
	struct spool_name from_name = spool_entry_name(from);
	for (; spool_has_entry(s, to); to->attempts++) {
		if (from->area == to->area && streq(from_name.text, spool_entry_name(to).text))
			return 0;
		if (to->attempts == UINT8_MAX)
			return -EEXIST;
	}
	int r = renameat(s->area_fds[from->area], from_name.text, s->area_fds[to->area],
			 spool_entry_name(to).text);
	return r < 0 ? -errno : 0;
}

int spool_seal_abandoned(const struct spool *s, const struct spool_entry *entry)
{
	struct spool_name name = spool_entry_name(entry);
	struct file_range file;
	int r = spool_open_file(s, SPOOL_OPEN, name.text, &file);
	if (r < 0)
		return r;
	_cleanup_close_ int fd = file.fd;
	if (!file.size)
		return unlinkat(s->area_fds[SPOOL_OPEN], name.text, 0) < 0 ? -errno : 0;

	_cleanup_(buffer_deinit) struct buffer bytes = {};
	r = spool_read_bytes(&file, &bytes);
	if (r < 0)
		return r;

	struct spool_entry sealed = { .sequence = entry->sequence, .area = SPOOL_READY };
	struct cursor remainder = buffer_cursor(&bytes);
	for (struct block block; block_next(&remainder, &block);) {
		if (block.state != BLOCK_GARBAGE && block.sequence == entry->sequence) {
			sealed.samples = block.samples;
			sealed.lost = block.lost;
		}
	}

	// If either sync fails, the counts in the file name still account for any lost data.
	fdatasync(fd);
	r = spool_rename_segment(s, entry, &sealed);
	if (r == 0)
		fsync(s->area_fds[SPOOL_READY]);
	return r;
}

int spool_verify_bundle(const struct file_range *file, const struct content_id *id)
{
	return content_id_is_bundle_hash(id) ? footer_verify(file, id, sizeof(*id)) : 0;
}
