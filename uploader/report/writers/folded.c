// Folded stacks: "root;caller;leaf COUNT", or "root;caller;leaf BEFORE AFTER" for a comparison.
// Interval samples vary in duration, so in a view that has them the values are microseconds.
#include <math.h>

#include "common/text.h"
#include "uploader/report/model/report.h"

// The format has no escape syntax, so a name must not contain the separator. It also must not end
// in a space and a number, which flamegraph.pl would parse as a first count.
static void append_name(struct buffer *out, const char *name)
{
	size_t size = strlen(name), number_at = size;
	while (number_at && strchr("0123456789.", name[number_at - 1]))
		number_at--;

	for (size_t i = 0, from = 0; i <= size; i++) {
		bool edge_space = name[i] == ' ' && (i == 0 || i + 1 == number_at);
		if (name[i] && name[i] != ';' && !edge_space)
			continue;
		text_append_printable(out, name + from, i - from);
		if (name[i])
			buffer_printf(out, "\\x%02x", name[i]);
		from = i + 1;
	}
}

int report_write_folded(const struct report *r, struct output *out)
{
	_cleanup_(call_tree_deinit) struct call_tree tree = {};
	struct call_tree_options options = report_get_tree_options(r, 0);
	options.transform.all_frames = options.transform.full_names = options.exact_addresses =
		true;
	if (call_tree_build(r->profile, &options, &tree) < 0)
		return -ENOMEM;
	struct report counted = *r;
	counted.uses_values &= r->view.value_type != SAMPLE_VALUE_PERIOD;
	double unit = report_weighs_time(&counted) ? NS_PER_US : 1;
	_cleanup_free_ struct weight *self = report_compute_self_weights(&counted, &tree);
	_cleanup_free_ size_t *name_ends = calloc(tree.frames.count, sizeof(size_t));
	_cleanup_free_ size_t *path_ends = calloc(tree.nodes.count, sizeof(size_t));
	if (!self || !name_ends || !path_ends)
		return -ENOMEM;

	_cleanup_(buffer_deinit) struct buffer names = {}, path = {};
	for (size_t i = 1; i < tree.frames.count; i++) {
		append_name(&names, profile_get_string(r->profile, tree.frames.items[i].name));
		name_ends[i] = names.size;
	}

	for (size_t i = 1; i < tree.nodes.count && !names.failed && output_drain(out); i++) {
		const struct call_node *node = &tree.nodes.items[i];
		size_t name_start = name_ends[node->frame - 1];
		path.size = path_ends[node->parent];
		buffer_append(&path, ";", node->parent != 0);
		buffer_append(&path, names.data + name_start, name_ends[node->frame] - name_start);
		path_ends[i] = path.size;
		if (!self[i].by_side[SIDE_CURRENT] && !self[i].by_side[SIDE_BASE])
			continue;

		buffer_append(&out->pending, path.data, path.size);
		if (r->comparing)
			buffer_printf(&out->pending, " %lld",
				      llround(self[i].by_side[SIDE_BASE] / unit));
		buffer_printf(&out->pending, " %lld\n",
			      llround(self[i].by_side[SIDE_CURRENT] / unit));
	}
	return names.failed || path.failed ? -ENOMEM : 0;
}
