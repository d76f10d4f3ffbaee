#include "uploader/report/frames/transform.h"

#include "uploader/profile/wakers.h"
#include "uploader/report/frames/pattern.h"

#define SEPARATORS ", \t"
#define SAMPLER_FRAMES_MAX 8

// An entry for each sample, and then, if the profile has wakers, one for the waker of each sample.
typedef VEC(struct transformed_sample) stack_list;

// The frame of a stack that its wait is charged to.
struct wait_owner {
	uint32_t stack, line_index; // `stack` is 0 if no frame qualifies
	string_id wait_function;
	uint8_t origin;
	bool is_managed;
	bool in_primitive; // the stack's leaf is a wait primitive, or a callee of one
};

// An imported type of time has the same kind as a wait, but keeps its producer's stacks.
static bool is_recorded_wait(const struct sample *sample)
{
	return sample_kind_is_interval(sample->kind) && !sample->sample_type;
}

static const struct location *get_leaf(const struct profile *p, uint32_t stack)
{
	return &p->locations.items[p->stacks.items[stack].location];
}

// Adds a copy of `location` that has only `lines`.
static uint32_t add_location_with_lines(struct profile *p, struct location location,
					const struct line *lines, size_t count)
{
	return profile_add_location(p, location.mapping, location.address, location.type, lines,
				    count);
}

// Updates `owner`, that of the caller of `stack`, for one frame of the leaf location.
static void update_wait_owner(struct frame_context *c, uint32_t stack, uint32_t line_index,
			      struct wait_owner *owner)
{
	const struct profile *p = c->profile;
	const struct location *location = get_leaf(p, stack);
	struct frame_class class = frame_classify(&c->classifier, location, line_index);
	bool is_managed = frame_type_is_managed(location->type) && !class.is_runtime_internal;
	owner->in_primitive = class.is_wait_primitive || (owner->in_primitive && !is_managed);

	// Managed code outranks the program that embeds its runtime, and that runtime.
	bool outranks = is_managed != owner->is_managed ? is_managed || class.origin == ORIGIN_USER
							: class.origin >= owner->origin;
	if (outranks && !owner->in_primitive) {
		*owner = (struct wait_owner){ stack, line_index, .origin = class.origin,
					      .is_managed = is_managed };
	} else if (!owner->wait_function && !class.is_runtime_internal) {
		uint32_t function = p->lines.items[location->first_line + line_index].function;
		owner->wait_function = c->names[function].base_name;
	}
}

// Returns the stack whose leaf is the frame of `owner`.
static uint32_t add_owner_stack(struct profile *p, const struct wait_owner *owner)
{
	if (!owner->line_index)
		return owner->stack;
	const struct location *leaf = get_leaf(p, owner->stack);
	size_t count = leaf->line_count - owner->line_index;
	// Adding the location may move `p->lines`.
	_cleanup_free_ struct line *lines = calloc(count, sizeof(*lines));
	p->failed |= !lines;
	if (!lines)
		return 0;
	memcpy(lines, &p->lines.items[leaf->first_line + owner->line_index],
	       count * sizeof(*lines));
	uint32_t location = add_location_with_lines(p, *leaf, lines, count);
	return profile_add_stack(p, p->stacks.items[owner->stack].caller, location);
}

// Returns for each stack whether a sample references it, directly or as a caller. With
// `only_waits`, only interval samples count.
static bool *mark_used_stacks(const struct profile *p, const stack_list *samples, bool only_waits)
{
	bool *used = calloc(p->stacks.count, sizeof(bool));
	for (size_t i = 0; used && i < samples->count; i++)
		used[samples->items[i].stack] |=
			!only_waits || is_recorded_wait(&p->samples.items[i % p->samples.count]);
	for (size_t i = p->stacks.count; used && i-- > 1;)
		used[p->stacks.items[i].caller] |= used[i];
	return used;
}

static int charge_waits(struct frame_context *c, stack_list *samples)
{
	struct profile *p = c->profile;
	_cleanup_free_ bool *used = mark_used_stacks(p, samples, true);
	if (used && !used[0])
		return 0;
	_cleanup_free_ struct wait_owner *owners = calloc(p->stacks.count, sizeof(*owners));
	if (!used || !owners)
		return -ENOMEM;
	for (size_t stack = 1; stack < p->stacks.count; stack++) {
		if (!used[stack])
			continue;
		owners[stack] = owners[p->stacks.items[stack].caller];
		for (uint32_t i = location_count_frames(get_leaf(p, stack)); i-- > 0;)
			update_wait_owner(c, stack, i, &owners[stack]);
	}
	for (size_t i = 0; i < samples->count; i++) {
		const struct wait_owner *owner = &owners[samples->items[i].stack];
		if (owner->stack && is_recorded_wait(&p->samples.items[i % p->samples.count]))
			samples->items[i] = (struct transformed_sample){ add_owner_stack(p, owner),
									 owner->wait_function };
	}
	return 0;
}

