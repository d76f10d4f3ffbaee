#include "recorder/spool/directory.h"

#include <fcntl.h>
#include <libgen.h>
#include <sys/stat.h>

#include "common/log.h"
#include "format/eviction.h"
#include "recorder/spool/interruption_marker.h"

int directory_create_file(int dir_fd, const char *name)
{
	int fd = openat(dir_fd, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, SPOOL_FILE_MODE);
	if (fd < 0)
		return -errno;
	fchmod(fd, SPOOL_FILE_MODE);
	return fd;
}

static int create_directories(const char *path, mode_t mode, uid_t owner)
{
	int r = mkdir(path, mode) < 0 ? -errno : 0;
	if (r == -ENOENT) {
		_cleanup_free_ char *copy = strdup(path);
		r = copy ? create_directories(dirname(copy), 0755, owner) : -ENOMEM;
		if (r == 0 && mkdir(path, mode) < 0)
			r = -errno;
	}
	if (r == 0 && owner != (uid_t)-1 && lchown(path, owner, -1) < 0)
		r = -errno;
	return r == -EEXIST ? 0 : r;
}

static int check_entry_name(void *context, const char *name)
{
	return spool_is_area_name(name) || streq(name, "lost+found") ? 0 : -ENOTEMPTY;
}

static uid_t get_owner(const struct spool_options *options)
{
	return options->owner == (uid_t)-1 ? geteuid() : options->owner;
}

// Files from an earlier run keep their owner and group, so changing either would make them
// inaccessible.
static int check_existing_directory(const struct spool_options *options, int fd)
{
	struct stat st;
	if (fstatat(fd, SPOOL_LOCK_NAME, &st, AT_SYMLINK_NOFOLLOW) < 0) {
		int r = directory_visit(fd, check_entry_name, NULL);
		if (r == -ENOTEMPTY)
			log_error(
				"%s is not a spool, and is not empty. Specify a new or empty directory",
				options->path);
		else if (r < 0)
			log_errno(r, "cannot read %s", options->path);
		return r;
	}
	if (st.st_uid != get_owner(options)) {
		log_error(
			"the spool %s belongs to user %u, but this recorder writes as user %u. Specify another directory, or run: chown -R %u %s",
			options->path, st.st_uid, get_owner(options), get_owner(options),
			options->path);
		return -EPERM;
	}
	if (options->group != (gid_t)-1 && st.st_gid != options->group) {
		log_error(
			"the spool %s was created for group %u, not %u. Specify another directory, or run: chgrp -R %u %s",
			options->path, st.st_gid, options->group, options->group, options->path);
		return -EPERM;
	}
	return 0;
}

// Returns whether the requested owner or group differs from the default for a new file.
static bool needs_chown(const struct spool_options *options)
{
	return options->owner != (uid_t)-1 ||
	       (options->group != (gid_t)-1 && options->group != getegid());
}

// Changes only the attributes that differ, because a service may lack permission to call fchown()
// or fchmod().
static int set_directory_permissions(const struct spool_options *options, int fd,
				     mode_t shared_mode)
{
	struct stat st;
	if (fstat(fd, &st) < 0)
		return -errno;
	bool shared = options->group != (gid_t)-1;
	if (st.st_uid != get_owner(options) || (shared && st.st_gid != options->group)) {
		if (fchown(fd, get_owner(options), options->group) < 0)
			return -errno;
	}

	mode_t mode = (st.st_mode & (S_ISGID | (shared ? 0 : S_IRWXG))) | S_IRWXU;
	if (shared)
		mode |= shared_mode;
	if (shared && needs_chown(options))
		mode |= S_ISGID; // new files inherit the group
	return mode != (st.st_mode & ALLPERMS) && fchmod(fd, mode) < 0 ? -errno : 0;
}

static int create_area_directory(const struct spool_options *options, int spool_fd,
				 enum spool_area area)
{
	const char *name = spool_area_name(area);
	if (mkdirat(spool_fd, name, 0700) < 0 && errno != EEXIST)
		return -errno;
	_cleanup_close_ int fd =
		openat(spool_fd, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	bool recorder_only = area == SPOOL_OPEN || area == SPOOL_OBJECTS;
	return fd < 0 ? -errno
		      : set_directory_permissions(options, fd, recorder_only ? 0750 : 0770);
}

// Returns the lock file's descriptor. It is an OFD lock, which other processes can test without
// acquiring it.
static int acquire_lock(const struct spool_options *options, int spool_fd)
{
	_cleanup_close_ int fd = directory_create_file(spool_fd, SPOOL_LOCK_NAME);
	if (fd == -EEXIST) {
		fd = openat(spool_fd, SPOOL_LOCK_NAME,
			    O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
		if (fd < 0)
			return -errno;
	} else if (fd < 0) {
		return fd;
	} else if (needs_chown(options) && fchown(fd, options->owner, options->group) < 0) {
		int r = -errno;
		unlinkat(spool_fd, SPOOL_LOCK_NAME, 0);
		return r;
	}
	return fcntl(fd, F_OFD_SETLK, &(struct flock){ .l_type = F_WRLCK }) < 0 ? -errno
										: take_fd(&fd);
}

static void recover_open_segments(const struct spool *s, const char *path)
{
	_cleanup_vec_ struct eviction_list markers = {};
	evictions_list(s, &markers);
	recover_eviction_markers(s, &markers);

	_cleanup_vec_ struct spool_entries unsealed = {};
	spool_list(s, SPOOL_OPEN, &unsealed);
	vec_foreach(entry, &unsealed) {
		int r = spool_seal_abandoned(s, entry);
		if (r < 0 && r != -ENOENT)
			log_warning("cannot seal %s/open/%s: %s", path,
				    spool_entry_name(entry).text, strerror(-r));
	}
}

static int log_failure(const struct spool_options *options, int error)
{
	if (error == -EAGAIN)
		log_error(
			"another recorder is writing to %s. Stop it, or specify another directory",
			options->path);
	else if (error == -EPERM && options->group != (gid_t)-1)
		log_error(
			"cannot change the group of %s to %u. Start the recorder as root, or as a member of that group who owns the directory",
			options->path, options->group);
	else
		log_errno(error, "cannot create a spool in %s", options->path);
	return error;
}

int directory_prepare(const struct spool_options *options, struct spool **ret, int *ret_lock_fd)
{
	int r = create_directories(options->path, 0700, options->owner);
	_cleanup_close_ int fd =
		r < 0 ? -1 : open(options->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (fd < 0)
		return log_failure(options, r ?: -errno);
	r = check_existing_directory(options, fd);
	if (r < 0)
		return r;
	_cleanup_close_ int lock_fd = acquire_lock(options, fd);
	if (lock_fd < 0)
		return log_failure(options, lock_fd);

	// Ignore a failure here: the top directory may be a volume of another owner. The
	// permissions of its subdirectories protect the data.
	set_directory_permissions(options, fd, 0750);
	for (int area = 0; area < SPOOL_AREA_COUNT && r == 0; area++)
		r = create_area_directory(options, fd, area);
	if (r == 0)
		r = spool_open_at(fd, ".", ret);
	if (r < 0)
		return log_failure(options, r);

	recover_open_segments(*ret, options->path);
	r = interruption_marker_recover(*ret, lock_fd);
	if (r < 0)
		log_warning(
			"the previous recorder of %s did not stop cleanly, and this cannot be noted in ready/: %s",
			options->path, strerror(-r));
	*ret_lock_fd = take_fd(&lock_fd);
	return 0;
}
