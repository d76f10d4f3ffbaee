#include "recorder/allocations/site_cache.h"

#include "common/lock.h"

// At either limit the cache is cleared, and files are examined again.
#define FILES_MAX 16384
#define FILES_WITH_SITES_MAX 256

struct cached_sites {
	int status;
	struct allocation_sites *sites; // NULL if there are none
};

struct file_version make_file_version(const struct stat *st)
{
	return (struct file_version){ st->st_dev, st->st_ino, st->st_size,
				      st->st_ctim.tv_sec * NS_PER_S + st->st_ctim.tv_nsec };
}

static const struct cached_sites *find_entry(const struct site_cache *cache,
					     const struct file_version *version)
{
	uint32_t id;
	return interner_find(&cache->versions, version, sizeof(*version), &id)
		       ? &cache->entries.items[id]
		       : NULL;
}

bool site_cache_is_known_empty(struct site_cache *cache, const struct file_version *version)
{
	LOCK_FOR_SCOPE(&cache->lock);
	const struct cached_sites *entry = find_entry(cache, version);
	return entry && !entry->status && !entry->sites;
}

// Returns the cached status, or -ENOENT.
static int copy_entry(struct site_cache *cache, const struct file_version *version,
		      struct allocation_sites *ret)
{
	LOCK_FOR_SCOPE(&cache->lock);
	const struct cached_sites *entry = find_entry(cache, version);
	*ret = entry && entry->sites ? *entry->sites : (struct allocation_sites){};
	return entry ? entry->status : -ENOENT;
}

static void clear_if_full(struct site_cache *cache)
{
	size_t with_sites_count = 0;
	vec_foreach(entry, &cache->entries)
		with_sites_count += entry->sites != NULL;
	if (cache->entries.count < FILES_MAX && with_sites_count < FILES_WITH_SITES_MAX)
		return;
	vec_foreach(entry, &cache->entries)
		free(entry->sites);
	cache->entries.count = 0;
	interner_clear(&cache->versions);
}

static void insert_entry(struct site_cache *cache, const struct file_version *version, int status,
			 const struct allocation_sites *sites)
{
	LOCK_FOR_SCOPE(&cache->lock);
	clear_if_full(cache);
	_cleanup_free_ struct allocation_sites *copy = sites->count ? malloc(sizeof(*copy)) : NULL;
	if (copy)
		*copy = *sites;
	uint32_t id;
	if ((copy || !sites->count) && vec_reserve(&cache->entries, 1) == 0 &&
	    interner_add(&cache->versions, version, sizeof(*version), &id) > 0)
		cache->entries.items[cache->entries.count++] =
			(struct cached_sites){ status, take_ptr(&copy) };
}

// A breakpoint at an offset from other contents could be in the middle of an instruction.
static bool has_version(int fd, const struct file_version *expected)
{
	struct stat st = {};
	fstat(fd, &st);
	struct file_version actual = make_file_version(&st);
	return memcmp(&actual, expected, sizeof(actual)) == 0;
}

int site_cache_get(struct site_cache *cache, int fd, const struct file_version *version,
		   struct allocation_sites *ret)
{
	int r = copy_entry(cache, version, ret);
	bool is_new = r == -ENOENT;
	if (is_new) {
		struct job job = { { JOB_ALLOCATION_SITES }, fd };
		r = examiner_client_run(cache->examiner, &job, sizeof(*ret), ret);
		r = r ?: ret->count > ALLOCATION_SITES_MAX ? -ECHILD : 0;
		if (r < 0)
			ret->count = 0;
		if (r == -EBADMSG) // not an ELF file
			r = 0;
	}
	if (!has_version(fd, version))
		return -ESTALE;
	if (is_new && (r == 0 || r == -ENOTSUP))
		insert_entry(cache, version, r, ret);
	return r;
}
