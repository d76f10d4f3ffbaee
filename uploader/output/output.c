#include "uploader/output/output.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>

#include "common/io.h"
#include "common/log.h"
#include "common/units.h"
#include "format/spool.h"

#define FLUSH_THRESHOLD (256 * KIB)

static const char *volatile unfinished_path;

static void remove_unfinished(int signal_number)
{
	if (unfinished_path)
		unlink(unfinished_path);
	signal(signal_number, SIG_DFL);
	raise(signal_number);
}

// Under sudo, makes the invoking user the owner of the file, as for a spool. This is skipped where
// that user could not have created the file, since ownership could then grant more than sudo does.
static void chown_to_sudo_user(int fd, const char *path)
{
	uint64_t uid, gid;
	if (geteuid() != 0 || parse_count(getenv("SUDO_UID") ?: "", &uid) < 0 || !uid ||
	    parse_count(getenv("SUDO_GID") ?: "", &gid) < 0)
		return;
	_cleanup_free_ char *directory_path = strndup(path, basename(path) - path);
	struct stat directory;
	bool may_create = directory_path &&
			  stat(*directory_path ? directory_path : ".", &directory) == 0 &&
			  (directory.st_uid == uid || (directory.st_mode & S_IWOTH) ||
			   (directory.st_gid == gid && (directory.st_mode & S_IWGRP)));
	if (!may_create)
		log_info(
			"only root will be able to read %s, because you cannot write to its directory",
			path);
	// EPERM: a file system without ownership.
	else if (fchown(fd, uid, gid) < 0 && errno != EPERM)
		log_warning("cannot change the owner of %s: %s", path, strerror(errno));
}

// A symlink is followed only if `exists`, the result of stat(), is true: stat() obeys
// fs.protected_symlinks for other users' links in shared directories, and realpath() does not.
static int open_temporary(struct output *out, const char *path, bool exists)
{
	static const int fatal_signals[] = { SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGPIPE };
	for (size_t i = 0; i < ARRAY_SIZE(fatal_signals); i++)
		if (signal(fatal_signals[i], remove_unfinished) == SIG_IGN)
			signal(fatal_signals[i], SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);

	out->path = exists ? realpath(path, NULL) : strdup(path);
	if (!out->path)
		return -errno;
	_cleanup_free_ char *temporary = NULL;
	int directory_length = (int)(basename(out->path) - out->path);
	if (asprintf(&temporary, "%.*s.bobbin-XXXXXX", directory_length, out->path) < 0)
		return -ENOMEM;
	out->fd = mkostemp(temporary, O_CLOEXEC);
	if (out->fd < 0)
		return -errno;
	unfinished_path = out->temporary_path = take_ptr(&temporary);
	chown_to_sudo_user(out->fd, out->path);
	return 0;
}

// Returns whether `path` is, or would become, a segment, a bundle or the lock file of a spool.
static bool belongs_to_spool(const char *path)
{
	_cleanup_free_ char *real_path = realpath(path, NULL) ?: strdup(path), *spool_path = NULL;
	if (!real_path)
		return false;
	const char *name = basename(real_path);
	bool is_in_subdirectory = spool_entry_parse(name, &(struct spool_entry){}) ||
				  spool_bundle_parse(name, &(struct content_id){});
	if (!is_in_subdirectory && !streq(name, SPOOL_LOCK_NAME))
		return false;
	_cleanup_(spool_freep) struct spool *spool = NULL;
	return asprintf(&spool_path, "%.*s%s", (int)(name - real_path), real_path,
			is_in_subdirectory ? ".." : ".") > 0 &&
	       spool_open(spool_path, &spool) == 0;
}

int output_open(struct output *out, const char *path)
{
	*out = (struct output){ .fd = STDOUT_FILENO, .name = "standard output" };
	if (!path || streq(path, "-") || streq(path, "/dev/stdout"))
		return 0;
	out->name = path;
	if (belongs_to_spool(path)) {
		log_error("%s is part of a spool; pass -o a path outside it", path);
		return -EEXIST;
	}

	int r;
	struct stat st;
	bool exists = stat(path, &st) == 0;
	if (exists && !S_ISREG(st.st_mode)) { // a pipe or a device
		out->fd = open(path, O_WRONLY | O_CLOEXEC | O_NOCTTY);
		r = out->fd < 0 ? -errno : 0;
	} else {
		r = open_temporary(out, path, exists);
	}
	return r < 0 ? log_errno(r, "cannot write %s", path) : 0;
}

static void flush_pending(struct output *out)
{
	if (!out->error && out->pending.failed)
		out->error = -ENOMEM;
	if (!out->error)
		out->error = write_all(out->fd, out->pending.data, out->pending.size);
	out->pending.size = 0;
}

bool output_drain(struct output *out)
{
	if (out->pending.size >= FLUSH_THRESHOLD)
		flush_pending(out);
	return !out->error;
}

int output_finish(struct output *out)
{
	flush_pending(out);
	if (!out->error && out->temporary_path &&
	    (close(take_fd(&out->fd)) < 0 || rename(out->temporary_path, out->path) < 0))
		out->error = -errno;
	if (out->error)
		return log_errno(out->error, "cannot write %s", out->name);
	unfinished_path = NULL;
	return 0;
}

void output_deinit(struct output *out)
{
	if (out->temporary_path && unfinished_path) {
		unlink(out->temporary_path);
		unfinished_path = NULL;
	}
	if (out->fd > STDERR_FILENO)
		close(out->fd);
	free(out->temporary_path);
	free(out->path);
	buffer_deinit(&out->pending);
}
