#include "recorder/sampler/unwind_table_pool.h"

#include <bpf/bpf.h>
#include <pthread.h>
#include <sys/mman.h>

#include "common/clock.h"
#include "common/interner.h"
#include "common/lock.h"
#include "common/log.h"

#define SLAB_BYTES (4 * (uint64_t)SLAB_WORDS)
#define EVICTION_MIN_IDLE_S 10 // minimum idle time before eviction, which prevents thrashing
#define KERNEL_ENOTSUPP 524    // differs from ENOTSUP, and no user-space header defines it
#define SLAB_BATCH_MAX 64
#define WARNINGS_MAX 32

struct extent {
	uint32_t offset, word_count, slot;
};

struct unwind_table_pool {
	pthread_mutex_t lock;
	struct file_slot *slots;
	int slabs_fd;
	uint32_t budget_words;
	VEC(int) slab_fds;
	VEC(struct extent) extents; // sorted by offset
	bool needs_grace_period;    // BPF may still be reading freed extents
	uint64_t eviction_count;
	struct interner warned_runtimes;
	uint32_t last_used_s[FILE_SLOTS];
};

int unwind_table_pool_new(struct sampler *sampler, uint64_t budget_bytes,
			  struct unwind_table_pool **ret)
{
	struct unwind_table_pool *pool = *ret = calloc(1, sizeof(*pool));
	if (!pool)
		return -ENOMEM;
	pthread_mutex_init(&pool->lock, NULL);
	pool->slots = sampler_get_shared(sampler)->files;
	pool->slabs_fd = sampler_get_slabs_fd(sampler);
	pool->budget_words = MAX(1, MIN(budget_bytes / SLAB_BYTES, SLABS_MAX)) * SLAB_WORDS;
	return 0;
}

static uint32_t get_boot_time_s(void)
{
	return clock_ns(CLOCK_BOOTTIME) / NS_PER_S;
}

static void set_state(struct file_slot *slot, enum table_state state)
{
	__atomic_store_n(&slot->state, state, __ATOMIC_SEQ_CST);
	if (state == TABLE_UNKNOWN)
		__atomic_store_n(&slot->reported, false, __ATOMIC_SEQ_CST);
}

static void free_extent(struct unwind_table_pool *pool, uint32_t slot)
{
	vec_foreach(extent, &pool->extents) {
		if (extent->slot != slot)
			continue;
		pool->extents.count--;
		memmove(extent, extent + 1,
			(pool->extents.items + pool->extents.count - extent) * sizeof(*extent));
		pool->needs_grace_period = true;
		return;
	}
}

// A position for a new table, and the `count` extents from index `first` that must be evicted for
// it.
struct placement {
	uint32_t offset;
	size_t first, count;
};

// First fit: finds the lowest offset at which `word_count` words end within `limit` and overlap
// only tables last used before `idle_since_s`.
static bool find_placement(const struct unwind_table_pool *pool, uint32_t word_count,
			   uint32_t limit, uint32_t idle_since_s, struct placement *ret)
{
	*ret = (struct placement){};
	vec_foreach(extent, &pool->extents) {
		if (extent->offset - ret->offset >= word_count)
			break;
		if (pool->slots[extent->slot].state == TABLE_READY &&
		    pool->last_used_s[extent->slot] < idle_since_s)
			ret->count++;
		else
			*ret = (struct placement){ extent->offset + extent->word_count,
						   extent + 1 - pool->extents.items };
	}
	return ret->offset + word_count <= limit;
}

// Prefers a placement without evictions, then one that evicts the longest-idle tables.
static bool choose_placement(const struct unwind_table_pool *pool, uint32_t word_count,
			     struct placement *ret)
{
	uint32_t now = get_boot_time_s();
	if (find_placement(pool, word_count, pool->budget_words, 0, ret))
		return true;
	for (uint32_t idle_s = EVICTION_MIN_IDLE_S << 8; idle_s >= EVICTION_MIN_IDLE_S;
	     idle_s >>= 2)
		if (idle_s < now &&
		    find_placement(pool, word_count, pool->budget_words, now - idle_s, ret))
			return true;
	return false;
}

// Updating a map of maps returns only after all running BPF programs have finished
// (maybe_wait_bpf_programs() in kernel/bpf/syscall.c), so it also serves as the grace period for
// freed extents. Since Linux 6.8, a batch update waits only once.
static int publish_slabs(struct unwind_table_pool *pool, uint32_t first, uint32_t count)
{
	uint32_t indexes[SLAB_BATCH_MAX];
	for (uint32_t i = 0; i < count; i++)
		indexes[i] = first + i;
	int r = bpf_map_update_batch(pool->slabs_fd, indexes, pool->slab_fds.items + first, &count,
				     NULL);
	// A map of maps has no batch operations before Linux 5.19.
	if (r == -KERNEL_ENOTSUPP) {
		r = 0;
		for (uint32_t i = first; r == 0 && i < first + count; i++)
			r = bpf_map_update_elem(pool->slabs_fd, &i, &pool->slab_fds.items[i],
						BPF_ANY);
	}
	pool->needs_grace_period &= r < 0;
	return r;
}

