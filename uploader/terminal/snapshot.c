#include "uploader/terminal/snapshot.h"

static int select_samples(const struct report *from, const bool *selected, struct report *ret)
{
	*ret = (struct report){
		.view = from->view,
		.imported = from->imported,
		.grouping = from->grouping,
		.transform = from->transform,
		.sort_by_total = from->sort_by_total,
	};
	struct sample_kind_display *display = &ret->imported.display;
	display->title = display->value_label = display->sample_noun = ret->imported.name;
	ret->sides[SIDE_CURRENT].start_unix_ns = from->sides[SIDE_CURRENT].start_unix_ns;
	ret->sides[SIDE_CURRENT].end_unix_ns = from->sides[SIDE_CURRENT].end_unix_ns;
	int r = profile_new(&ret->profile);
	if (r == 0 && from->profile)
		r = profile_merge(ret->profile, from->profile, selected);
	if (r == 0)
		report_summarize(ret);
	return r;
}

static int compute_weights(struct snapshot *s)
{
	size_t count = s->tree.nodes.count;
	_cleanup_free_ struct weight *weights = report_compute_self_weights(&s->report, &s->tree);
	s->self = calloc(count, sizeof(*s->self));
	s->total = calloc(count, sizeof(*s->total));
	if (!weights || !s->self || !s->total)
		return -ENOMEM;
	for (size_t node = count; node-- > 1;) {
		s->self[node] = weights[node].by_side[SIDE_CURRENT];
		s->total[node] += s->self[node];
		s->total[s->tree.nodes.items[node].parent] += s->total[node];
	}
	return 0;
}

int snapshot_build(const struct report *loaded, const struct view *view, bool all_frames,
		   struct snapshot *ret)
{
	size_t sample_count = loaded->profile ? loaded->profile->samples.count : 0;
	_cleanup_free_ bool *selected = calloc(sample_count + 1, sizeof(bool));
	if (!selected)
		return -ENOMEM;
	for (size_t i = 0; i < sample_count; i++)
		selected[i] = view_includes(view, &loaded->profile->samples.items[i]);

	struct report source = *loaded;
	source.view = *view;
	source.transform.all_frames = all_frames;
	if (select_samples(&source, selected, &ret->report) < 0)
		return -ENOMEM;
	struct call_tree_options options =
		report_get_tree_options(&ret->report, DETAIL_OBJECT | DETAIL_TYPE);
	return call_tree_build(ret->report.profile, &options, &ret->tree) ?: compute_weights(ret);
}

void snapshot_deinit(struct snapshot *s)
{
	profile_free(s->report.profile);
	call_tree_deinit(&s->tree);
	free(s->self);
	free(s->total);
	*s = (struct snapshot){};
}

int snapshot_select_subtree(const struct snapshot *s, uint32_t node, struct report *ret)
{
	size_t sample_count = s->report.profile->samples.count;
	_cleanup_free_ bool *selected = calloc(sample_count + 1, sizeof(bool));
	if (!selected)
		return -ENOMEM;
	for (size_t i = 0; i < sample_count; i++)
		selected[i] = s->tree.leaves[i] >= node &&
			      s->tree.leaves[i] < s->tree.nodes.items[node].end;
	return select_samples(&s->report, selected, ret);
}

const char *snapshot_get_name(const struct snapshot *s, uint32_t node)
{
	return node ? profile_get_string(s->report.profile, snapshot_get_frame(s, node)->name)
		    : "all";
}

// A path is a sequence of these keys, from the leaf to the root. A key's only NUL is its last byte.
static void append_key(const struct snapshot *s, uint32_t node, struct buffer *out)
{
	const struct call_frame *frame = snapshot_get_frame(s, node);
	buffer_printf(out, "%u %d %s/%s%c", frame->type, frame->inlined,
		      profile_get_string(s->report.profile, frame->object),
		      snapshot_get_name(s, node), '\0');
}

void snapshot_save_path(const struct snapshot *s, uint32_t node, struct buffer *out)
{
	out->size = 0;
	for (; node; node = s->tree.nodes.items[node].parent)
		append_key(s, node, out);
}

// Returns 0 if `parent` has no child with `key`.
static uint32_t find_child(const struct snapshot *s, uint32_t parent, const char *key)
{
	_cleanup_(buffer_deinit) struct buffer candidate = {};
	const struct call_node *nodes = s->tree.nodes.items;
	for (uint32_t child = parent + 1; child < nodes[parent].end; child = nodes[child].end) {
		candidate.size = 0;
		append_key(s, child, &candidate);
		if (!candidate.failed && streq((const char *)candidate.data, key))
			return child;
	}
	return 0;
}

uint32_t snapshot_find_path(const struct snapshot *s, const struct buffer *path)
{
	uint32_t node = 0;
	for (size_t end = path->failed ? 0 : path->size; end > 0;) {
		const uint8_t *previous_nul = memrchr(path->data, '\0', end - 1);
		end = previous_nul ? previous_nul + 1 - path->data : 0;
		uint32_t child = find_child(s, node, (const char *)path->data + end);
		if (!child)
			break;
		node = child;
	}
	return node;
}

uint32_t snapshot_find_heaviest_node(const struct snapshot *s, uint32_t root, const char *name,
				     const char *object)
{
	uint32_t heaviest = 0;
	for (uint32_t node = root + 1; node < s->tree.nodes.items[root].end; node++) {
		string_id node_object = snapshot_get_frame(s, node)->object;
		if ((!heaviest || s->total[node] > s->total[heaviest]) &&
		    streq(snapshot_get_name(s, node), name) &&
		    (!*object || streq(profile_get_string(s->report.profile, node_object), object)))
			heaviest = node;
	}
	return heaviest ?: root;
}
