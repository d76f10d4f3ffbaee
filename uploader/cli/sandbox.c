#include "uploader/cli/sandbox.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <linux/landlock.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "common/log.h"
#include "format/spool.h"
#include "uploader/symbolizer/debuginfo/open_broker.h"

// Access rights missing from the oldest supported kernel headers.
#define ACCESS_FS_TRUNCATE (UINT64_C(1) << 14)	     // ABI 3
#define ACCESS_NET_BIND_TCP (UINT64_C(1) << 0)	     // ABI 4
#define SCOPE_ABSTRACT_SOCKET_AND_SIGNAL UINT64_C(3) // ABI 6

#define ACCESS_ABI_2 ((LANDLOCK_ACCESS_FS_REFER << 1) - 1)
#define ACCESS_READ (LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_READ_DIR)
#define ACCESS_WRITE                                                        \
	(ACCESS_READ | LANDLOCK_ACCESS_FS_WRITE_FILE | ACCESS_FS_TRUNCATE | \
	 LANDLOCK_ACCESS_FS_REMOVE_DIR | LANDLOCK_ACCESS_FS_REMOVE_FILE |   \
	 LANDLOCK_ACCESS_FS_MAKE_DIR | LANDLOCK_ACCESS_FS_MAKE_REG | LANDLOCK_ACCESS_FS_REFER)
#define ACCESS_FILE_MASK \
	(LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_WRITE_FILE | ACCESS_FS_TRUNCATE)

struct ruleset_attr {
	uint64_t handled_access_fs, handled_access_net, scoped;
};

// Libraries, debug files, certificates and name resolution. A rule binds to an inode, so files that
// get replaced (resolv.conf and its possible targets) are allowed through their directories.
static const char *const system_paths[] = {
	"/usr",
	"/lib",
	"/lib64",
	"/etc",
	"/nix/store",
	"/run/NetworkManager",
	"/run/resolvconf",
	"/run/systemd/resolve",
	"/var/lib/ca-certificates",
	"/sys/devices/system/cpu",
	"/dev/urandom",
	NULL,
};

static int set_capabilities(uint32_t mask)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = { { .effective = mask,
									   .permitted = mask } };
	return syscall(SYS_capset, &header, sets) < 0 ? -errno : 0;
}

static bool has_capabilities(void)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {};
	return syscall(SYS_capget, &header, sets) < 0 || sets[0].permitted || sets[1].permitted;
}

// Returns whether one of `paths` is owned by another user and lacks `required_mode`, or an ancestor
// directory of one is owned by another user and is not world-searchable.
static bool any_needs_dac_override(const char *const *paths, mode_t required_mode)
{
	for (; *paths; paths++) {
		_cleanup_free_ char *path = realpath(*paths, NULL);
		struct stat st;
		for (mode_t mode = required_mode; path && stat(path, &st) == 0; mode = S_IXOTH) {
			if (st.st_uid != geteuid() && (st.st_mode & mode) != mode)
				return true;
			*strrchr(path, '/') = 0;
		}
	}
	return false;
}

// Sets the fsuid and fsgid, so that files that root creates in `spool` get the spool's owner and
// group. Returns whether that owner is not root.
static bool switch_to_spool_owner(const char *spool)
{
	struct stat st;
	_cleanup_close_ int fd = spool ? open(spool, O_PATH | O_CLOEXEC) : -1;
	if (fd < 0 || fstatat(fd, spool_area_name(SPOOL_READY), &st, AT_SYMLINK_NOFOLLOW) < 0)
		return false;
	setfsgid(st.st_gid);
	setfsuid(st.st_uid);
	return st.st_uid != 0;
}

static int drop_capabilities(const char *spool, const char *const *readable,
			     const char *const *writable)
{
	if (!has_capabilities()) // A service's seccomp filter may forbid capset().
		return 0;
	// `sudo bobbin upload` needs CAP_DAC_OVERRIDE for a user's spool. Landlock limits its
	// effect.
	if (geteuid() == 0 &&
	    (switch_to_spool_owner(spool) || any_needs_dac_override(readable, S_IROTH) ||
	     any_needs_dac_override(writable, S_IRWXO)) &&
	    set_capabilities(1U << CAP_DAC_OVERRIDE) == 0)
		return 0;
	return set_capabilities(0);
}

static int allow_paths(int ruleset, const char *const *paths, uint64_t access)
{
	for (; *paths; paths++) {
		_cleanup_close_ int fd = open(*paths, O_PATH | O_CLOEXEC);
		struct stat st;
		if (fd < 0 || fstat(fd, &st) < 0)
			continue;
		struct landlock_path_beneath_attr rule = {
			.allowed_access = S_ISDIR(st.st_mode) ? access : access & ACCESS_FILE_MASK,
			.parent_fd = fd,
		};
		long r = syscall(SYS_landlock_add_rule, ruleset, LANDLOCK_RULE_PATH_BENEATH, &rule,
				 0);
		if (r < 0 && errno != EBADFD) // EBADFD: a pipe, which Landlock does not restrict
			return -errno;
	}
	return 0;
}

static int restrict_files(long abi, const char *const *readable, const char *const *writable)
{
	struct ruleset_attr attr = {
		.handled_access_fs = ACCESS_ABI_2 | (abi >= 3 ? ACCESS_FS_TRUNCATE : 0),
		.handled_access_net = abi >= 4 ? ACCESS_NET_BIND_TCP : 0,
		.scoped = abi >= 6 ? SCOPE_ABSTRACT_SOCKET_AND_SIGNAL : 0,
	};
	_cleanup_close_ int ruleset = syscall(SYS_landlock_create_ruleset, &attr, sizeof(attr), 0);
	if (ruleset < 0)
		return -errno;

	int r = allow_paths(ruleset, system_paths, ACCESS_READ);
	if (r == 0)
		r = allow_paths(ruleset, readable, ACCESS_READ);
	if (r == 0)
		r = allow_paths(ruleset, writable, ACCESS_WRITE & attr.handled_access_fs);
	if (r == 0 && syscall(SYS_landlock_restrict_self, ruleset, 0) < 0)
		r = -errno;
	return r;
}

static long get_landlock_abi(void)
{
	return syscall(SYS_landlock_create_ruleset, NULL, 0, LANDLOCK_CREATE_RULESET_VERSION);
}

bool sandbox_has_landlock(void)
{
	return get_landlock_abi() >= 2; // ABI 1 cannot rename a file across directories.
}

int sandbox_enter(const char *spool, const char *const *readable, const char *const *writable)
{
	int r = prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 ? -errno : 0;
	if (r == 0)
		r = drop_capabilities(spool, readable, writable);
	if (r < 0)
		return log_errno(r, "cannot drop privileges");

	if (!sandbox_has_landlock()) {
		log_warning("Landlock is not available, so only permissions limit which files the "
			    "uploader can open; see 'bobbin doctor'");
		return 0;
	}
	r = open_broker_start() ?: restrict_files(get_landlock_abi(), readable, writable);
	return r < 0 ? log_errno(r, "cannot sandbox the uploader with Landlock") : 0;
}