static int add_slabs(struct unwind_table_pool *pool, uint32_t count)
{
	LIBBPF_OPTS(bpf_map_create_opts, options, .map_flags = BPF_F_MMAPABLE);
	size_t first = pool->slab_fds.count;
	int r = vec_reserve(&pool->slab_fds, count);
	while (r >= 0 && pool->slab_fds.count < first + count) {
		r = bpf_map_create(BPF_MAP_TYPE_ARRAY, "slab", 4, SLAB_BYTES, 1, &options);
		if (r >= 0)
			pool->slab_fds.items[pool->slab_fds.count++] = r;
	}
	r = r < 0 ? r : publish_slabs(pool, first, count);
	while (r < 0 && pool->slab_fds.count > first)
		close(pool->slab_fds.items[--pool->slab_fds.count]);
	return r;
}

static int ensure_slabs(struct unwind_table_pool *pool, uint32_t end)
{
	int r = 0;
	for (uint32_t required_count = howmany(end, SLAB_WORDS);
	     r == 0 && pool->slab_fds.count < required_count;)
		r = add_slabs(pool, MIN(required_count - pool->slab_fds.count, SLAB_BATCH_MAX));
	return r ?: pool->needs_grace_period ? publish_slabs(pool, 0, 1) : 0;
}

static int allocate_extent(struct unwind_table_pool *pool, uint32_t slot, uint32_t word_count,
			   bool is_preload)
{
	LOCK_FOR_SCOPE(&pool->lock);
	struct placement placement;
	pool->slots[slot].table_offset = word_count; // the size, for unwind_table_pool_retry()
	if (is_preload ? !find_placement(pool, word_count, pool->budget_words / 2, 0, &placement)
		       : !choose_placement(pool, word_count, &placement))
		return -ENOSPC;

	__atomic_fetch_add(&pool->eviction_count, placement.count, __ATOMIC_RELAXED);
	for (; placement.count; placement.count--) {
		uint32_t victim = pool->extents.items[placement.first].slot;
		set_state(&pool->slots[victim], TABLE_UNKNOWN);
		free_extent(pool, victim);
	}
	if (vec_reserve(&pool->extents, 1) < 0 ||
	    ensure_slabs(pool, placement.offset + word_count) < 0)
		return -ENOSPC;

	struct extent *extent = &pool->extents.items[placement.first];
	memmove(extent + 1, extent, (pool->extents.count++ - placement.first) * sizeof(*extent));
	*extent = (struct extent){ placement.offset, word_count, slot };
	pool->slots[slot].table_offset = placement.offset;
	return 0;
}

static int get_slab_fd(struct unwind_table_pool *pool, uint32_t offset)
{
	LOCK_FOR_SCOPE(&pool->lock);
	return pool->slab_fds.items[offset >> SLAB_SHIFT];
}

// The table is not validated: whatever it contains, BPF can only use it to index slabs.
static int copy_words(struct unwind_table_pool *pool, uint32_t offset, uint32_t word_count,
		      const struct job_response *response)
{
	int r = 0;
	for (uint32_t end = offset + word_count; offset < end && r == 0;) {
		uint32_t slab_offset = offset % SLAB_WORDS,
			 count = MIN(end - offset, SLAB_WORDS - slab_offset);
		uint32_t *slab = mmap(NULL, SLAB_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED,
				      get_slab_fd(pool, offset), 0);
		if (slab == MAP_FAILED)
			return -errno;
		r = job_response_read(response, 4 * (size_t)count, slab + slab_offset);
		munmap(slab, SLAB_BYTES);
		offset += count;
	}
	return r;
}

bool unwind_table_pool_begin_load(struct unwind_table_pool *pool, uint32_t file_id)
{
	LOCK_FOR_SCOPE(&pool->lock);
	uint32_t index = file_id % FILE_SLOTS;
	struct file_slot *slot = &pool->slots[index];
	if (make_file_id(slot->generation, index) != file_id || slot->state != TABLE_UNKNOWN)
		return false;
	set_state(slot, TABLE_LOADING);
	pool->last_used_s[index] = get_boot_time_s();
	return true;
}

