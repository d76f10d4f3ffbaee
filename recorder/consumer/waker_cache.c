#include "recorder/consumer/waker_cache.h"

#include <inttypes.h>

static bool has_waker(const struct waker_cache *cache, uint32_t serial)
{
	const struct cached_waker *entry = &cache->entries[serial % WAKER_CACHE_SIZE];
	return entry->stack && entry->serial == serial;
}

void waker_cache_remove(struct waker_cache *cache, uint32_t serial)
{
	if (has_waker(cache, serial))
		saved_stacks_release(&cache->stacks,
				     take_ptr(&cache->entries[serial % WAKER_CACHE_SIZE].stack));
}

void waker_cache_insert(struct waker_cache *cache, uint32_t serial,
			const struct spool_sample *sample, bool is_update)
{
	if (is_update && !has_waker(cache, serial))
		return;
	struct cached_waker *entry = &cache->entries[serial % WAKER_CACHE_SIZE];
	waker_cache_remove(cache, entry->serial);
	*entry = (struct cached_waker){ serial, sample->thread->process.pid,
					saved_stacks_acquire(&cache->stacks, sample) };
}

static void add_label(struct waker_description *waker, const char *key, const char *value)
{
	waker->labels[waker->label_count++] = (struct segment_label){ key, value };
}

bool waker_cache_describe(const struct waker_cache *cache, const struct wait_details *details,
			  struct waker_description *ret)
{
	*ret = (struct waker_description){ .stack.waker_type = details->waker_type };
	add_label(ret, LABEL_WAKER_TYPE, waker_type_name(details->waker_type));
	if (!details->waker_serial || !has_waker(cache, details->waker_serial))
		return !details->waker_serial;

	const struct cached_waker *entry =
		&cache->entries[details->waker_serial % WAKER_CACHE_SIZE];
	const struct saved_stack *stack = entry->stack;
	ret->stack.frames = stack->frames;
	ret->stack.frame_count = stack->frame_count;
	ret->stack.truncated = stack->truncated;
	if (stack->truncated)
		add_label(ret, LABEL_WAKER_TRUNCATED, truncation_name(stack->truncated));
	if (details->waker_type != WAKER_THREAD)
		return true;
	snprintf(ret->pid, sizeof(ret->pid), "%" PRIu32, entry->pid);
	snprintf(ret->tid, sizeof(ret->tid), "%" PRIu32, stack->tid);
	add_label(ret, LABEL_WAKER_PID, ret->pid);
	add_label(ret, LABEL_WAKER_TID, ret->tid);
	add_label(ret, LABEL_WAKER_THREAD, stack->thread_name);
	return true;
}
