#include "uploader/symbolizer/debuginfo/debuginfod.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "common/clock.h"
#include "common/text.h"
#include "uploader/http/client.h"
#include "uploader/symbolizer/core/open_file.h"

#define RETRY_AFTER_S 600
#define STALL_TIMEOUT_NS (30 * NS_PER_S)
#define DOWNLOAD_TIME_MAX_NS (900 * NS_PER_S)
#define DOWNLOAD_SIZE_MAX (8 * GIB)
#define NAME_SIZE (2 * GNU_BUILD_ID_MAX + 16)

static int get_cache_fd(struct symbol_context *c)
{
	return c->options.no_cache ? -1 : cache_directory_get_fd(&c->cache);
}

// Takes ownership of `fd`. -EBADMSG: it is not an ELF file with the build ID `id`.
static int adopt_if_matching(int fd, const char *label, const char *id, struct symbol_file **ret)
{
	struct file_range range = { fd };
	file_range_of(fd, &range); // on failure the size is 0, which is rejected below
	_cleanup_(symbol_file_freep) struct symbol_file *f = NULL;
	char actual_id[NAME_SIZE];
	if (symbol_file_adopt(&range, label, &f) < 0 ||
	    !streq(hex_encode(f->identity.gnu_build_id, f->identity.gnu_build_id_size, actual_id),
		   id))
		return -EBADMSG;
	*ret = take_ptr(&f);
	return 0;
}

// The download is an O_TMPFILE until this link, so a killed process leaves no partial file.
static void link_into_cache(struct symbol_context *c, const struct file_range *file,
			    const char *name)
{
	char fd_path[32];
	snprintf(fd_path, sizeof(fd_path), "/proc/self/fd/%d", file->fd);
	if (get_cache_fd(c) >= 0 && file->size <= c->cache.limit / 4 * 3 && fsync(file->fd) == 0 &&
	    linkat(AT_FDCWD, fd_path, get_cache_fd(c), name, AT_SYMLINK_FOLLOW) == 0)
		cache_directory_account_write(&c->cache, file->size);
}

// -ENOENT: the server has no such file. -EHOSTDOWN: no valid response.
static int download_file(struct symbol_context *c, const char *url, const char *id,
			 struct symbol_file **ret)
{
	_cleanup_(http_client_freep) struct http_client *client = NULL;
	_cleanup_close_ int fd =
		get_cache_fd(c) < 0 ? -1
				    : cache_directory_open_file(&c->cache, ".", O_TMPFILE | O_RDWR);
	if (fd < 0)
		fd = open_temporary_file();
	if (fd < 0)
		symbol_context_warn(c,
				    "debuginfod: no writable directory for downloads; set TMPDIR");
	if (fd < 0 || http_client_new(&client) < 0)
		return -EHOSTDOWN;

	struct http_request request = { .url = url,
					.timeout_ns = DOWNLOAD_TIME_MAX_NS,
					.idle_timeout_ns = STALL_TIMEOUT_NS,
					.reply_limit = DOWNLOAD_SIZE_MAX,
					.reply_fd = &fd };
	_cleanup_(http_reply_deinit) struct http_reply reply = {};
	int r = http_send(client, &request, &reply);
	if (r == 0 && reply.status == 404)
		return -ENOENT;
	if (r == 0 && reply.status != 200)
		snprintf(reply.error, sizeof(reply.error), "HTTP status %d", reply.status);
	if (r < 0 || reply.status != 200) {
		// The URL may contain a password, so it is not logged.
		symbol_context_warn(c, "a server in DEBUGINFOD_URLS failed: %s", reply.error);
		return -EHOSTDOWN;
	}
	char label[NAME_SIZE];
	snprintf(label, sizeof(label), "debuginfod:%s", id);
	if (adopt_if_matching(take_fd(&fd), label, id, ret) == 0)
		return 0;
	symbol_context_warn(c, "a server in DEBUGINFOD_URLS sent another file for build ID %s", id);
	return -ENOENT;
}

static int query_server(struct symbol_context *c, const char *server, int size, const char *id,
			struct symbol_file **ret)
{
	_cleanup_free_ char *url = NULL;
	while (size && server[size - 1] == '/')
		size--;
	if (asprintf(&url, "%.*s/buildid/%s/debuginfo", size, server, id) < 0)
		return -ENOENT;

	char marker[32];
	snprintf(marker, sizeof(marker), "%016" PRIx64 ".absent", XXH3_64bits(url, strlen(url)));
	struct stat st;
	if (get_cache_fd(c) >= 0 && fstatat(get_cache_fd(c), marker, &st, 0) == 0 &&
	    (uint64_t)(time(NULL) - st.st_mtime) < RETRY_AFTER_S)
		return -ENOENT;
	int r = download_file(c, url, id, ret);
	if (r == -ENOENT && get_cache_fd(c) >= 0) {
		_cleanup_close_ int fd =
			cache_directory_open_file(&c->cache, marker, O_WRONLY | O_CREAT | O_TRUNC);
		if (fd >= 0)
			cache_directory_account_write(&c->cache, 0);
	}
	return r;
}

int debuginfod_fetch(struct symbol_context *c, const char *id, struct symbol_file **ret)
{
	const char *urls = getenv("DEBUGINFOD_URLS") ?: "", *whitespace = " \t\r\n";
	urls += strspn(urls, whitespace);
	char name[NAME_SIZE];
	snprintf(name, sizeof(name), "%s.debug", id);
	int fd = *urls && get_cache_fd(c) >= 0
			 ? cache_directory_open_file(&c->cache, name, O_RDONLY)
			 : -1;
	if (fd >= 0 && adopt_if_matching(fd, name, id, ret) == 0)
		return 0;
	if (fd >= 0)
		unlinkat(get_cache_fd(c), name, 0);

	for (size_t i = 0; *urls && i < ARRAY_SIZE(c->server_backoff_until_ns); i++) {
		size_t size = strcspn(urls, whitespace);
		uint64_t *backoff_until_ns = &c->server_backoff_until_ns[i];
		int r = clock_ns(CLOCK_MONOTONIC) < *backoff_until_ns
				? -ENOENT
				: query_server(c, urls, size, id, ret);
		if (r == 0) {
			link_into_cache(c, &(*ret)->elf->file, name);
			return 0;
		}
		if (r == -EHOSTDOWN)
			*backoff_until_ns = clock_ns(CLOCK_MONOTONIC) + RETRY_AFTER_S * NS_PER_S;
		urls += size + strspn(urls + size, whitespace);
	}
	return -ENOENT;
}
