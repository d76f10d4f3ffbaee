// Opens files through /proc, and parses its text files for the privileged recorder.
//
// Functions that access another process's files or mappings can block.
#pragma once

#include <inttypes.h>
#include <limits.h>

#include "common/vec.h"

// Takes a thread ID, and the start and end addresses of a mapping.
#define MAP_FILES_FORMAT "/proc/%u/map_files/%" PRIx64 "-%" PRIx64

// Limit on the lines read from one maps file, because each read takes the process's mmap lock.
#define MAPS_LINES_MAX 4096

typedef VEC(uint64_t) inode_vec;

struct maps_line {
	uint64_t start, end;
	char text[PATH_MAX + 128];
	const char *file; // "DEVICE INODE PATH" for an executable file mapping, otherwise NULL
};

// Opens `path` for reading if it is a regular file, and never opens a device or a FIFO. Unless
// `root_fd` is AT_FDCWD, `path` cannot resolve outside that directory. Returns the descriptor.
// -EWOULDBLOCK: another process holds a write lease on the file.
int procfs_open_regular_file(int root_fd, const char *path);

// Sets the process-wide function with which procfs_open_regular_file() detects a write lease. No
// system call does that without opening the file. Call it before any thread is created.
void procfs_set_lease_check(bool (*check)(void *context, int path_fd), void *context);

// Appends the inode number of each file in /proc/locks that has a write lease. For processes
// without the check above; it omits the leases of other PID namespaces.
void procfs_list_write_leases(inode_vec *out);

// Returns an O_PATH descriptor for the root directory of thread `tid`, or of the recorder if `tid`
// is 0. On failure, returns -1 and sets errno.
int procfs_open_root(uint32_t tid);

// Returns the last number on the line of /proc/PID/status that `label` (such as "\nUid:") starts,
// or UINT32_MAX.
uint32_t procfs_parse_status_field(const char *status, const char *label);

// Parses the next line of /proc/PID/maps. Returns false at the end, or if `maps` is NULL.
bool procfs_read_maps_line(FILE *maps, struct maps_line *ret);

// Opens the file of the first executable mapping of thread `tid` whose last path component, with
// its leading slash, equals `suffix`. Returns the descriptor.
int procfs_open_mapping_by_suffix(uint32_t tid, const char *suffix);

// Returns a memfd with a copy of the vDSO, which is identical in all 64-bit processes.
int procfs_copy_vdso(void);