static void warn_unsupported_runtime(struct unwind_table_pool *pool,
				     const struct unsupported_runtime *runtime)
{
	LOCK_FOR_SCOPE(&pool->lock);
	uint32_t id;
	if (interner_count(&pool->warned_runtimes) < WARNINGS_MAX &&
	    interner_add(&pool->warned_runtimes, runtime->name, UNSUPPORTED_BYTES, &id) > 0)
		log_warning(
			"%.*s is not supported, so stacks of programs that use it will be incomplete; %s%.*s",
			UNSUPPORTED_BYTES, runtime->name,
			runtime->advice[0] ? "to name its functions, "
					   : "a later release of Bobbin may support it",
			UNSUPPORTED_BYTES, runtime->advice);
}

int unwind_table_pool_read_table(struct unwind_table_pool *pool, uint32_t file_id,
				 const struct job_response *response, bool is_preload)
{
	struct file_slot *slot = &pool->slots[file_id % FILE_SLOTS];
	struct table_header header;
	int r = job_response_read(response, sizeof(header), &header);
	if (r < 0 || header.word_count > TABLE_WORDS_MAX ||
	    header.word_count <= (uint32_t)RUNTIME_LAYOUT_WORDS + header.descriptor.bucket_count)
		return -ECHILD;

	if (header.unsupported.name[0])
		warn_unsupported_runtime(pool, &header.unsupported);
	slot->descriptor = header.descriptor;
	r = allocate_extent(pool, file_id % FILE_SLOTS,
			    roundup(header.word_count, RUNTIME_LAYOUT_WORDS), is_preload);
	return r ?: copy_words(pool, slot->table_offset, header.word_count, response);
}

void unwind_table_pool_end_load(struct unwind_table_pool *pool, uint32_t file_id,
				enum table_state state)
{
	LOCK_FOR_SCOPE(&pool->lock);
	if (state != TABLE_READY)
		free_extent(pool, file_id % FILE_SLOTS);
	set_state(&pool->slots[file_id % FILE_SLOTS], state);
}

uint32_t *unwind_table_pool_get_use_times(struct unwind_table_pool *pool)
{
	return pool->last_used_s;
}

void unwind_table_pool_retry(struct unwind_table_pool *pool, uint32_t slot)
{
	LOCK_FOR_SCOPE(&pool->lock);
	struct placement placement;
	if (pool->slots[slot].state == TABLE_OVER_BUDGET &&
	    choose_placement(pool, pool->slots[slot].table_offset, &placement))
		set_state(&pool->slots[slot], TABLE_UNKNOWN);
}

bool unwind_table_pool_free_slot(struct unwind_table_pool *pool, uint32_t index)
{
	LOCK_FOR_SCOPE(&pool->lock);
	struct file_slot *slot = &pool->slots[index];
	if (slot->state == TABLE_LOADING)
		return false;

	// No key has an even tag, so BPF can neither match nor claim the slot while it is being
	// cleared.
	__atomic_store_n(&slot->tag, 2, __ATOMIC_SEQ_CST);
	set_state(slot, TABLE_UNKNOWN);
	free_extent(pool, index);
	slot->generation++;
	pool->last_used_s[index] = 0;
	__atomic_store_n(&slot->tag, 0, __ATOMIC_SEQ_CST);
	return true;
}

static bool last_slab_is_unused(const struct unwind_table_pool *pool)
{
	const struct extent *last =
		pool->extents.count ? &pool->extents.items[pool->extents.count - 1] : NULL;
	return last && last->offset + last->word_count <= (pool->slab_fds.count - 1) * SLAB_WORDS;
}

bool unwind_table_pool_can_trim(struct unwind_table_pool *pool)
{
	LOCK_FOR_SCOPE(&pool->lock);
	return last_slab_is_unused(pool);
}

// Overwrites the last map entry with the first slab, so that the seccomp filter need not allow
// BPF_MAP_DELETE_ELEM.
static bool drop_last_slab(struct unwind_table_pool *pool)
{
	LOCK_FOR_SCOPE(&pool->lock);
	uint32_t index = pool->slab_fds.count - 1;
	if (!last_slab_is_unused(pool) ||
	    (pool->needs_grace_period && publish_slabs(pool, 0, 1) < 0) ||
	    bpf_map_update_elem(pool->slabs_fd, &index, &pool->slab_fds.items[0], BPF_ANY) < 0)
		return false;
	close(pool->slab_fds.items[--pool->slab_fds.count]);
	return true;
}

void unwind_table_pool_trim(struct unwind_table_pool *pool)
{
	while (drop_last_slab(pool))
		sched_yield(); // let other threads take the lock
}

uint64_t unwind_table_pool_take_evictions(struct unwind_table_pool *pool)
{
	return __atomic_exchange_n(&pool->eviction_count, 0, __ATOMIC_RELAXED);
}
