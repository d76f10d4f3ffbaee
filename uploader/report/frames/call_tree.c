#include "uploader/report/frames/call_tree.h"

#include "uploader/profile/row_index.h"
#include "uploader/profile/wakers.h"

#define PREFETCH_DISTANCE 32 // nodes

struct frame_range {
	uint32_t first, count;
};

// The node of a stack when it was last inserted under `root`.
struct cached_node {
	uint32_t root, node;
};

struct builder {
	struct profile *p;
	struct call_tree *tree;
	struct call_tree_options options;
	struct frame_context *context;

	struct row_index frame_index, node_index;
	stack_vec nodes; // in insertion order; `location` is a frame index
	// Ranges of `frame_lists`, outermost first. Those of tagged frames follow the others.
	struct frame_range *location_frames;
	VEC(uint32_t) frame_lists;
	struct cached_node *node_cache;
	VEC(uint32_t) pending_stacks;
};

static void builder_deinit(struct builder *b)
{
	row_index_deinit(&b->frame_index);
	vec_deinit(&b->nodes);
	row_index_deinit(&b->node_index);
	free(b->location_frames);
	vec_deinit(&b->frame_lists);
	free(b->node_cache);
	vec_deinit(&b->pending_stacks);
}

static uint32_t add_frame(struct builder *b, struct call_frame frame)
{
	if (!(b->options.detail & DETAIL_OBJECT))
		frame.object = 0;
	if (!(b->options.detail & DETAIL_TYPE))
		frame.type = frame.inlined = 0;
	if (!(b->options.detail & DETAIL_SOURCE))
		frame.mapping = frame.file = frame.line = frame.symbolized = 0;

	return profile_check_index(b->p, vec_add_unique(&b->tree->frames, &b->frame_index, &frame,
							CALL_FRAME_KEY_SIZE));
}

static uint32_t add_node(struct builder *b, uint32_t parent, uint32_t frame)
{
	return profile_check_index(
		b->p, stacks_add(&b->nodes, &b->node_index, (struct stack){ parent, frame }));
}

static uint32_t add_marker(struct builder *b, uint32_t parent, string_id name, unsigned type)
{
	struct call_frame frame = { .name = name,
				    .type = type,
				    .symbolized = true,
				    .short_name = name,
				    .full_name = name };
	return add_node(b, parent, add_frame(b, frame));
}

static string_id add_waker_tag(struct profile *p, string_id name)
{
	return profile_printf(p, "%s [waker]", profile_get_string(p, name));
}

static struct frame_range add_location(struct builder *b, const struct location *location,
				       bool is_tagged)
{
	struct profile *p = b->p;
	struct frame_range range = { b->frame_lists.count };
	for (uint32_t i = location_count_frames(location); i-- > 0;) {
		struct call_frame frame =
			frame_describe(b->context, location, i, b->options.frames);
		if (is_tagged) {
			frame.name = add_waker_tag(p, frame.name);
			frame.short_name = add_waker_tag(p, frame.short_name);
		}
		p->failed |= vec_push(&b->frame_lists, add_frame(b, frame)) < 0;
	}
	range.count = b->frame_lists.count - range.first;
	return range;
}

static uint32_t add_root(struct builder *b, const struct sample *sample, uint32_t stack)
{
	struct profile *p = b->p;
	uint32_t root = 0;
	if (b->options.roots)
		root = add_marker(b, root, grouping_get_sample_name(p, sample, b->options.roots),
				  FRAME_GROUP);
	if (sample->truncated)
		return add_marker(
			b, root,
			profile_printf(p, "[truncated: %s]", truncation_name(sample->truncated)),
			FRAME_TRUNCATED);
	if (stack)
		return root;
	return add_marker(b, root, profile_add_string(p, sample->stack ? "[hidden]" : "[no stack]"),
			  FRAME_UNKNOWN);
}