static bool is_recorded_allocation(const struct sample *sample)
{
	return (sample->kind == SAMPLE_ALLOC || sample->kind == SAMPLE_HEAP) &&
	       !sample->sample_type;
}

// Returns the stack of the allocator's caller, or `stack` if it has only the allocator's frames.
// The frames of a native allocator's sampler are unknown, and are within those of its entry point.
static uint32_t find_allocator_caller(struct frame_context *c, uint32_t stack)
{
	const struct profile *p = c->profile;
	uint32_t caller = stack;
	for (uint32_t i = stack, depth = 0; i; i = p->stacks.items[i].caller, depth++) {
		const struct location *location = get_leaf(p, i);
		struct frame_class class = frame_classify(&c->classifier, location,
							  location_count_frames(location) - 1);
		if (class.is_allocator || (i == caller && class.origin == ORIGIN_RUNTIME))
			caller = p->stacks.items[i].caller;
		else if (location->type != FRAME_NATIVE || depth >= SAMPLER_FRAMES_MAX)
			break;
	}
	return caller ?: stack;
}

static void charge_allocations(struct frame_context *c, struct transformed_sample *samples)
{
	for (size_t i = 0; i < c->profile->samples.count; i++)
		if (is_recorded_allocation(&c->profile->samples.items[i]))
			samples[i].stack = find_allocator_caller(c, samples[i].stack);
}

// Returns the new index of each stack for which `used` is set, after each location is replaced with
// its entry in `replacements`, or removed if that is 0. The caller frees the array.
static uint32_t *rewrite_stacks(struct profile *p, const bool *used, const uint32_t *replacements)
{
	size_t count = p->stacks.count;
	uint32_t *stacks = calloc(count, sizeof(*stacks));
	for (size_t i = 1; stacks && i < count; i++) {
		if (!used[i])
			continue;
		struct stack old = p->stacks.items[i];
		uint32_t caller = stacks[old.caller], location = replacements[old.location];
		if (caller == old.caller && location == old.location)
			stacks[i] = i;
		else
			stacks[i] = location ? profile_add_stack(p, caller, location) : caller;
	}
	return stacks;
}

// Functions that are inlined into an internal function are internal, except for services.
static bool is_internal_location(struct frame_context *c, const struct location *location)
{
	struct frame_class class = {};
	for (uint32_t i = 0; i < location_count_frames(location); i++) {
		class = frame_classify(&c->classifier, location, i);
		if (class.is_runtime_service ||
		    (frame_type_is_managed(location->type) && !class.is_runtime_internal))
			return false;
	}
	return class.is_runtime_internal;
}

static bool has_managed_types(uint32_t types)
{
	for (unsigned type = 0; type < FRAME_TYPE_COUNT; type++)
		if (types >> type & 1 && frame_type_is_managed(type))
			return true;
	return false;
}

static int fold_runtime_frames(struct frame_context *c, stack_list *samples)
{
	struct profile *p = c->profile;
	if (!has_managed_types(c->classifier.types))
		return 0;
	_cleanup_free_ uint32_t *kept = calloc(p->locations.count, sizeof(*kept));
	_cleanup_free_ bool *has_managed_frame = calloc(p->stacks.count, sizeof(bool));
	_cleanup_free_ bool *used = mark_used_stacks(p, samples, false);
	if (!kept || !has_managed_frame || !used)
		return -ENOMEM;
	for (size_t i = 1; i < p->locations.count; i++)
		kept[i] = is_internal_location(c, &p->locations.items[i]) ? 0 : i;
	for (size_t i = 1; i < p->stacks.count; i++) {
		const struct location *leaf = get_leaf(p, i);
		has_managed_frame[i] = has_managed_frame[p->stacks.items[i].caller] ||
				       (kept[p->stacks.items[i].location] && leaf->line_count &&
					frame_type_is_managed(leaf->type));
	}

	_cleanup_free_ uint32_t *stacks = rewrite_stacks(p, used, kept);
	for (size_t i = 0; stacks && i < samples->count; i++)
		if (has_managed_frame[samples->items[i].stack])
			samples->items[i].stack = stacks[samples->items[i].stack];
	return stacks ? 0 : -ENOMEM;
}

