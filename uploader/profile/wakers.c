#include "uploader/profile/wakers.h"

#define MARKER_PREFIX "[woken by"

uint32_t profile_add_waker_marker(struct profile *p, enum waker_type type,
				  enum truncation truncated)
{
	static const char *const wakers[WAKER_TYPE_COUNT] = {
		[WAKER_THREAD] = "",
		[WAKER_INTERRUPT] = " an interrupt",
		[WAKER_KERNEL] = " a kernel thread",
		[WAKER_EXTERNAL] = " an unrecorded process",
	};
	string_id name = truncated ? profile_printf(p, MARKER_PREFIX "%s, truncated: %s]",
						    wakers[type], truncation_name(truncated))
				   : profile_printf(p, MARKER_PREFIX "%s]", wakers[type]);
	struct line line = { profile_add_function(p, &(struct function){ name, name }) };
	return profile_add_location(p, 0, 0, FRAME_UNKNOWN, &line, 1);
}

uint32_t profile_join_waker(struct profile *p, struct waker_split split)
{
	if (!split.marker)
		return split.waiter;
	_cleanup_vec_ VEC(uint32_t) locations = {};
	for (uint32_t stack = split.waker; stack; stack = p->stacks.items[stack].caller)
		p->failed |= vec_push(&locations, p->stacks.items[stack].location) < 0;
	uint32_t joined = profile_add_stack(p, split.waiter, split.marker);
	while (locations.count)
		joined = profile_add_stack(p, joined, locations.items[--locations.count]);
	return joined;
}

// A function of a profiled program can have any name, but has a binary or a runtime's frame type.
// The readers of pprof and OTLP turn an unknown type into FRAME_NATIVE.
static bool is_marker(const struct profile *p, uint32_t index)
{
	const struct location *location = &p->locations.items[index];
	return (location->type == FRAME_UNKNOWN || location->type == FRAME_NATIVE) &&
	       location->line_count == 1 && !p->mappings.items[location->mapping].path &&
	       skip_prefix(profile_get_string(p, profile_get_marker_name(p, index)), MARKER_PREFIX);
}

bool profile_has_wakers(const struct profile *p)
{
	for (size_t i = 1; i < p->locations.count; i++)
		if (is_marker(p, i))
			return true;
	return false;
}

int profile_split_wakers(struct profile *p, struct waker_split **ret)
{
	*ret = NULL;
	if (!profile_has_wakers(p))
		return 0;

	size_t count = p->stacks.count;
	struct waker_split *splits = *ret = calloc(count, sizeof(*splits));
	for (size_t i = 1; splits && i < count; i++) {
		struct stack stack = p->stacks.items[i];
		splits[i] = splits[stack.caller];
		if (splits[i].marker)
			splits[i].waker = profile_add_stack(p, splits[i].waker, stack.location);
		else if (is_marker(p, stack.location))
			splits[i].marker = stack.location;
		else
			splits[i].waiter = i;
	}
	return splits && !p->failed ? 0 : -ENOMEM;
}
