// The spool directory. There is no separate index: a segment's state is its subdirectory and its
// file name.
//
// No function here follows a symbolic link, so the recorder can use them on directories that the
// uploader can write.
#pragma once

#include "common/io.h"
#include "format/segment.h"

#define SPOOL_DEFAULT_PATH "bobbin.spool" // in the working directory
#define SPOOL_LOCK_NAME "recorder.lock"

// The subdirectories. Those with segments come first, in the order of a segment's life cycle.
enum spool_area {
	SPOOL_OPEN,
	SPOOL_READY,
	SPOOL_SENT,
	SPOOL_REJECTED,
	SPOOL_OBJECTS,
	SPOOL_AREA_COUNT,
};

const char *spool_area_name(enum spool_area area);
bool spool_is_area_name(const char *name);

struct spool {
	int fd;
	int area_fds[SPOOL_AREA_COUNT]; // -1 for a missing subdirectory
};

// -EMEDIUMTYPE: `path` is a directory, but not a spool.
int spool_open(const char *path, struct spool **ret);
int spool_open_at(int dir_fd, const char *path, struct spool **ret);
void spool_free(struct spool *s);
DEFINE_CLEANUP(struct spool *, spool_free)

// Recreates a subdirectory with the mode of ready/, since copying a spool can drop empty ones. A
// failure is reported when the subdirectory is used.
void spool_restore_directory(struct spool *s, enum spool_area area);

// The state that a segment's path encodes. In open/ there is only a sequence number.
struct spool_entry {
	uint64_t sequence;
	uint64_t lost;	  // the sum of its loss counters
	uint32_t samples; // in the segment
	uint32_t done;	  // samples that an uploader has processed
	uint8_t attempts; // upload attempts
	uint8_t area;	  // enum spool_area
};

static inline uint64_t spool_entry_unsent(const struct spool_entry *entry)
{
	return entry->samples - MIN(entry->done, entry->samples);
}

struct spool_name {
	char text[96];
};

struct spool_name spool_entry_name(const struct spool_entry *entry);
struct spool_name spool_reason_name(const struct spool_entry *entry); // alongside it in rejected/
struct spool_name spool_bundle_name(const struct content_id *id);

// Parses up to `max_count` dash-separated numbers at the start of `name`. Returns their count.
size_t spool_name_numbers(const char *name, uint64_t *ret, size_t max_count);

// Sets ret->area to SPOOL_OPEN for an unsealed segment's name, and otherwise to SPOOL_READY.
bool spool_entry_parse(const char *name, struct spool_entry *ret);
bool spool_bundle_parse(const char *name, struct content_id *ret);

struct spool_entries {
	struct spool_entry *items;
	size_t count, capacity;
};

// Appends the segments in `area` to `list`, and sorts the entire list, oldest first.
int spool_list(const struct spool *s, enum spool_area area, struct spool_entries *list);

// Calls `visit` with each name in a directory, until it fails. A `dir_fd` of -1 is empty.
int directory_visit(int dir_fd, int (*visit)(void *context, const char *name), void *context);

// Opens a file for reading. -EBADMSG: it is not a regular file. The caller closes ret->fd.
int spool_open_file(const struct spool *s, enum spool_area area, const char *name,
		    struct file_range *ret);

// Verifies the footer of the bundle `id`, if it is of the kind that has one. -EBADMSG: `file` is
// corrupt or truncated, or is another bundle.
int spool_verify_bundle(const struct file_range *file, const struct content_id *id);

// Reads at most SEGMENT_BYTES_MAX bytes. Pages that fail with an I/O error are zero-filled.
int spool_read_bytes(const struct file_range *file, struct buffer *out);

// Decodes a segment's file. For an entirely unreadable file it returns an empty segment that counts
// the damage. -EPROTONOSUPPORT: a newer format version.
int spool_entry_decode(const struct spool_entry *entry, const struct file_range *file,
		       struct segment **ret);

// Returns whether a recorder holds the spool's lock.
bool spool_is_recording(const struct spool *s);

// Reads the interruption marker from the lock file `lock_fd`: an empty segment that the recorder
// keeps there until it stops cleanly. `ret_entry` is its name in ready/. -ENOENT: there is none.
int spool_read_interruption_marker(int lock_fd, struct buffer *out, struct spool_entry *ret_entry);

// Renames the segment `from` to `to`. Segments of different hosts can have equal names, so this
// increments `to->attempts` until the name is unused.
int spool_rename_segment(const struct spool *s, const struct spool_entry *from,
			 struct spool_entry *to);

bool spool_has_entry(const struct spool *s, const struct spool_entry *entry);

// Moves a segment that no recorder is writing from open/ to ready/, with the counts of its blocks.
int spool_seal_abandoned(const struct spool *s, const struct spool_entry *entry);