static uint32_t add_stack(struct builder *b, uint32_t root, uint32_t stack, bool is_tagged)
{
	const struct stack *stacks = b->p->stacks.items;
	struct frame_range *ranges = b->location_frames + (is_tagged ? b->p->locations.count : 0);
	b->pending_stacks.count = 0;
	for (; stack && (!b->node_cache[stack].node || b->node_cache[stack].root != root);
	     stack = stacks[stack].caller) {
		__builtin_prefetch(&ranges[stacks[stack].location]);
		b->p->failed |= vec_push(&b->pending_stacks, stack) < 0;
	}

	uint32_t node = stack ? b->node_cache[stack].node : root;
	while (b->pending_stacks.count) {
		stack = b->pending_stacks.items[--b->pending_stacks.count];
		struct frame_range *range = &ranges[stacks[stack].location];
		if (!range->count)
			*range = add_location(b, &b->p->locations.items[stacks[stack].location],
					      is_tagged);
		for (uint32_t i = 0; i < range->count; i++)
			node = add_node(b, node, b->frame_lists.items[range->first + i]);
		b->node_cache[stack] = (struct cached_node){ root, node };
	}
	return node;
}

static uint32_t add_sample(struct builder *b, const struct sample *sample,
			   const struct transformed_sample *transformed)
{
	uint32_t root = add_root(b, sample, transformed->stack);
	uint32_t node = add_stack(b, root, transformed->stack, false);
	if (!transformed->waker_marker || b->options.wakers == WAKERS_OMITTED)
		return node;
	node = add_marker(b, node, profile_get_marker_name(b->p, transformed->waker_marker),
			  FRAME_UNKNOWN);
	return add_stack(b, node, transformed->waker_stack, b->options.wakers == WAKERS_TAGGED);
}

static int compare_frames(const void *left, const void *right, void *builder)
{
	const struct builder *b = builder;
	uint32_t i = *(const uint32_t *)left, j = *(const uint32_t *)right;
	return strcmp(profile_get_string(b->p, b->tree->frames.items[i].name),
		      profile_get_string(b->p, b->tree->frames.items[j].name))
		       ?: COMPARE(i, j);
}

// Returns all nodes except the root, sorted by frame name. The caller frees the array.
static uint32_t *sort_nodes_by_name(struct builder *b)
{
	size_t frame_count = b->tree->frames.count, node_count = b->nodes.count;
	_cleanup_free_ uint32_t *frames = calloc(frame_count, sizeof(*frames));
	_cleanup_free_ uint32_t *ends = calloc(frame_count, sizeof(*ends));
	uint32_t *nodes = frames && ends ? calloc(node_count, sizeof(*nodes)) : NULL;
	if (!nodes)
		return NULL;

	for (size_t i = 0; i < frame_count; i++)
		frames[i] = i;
	qsort_r(frames, frame_count, sizeof(*frames), compare_frames, b);
	for (size_t i = 1; i < node_count; i++)
		ends[b->nodes.items[i].location]++;
	for (size_t i = 1; i < frame_count; i++)
		ends[frames[i]] += ends[frames[i - 1]];
	for (size_t i = 1; i < node_count; i++)
		nodes[--ends[b->nodes.items[i].location]] = i;
	return nodes;
}

// A node's depth-first index is its parent's, plus one, plus the subtree sizes of its preceding
// siblings.
static int order_depth_first(struct builder *b)
{
	struct call_tree *tree = b->tree;
	size_t count = b->nodes.count;
	_cleanup_free_ uint32_t *sorted = sort_nodes_by_name(b);
	_cleanup_free_ struct {
		uint32_t descendants, assigned_count, index;
	} *n = calloc(count, sizeof(*n));
	if (!sorted || !n || vec_reserve(&tree->nodes, count) < 0)
		return -ENOMEM;

	for (size_t i = count; i-- > 1;)
		n[b->nodes.items[i].caller].descendants += n[i].descendants + 1;
	for (size_t i = 0; i + 1 < count; i++) {
		uint32_t upcoming = sorted[MIN(i + PREFETCH_DISTANCE, count - 1)];
		__builtin_prefetch(&b->nodes.items[upcoming]);
		__builtin_prefetch(&n[upcoming]);
		__builtin_prefetch(
			&n[b->nodes.items[sorted[MIN(i + PREFETCH_DISTANCE / 2, count - 1)]]
				   .caller]);
		uint32_t node = sorted[i], parent = b->nodes.items[node].caller;
		n[node].index = n[parent].assigned_count + 1;
		n[parent].assigned_count += n[node].descendants + 1;
	}
	for (size_t i = 0; i < count; i++) {
		const struct stack *node = &b->nodes.items[i];
		uint32_t index = n[i].index += n[node->caller].index;
		tree->nodes.items[index] =
			(struct call_node){ n[node->caller].index, node->location,
					    index + 1 + n[i].descendants };
	}
	tree->nodes.count = count;
	for (size_t i = 0; i < b->p->samples.count; i++)
		tree->leaves[i] = n[tree->leaves[i]].index;
	return 0;
}