// Returns the location with the frames of location `index` that `hidden` does not match, or 0 if
// there are none.
static uint32_t remove_hidden_frames(struct frame_context *c, struct frame_matcher *hidden,
				     uint32_t index)
{
	struct profile *p = c->profile;
	struct location location = p->locations.items[index];
	_cleanup_vec_ VEC(struct line) lines = {};
	for (uint32_t i = 0; i < location_count_frames(&location); i++) {
		struct call_frame frame = frame_describe(c, &location, i, BY_FUNCTION);
		if (!frame_matcher_test(hidden, &frame))
			p->failed |= vec_push(&lines, p->lines.items[location.first_line + i]) < 0;
	}
	if (lines.count == location_count_frames(&location))
		return index;
	return lines.count ? add_location_with_lines(p, location, lines.items, lines.count) : 0;
}

static int hide_frames(const struct frame_transform *t, struct frame_context *c,
		       stack_list *samples)
{
	struct profile *p = c->profile;
	size_t location_count = p->locations.count;
	_cleanup_(frame_matcher_deinit) struct frame_matcher hidden = {};
	_cleanup_free_ uint32_t *replacements = calloc(location_count, sizeof(*replacements));
	_cleanup_free_ bool *used = mark_used_stacks(p, samples, false);
	if (!replacements || !used || frame_matcher_init(&hidden, p, &t->hide, MATCH_PATHS) < 0)
		return -ENOMEM;
	for (size_t i = 1; i < location_count; i++) {
		unsigned type = p->locations.items[i].type;
		if (!t->types || (type < FRAME_TYPE_COUNT && t->types >> type & 1))
			replacements[i] = t->hide.count ? remove_hidden_frames(c, &hidden, i) : i;
	}
	_cleanup_free_ uint32_t *stacks = rewrite_stacks(p, used, replacements);
	for (size_t i = 0; stacks && i < samples->count; i++)
		samples->items[i].stack = stacks[samples->items[i].stack];
	return stacks ? 0 : -ENOMEM;
}

bool profile_may_have_folded_frames(const struct profile *p)
{
	vec_foreach(sample, &p->samples)
		if (sample_kind_is_interval(sample->kind) || is_recorded_allocation(sample))
			return true;
	vec_foreach(location, &p->locations)
		if (frame_type_is_managed(location->type))
			return true;
	return false;
}

struct transformed_sample *frame_transform_apply(const struct frame_transform *t,
						 struct frame_context *c)
{
	struct profile *p = c->profile;
	_cleanup_free_ struct waker_split *splits = NULL;
	if (profile_split_wakers(p, &splits) < 0)
		return NULL;
	size_t count = p->samples.count, entry_count = splits ? 2 * count : count;
	_cleanup_free_ struct transformed_sample *samples =
		calloc(entry_count + 1, sizeof(*samples));
	if (!samples)
		return NULL;
	for (size_t i = 0; i < count; i++) {
		uint32_t stack = p->samples.items[i].stack;
		samples[i].stack = splits ? splits[stack].waiter : stack;
		if (splits)
			samples[count + i].stack = splits[stack].waker;
	}

	if (frame_transform_folds(t))
		charge_allocations(c, samples);
	stack_list list = { samples, entry_count };
	int r = frame_transform_folds(t) ? charge_waits(c, &list) ?: fold_runtime_frames(c, &list)
					 : 0;
	if (r == 0 && frame_transform_hides(t))
		r = hide_frames(t, c, &list);
	for (size_t i = 0; splits && i < count; i++) {
		samples[i].waker_marker = splits[p->samples.items[i].stack].marker;
		samples[i].waker_stack = samples[count + i].stack;
	}
	return r < 0 || p->failed ? NULL : take_ptr(&samples);
}

static bool word_equals(const char *word, size_t length, const char *name)
{
	return name && strlen(name) == length && strncasecmp(word, name, length) == 0;
}

int frame_types_parse(const char *text, uint32_t *types)
{
	uint32_t matched = 0;
	for (size_t length; *(text += strspn(text, SEPARATORS)); text += length) {
		length = strcspn(text, SEPARATORS);
		matched = 0;
		for (unsigned type = 0; type < FRAME_TYPE_COUNT; type++)
			if (word_equals(text, length, frame_type_name(type)) ||
			    word_equals(text, length, frame_type_get_language(type)))
				matched |= 1U << type;
		if (!matched)
			return -EINVAL;
		*types |= matched;
	}
	return matched ? 0 : -EINVAL;
}

void frame_types_append_names(uint32_t types, struct buffer *out)
{
	const char *separator = "";
	for (unsigned type = 0; type < FRAME_TYPE_COUNT; type++) {
		if (!(types >> type & 1) || type == FRAME_PROCESS_CONTEXT ||
		    type == FRAME_GO_LOGICAL)
			continue;
		buffer_printf(out, "%s%s", separator, frame_type_name(type));
		separator = ", ";
	}
}
