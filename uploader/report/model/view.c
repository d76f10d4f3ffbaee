#include "uploader/report/model/view.h"

#include "common/buffer.h"
#include "common/log.h"

static_assert(SAMPLE_KIND_COUNT < 32, "a kind mask must fit the viewer's signed 32-bit shifts");

static const struct sample_kind_display WALL_DISPLAY = {
	.option = "wall",
	.title = "Wall time",
	.value_label = "wall time",
	.sample_noun = "sample",
	.record_command = "record --off-cpu",
};

struct view view_get(unsigned index)
{
	struct view wall = { &WALL_DISPLAY, .value_type = SAMPLE_VALUE_INTERVAL };
	unsigned wall_index = 0;
	for (unsigned kind = 0; kind < SAMPLE_KIND_COUNT; kind++) {
		if (sample_kind_get_descriptor(kind)->is_wall_time) {
			wall.kinds |= 1U << kind;
			wall_index = kind + 1;
		}
	}
	if (index == wall_index)
		return wall;

	unsigned kind = index - (index > wall_index);
	const struct sample_kind_descriptor *descriptor = sample_kind_get_descriptor(kind);
	return (struct view){ &descriptor->display, 1U << kind, descriptor->value_type };
}

void view_append_choices(struct buffer *out)
{
	for (unsigned i = 0; i < VIEW_COUNT; i++)
		buffer_printf(out, "%s%s", i ? "|" : "", view_get(i).display->option);
}

unsigned profile_get_kind_mask(const struct profile *p)
{
	unsigned kinds = 0;
	vec_foreach(sample, &p->samples)
		kinds |= 1U << sample->kind;
	return kinds;
}

struct view view_get_default(unsigned kinds)
{
	for (unsigned i = 0; i < VIEW_COUNT; i++) {
		struct view view = view_get(i);
		if (view_is_available(&view, kinds))
			return view;
	}
	return view_get(0);
}

bool view_has_values(const struct view *view, const struct profile *p)
{
	unsigned counted = 0, valued = 0; // bit masks of enum side
	vec_foreach(sample, &p->samples) {
		if (!view_includes(view, sample))
			continue;
		counted |= (sample->count != 0) << sample->baseline;
		valued |= (sample->value != 0) << sample->baseline;
	}
	return view->value_type != SAMPLE_VALUE_COUNT && !(counted & ~valued);
}

void view_describe_alternatives(const struct view *current, unsigned kinds, struct buffer *out)
{
	for (unsigned i = 0; i < VIEW_COUNT; i++) {
		struct view view = view_get(i);
		if (view.kinds != current->kinds && view_is_available(&view, kinds))
			buffer_printf(out, "%s--kind %s",
				      out->size ? ", "
						: "the input contains other sample kinds: try ",
				      view.display->option);
	}
}

void view_log_alternatives(const struct view *current, unsigned kinds)
{
	_cleanup_(buffer_deinit) struct buffer text = {};
	view_describe_alternatives(current, kinds, &text);
	if (text.size && !text.failed)
		log_info("%s", (char *)text.data);
}