int call_tree_build(struct profile *p, const struct call_tree_options *options,
		    struct call_tree *ret)
{
	*ret = (struct call_tree){
		.leaves = calloc(p->samples.count + 1, sizeof(uint32_t)),
		.wait_functions = calloc(p->samples.count + 1, sizeof(string_id)),
	};
	_cleanup_(frame_context_deinit) struct frame_context context = {};
	if (frame_context_init(&context, p, options->transform.full_names) < 0)
		return -ENOMEM;
	context.exact_addresses = options->exact_addresses;
	_cleanup_free_ struct transformed_sample *transformed =
		frame_transform_apply(&options->transform, &context);
	_cleanup_(builder_deinit) struct builder b = {
		.p = p,
		.tree = ret,
		.options = *options,
		.context = &context,
		.location_frames =
			calloc(p->locations.count * (options->wakers == WAKERS_TAGGED ? 2 : 1),
			       sizeof(struct frame_range)),
		.node_cache = calloc(p->stacks.count, sizeof(struct cached_node)),
	};
	if (!ret->leaves || !ret->wait_functions || !transformed || !b.location_frames ||
	    !b.node_cache || vec_push(&b.nodes, (struct stack){}) < 0)
		return -ENOMEM;

	add_frame(&b, (struct call_frame){ .type = FRAME_GROUP, .symbolized = true });
	for (size_t i = 0; i < p->samples.count && !p->failed; i++) {
		ret->leaves[i] = add_sample(&b, &p->samples.items[i], &transformed[i]);
		ret->wait_functions[i] = transformed[i].wait_function;
	}
	return p->failed ? -ENOMEM : order_depth_first(&b);
}

void call_tree_deinit(struct call_tree *tree)
{
	vec_deinit(&tree->frames);
	vec_deinit(&tree->nodes);
	free(tree->leaves);
	free(tree->wait_functions);
}

bool *call_tree_match_frames(const struct call_tree *tree, struct profile *p,
			     const struct string_list *patterns, enum match_scope scope)
{
	_cleanup_(frame_matcher_deinit) struct frame_matcher matcher = {};
	_cleanup_free_ bool *matches = calloc(tree->frames.count, sizeof(bool));
	if (!matches || frame_matcher_init(&matcher, p, patterns, scope) < 0)
		return NULL;
	for (size_t i = 1; i < tree->frames.count; i++)
		matches[i] = frame_matcher_test(&matcher, &tree->frames.items[i]);
	return p->failed ? NULL : take_ptr(&matches);
}

const char *call_frame_type_name(unsigned type)
{
	return type == FRAME_TRUNCATED ? "truncated"
	       : type == FRAME_GROUP   ? "group"
				       : frame_type_name(type);
}

unsigned call_frame_get_hue(unsigned type)
{
	static const unsigned hues[CALL_FRAME_TYPE_COUNT] = {
		[FRAME_UNKNOWN] = 48, [FRAME_NATIVE] = 28,     [FRAME_KERNEL] = 252,
		[FRAME_GO] = 192,     [FRAME_CPYTHON] = 215,   [FRAME_JVM] = 130,
		[FRAME_V8JS] = 70,    [FRAME_TRUNCATED] = 355, [FRAME_GROUP] = 220,
	};
	return hues[type] ?: type * 137 % 360;
}
