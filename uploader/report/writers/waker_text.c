#include "uploader/report/writers/waker_text.h"

#include "uploader/profile/row_index.h"
#include "uploader/profile/wakers.h"
#include "uploader/report/writers/elide.h"
#include "uploader/report/writers/function_text.h"

#define DEFAULT_ROW_COUNT 10
#define WAITER_WIDTH_MAX 40

struct waker_row {
	string_id waiter, waker;
	struct weight weight;
};

typedef VEC(struct waker_row) waker_row_vec;

static string_id get_leaf_name(struct frame_context *c, uint32_t stack)
{
	struct profile *p = c->profile;
	if (!stack)
		return profile_add_string(p, "[no stack]");
	const struct location *leaf = &p->locations.items[p->stacks.items[stack].location];
	return frame_describe(c, leaf, 0, BY_FUNCTION).name;
}

// A waker with only kernel frames ends in the scheduler, so its marker is more informative.
static string_id get_waker_name(struct frame_context *c, const struct transformed_sample *sample)
{
	const struct profile *p = c->profile;
	uint32_t leaf = p->stacks.items[sample->waker_stack].location;
	return leaf && p->locations.items[leaf].type != FRAME_KERNEL
		       ? get_leaf_name(c, sample->waker_stack)
		       : profile_get_marker_name(p, sample->waker_marker);
}

// The rows name the user's code even with --all-frames, where every leaf is in the scheduler.
static int collect_rows(const struct report *r, waker_row_vec *rows)
{
	struct profile *p = r->profile;
	struct frame_transform transform = r->transform;
	transform.all_frames = false;
	_cleanup_(frame_context_deinit) struct frame_context context = {};
	if (frame_context_init(&context, p, transform.full_names) < 0)
		return -ENOMEM;
	_cleanup_free_ struct transformed_sample *samples =
		frame_transform_apply(&transform, &context);
	_cleanup_(row_index_deinit) struct row_index index = {};
	for (size_t i = 0; samples && i < p->samples.count; i++) {
		if (!samples[i].waker_marker)
			continue;
		struct waker_row row = { get_leaf_name(&context, samples[i].stack) };
		row.waker = get_waker_name(&context, &samples[i]);
		int64_t id = vec_add_unique(rows, &index, &row, offsetof(struct waker_row, weight));
		if (id < 0)
			return -ENOMEM;
		rows->items[id].weight.by_side[SIDE_CURRENT] +=
			report_get_sample_weight(r, &p->samples.items[i]);
	}
	return samples && !p->failed ? 0 : -ENOMEM;
}

static int compare_rows(const void *left, const void *right)
{
	const struct waker_row *a = left, *b = right;
	return COMPARE(b->weight.by_side[SIDE_CURRENT], a->weight.by_side[SIDE_CURRENT])
		       ?: COMPARE(a->waiter, b->waiter) ?: COMPARE(a->waker, b->waker);
}

static void append_names(struct buffer *out, const char *waiter, size_t width, const char *waker)
{
	buffer_append(out, " ", 1);
	size_t used = text_append_elided(out, waiter, SIZE_MAX);
	buffer_printf(out, "%*s", (int)(width - MIN(used, width) + 2), "");
	text_append_elided(out, waker, SIZE_MAX);
	buffer_append(out, "\n", 1);
}

int report_write_wakers(const struct report *r, struct output *out)
{
	const struct profile *p = r->profile;
	_cleanup_vec_ waker_row_vec rows = {};
	if (!profile_has_wakers(p))
		return 0;
	if (collect_rows(r, &rows) < 0)
		return -ENOMEM;
	if (!rows.count)
		return 0;
	vec_sort(&rows, compare_rows);
	size_t row_count = MIN(rows.count, r->limit ?: DEFAULT_ROW_COUNT), width = strlen("WAITER");
	for (size_t i = 0; i < row_count; i++)
		width = MAX(width, text_count_columns(profile_get_string(p, rows.items[i].waiter)));
	width = MIN(width, WAITER_WIDTH_MAX);

	buffer_printf(&out->pending, "\n%9s %6s ", "TOTAL", "%");
	append_names(&out->pending, "WAITER", width, "WAKER");
	for (size_t i = 0; i < row_count && output_drain(out); i++) {
		report_append_weight_columns(r, &rows.items[i].weight, &out->pending);
		append_names(&out->pending, profile_get_string(p, rows.items[i].waiter), width,
			     profile_get_string(p, rows.items[i].waker));
	}
	if (row_count < rows.count)
		buffer_printf(&out->pending, "(%zu more; --limit N shows N rows)\n",
			      rows.count - row_count);
	return 0;
}
