#include "uploader/symbolizer/core/lookup.h"

int lookup_init(struct lookup *l)
{
	l->results = calloc(l->count ?: 1, sizeof(*l->results));
	lookup_add_string(l, "", 0);
	return l->results && !l->failed ? 0 : -ENOMEM;
}

void lookup_deinit(struct lookup *l)
{
	free(l->results);
	vec_deinit(&l->frames);
	interner_deinit(&l->strings);
}

uint32_t lookup_add_string(struct lookup *l, const char *text, size_t size)
{
	uint32_t id = 0;
	if (interner_add(&l->strings, text, size, &id) < 0)
		l->failed = true;
	return id;
}

void lookup_set_result(struct lookup *l, size_t index, const struct source_frame *frames,
		       size_t count)
{
	assert(count >= 1 && count <= INLINE_DEPTH_MAX);
	if (l->no_inlines) {
		frames += count - 1;
		count = 1;
	}
	if (l->frames.count > UINT32_MAX - count || vec_reserve(&l->frames, count) < 0) {
		l->failed = true;
		return;
	}
	l->results[index].first_frame = l->frames.count;
	l->results[index].frame_count = count;
	memcpy(l->frames.items + l->frames.count, frames, count * sizeof(*frames));
	l->frames.count += count;
}
