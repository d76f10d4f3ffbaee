#include "uploader/report/model/sample_type.h"

#include "common/log.h"
#include "uploader/profile/sample_types.h"
#include "uploader/report/model/filter.h"

#define SAMPLE_TYPE_CHARACTERS \
	"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.:/=, "

// Returns whether `name` is a column of `sample` in pprof output.
static bool has_type(const struct profile *p, const struct sample *sample, const char *name)
{
	if (sample->sample_type)
		return strcasecmp(name, sample_type_get_name(p, sample->sample_type)) == 0;
	const struct sample_kind_descriptor *kind = sample_kind_get_descriptor(sample->kind);
	return strcasecmp(name, kind->count_type) == 0 ||
	       (kind->value_name && strcasecmp(name, kind->value_name) == 0);
}

static void append_available_types(const struct profile *p, struct buffer *out)
{
	unsigned kinds = 0;
	vec_foreach(sample, &p->samples)
		kinds |= (unsigned)!sample->sample_type << sample->kind;
	for (unsigned kind = 0; kind < SAMPLE_KIND_COUNT; kind++) {
		const struct sample_kind_descriptor *descriptor = sample_kind_get_descriptor(kind);
		if (kinds >> kind & 1)
			buffer_printf(out, ", %s", descriptor->count_type);
		if (kinds >> kind & 1 && descriptor->value_name)
			buffer_printf(out, ", %s", descriptor->value_name);
	}
	for (size_t type = 1; type < p->sample_types.count; type++)
		buffer_printf(out, ", %.60s", sample_type_get_name(p, type));
}

static int log_missing_type(const struct profile *p, const char *name, enum side side)
{
	_cleanup_(buffer_deinit) struct buffer types = {};
	append_available_types(p, &types);
	if (types.failed)
		return -ENOMEM;
	log_error("no sample%s has the type '%s'; the inputs have --sample-type%s",
		  side == SIDE_BASE ? " of the base" : "", name, (char *)types.data + 1);
	return -ENOENT;
}

static bool has_own_kinds(const struct profile *p)
{
	vec_foreach(sample, &p->samples)
		if (!sample->sample_type)
			return true;
	return false;
}

// Returns the index of the first selected sample, or a negative errno.
static ssize_t mark_samples(const struct profile *p, const char *name, bool *selected)
{
	bool present[SIDE_COUNT] = {}, matched[SIDE_COUNT] = {};
	const struct sample *first = NULL;
	for (size_t i = 0; i < p->samples.count; i++) {
		const struct sample *sample = &p->samples.items[i];
		present[sample->baseline] = true;
		selected[i] = has_type(p, sample, name);
		matched[sample->baseline] |= selected[i];
		first = first ?: selected[i] ? sample : NULL;
		if (selected[i] && sample->sample_type != first->sample_type) {
			log_error(
				"the inputs measure '%s' in different ways or units; report on them separately",
				name);
			return -EINVAL;
		}
	}
	for (int side = 0; side < SIDE_COUNT; side++)
		if (present[side] && !matched[side])
			return log_missing_type(p, name, side);
	return first - p->samples.items;
}

static void set_imported_display(struct report *r, const struct sample *sample)
{
	struct imported_type *t = &r->imported;
	snprintf(t->name, sizeof(t->name), "%s",
		 sample_type_get_name(r->profile, sample->sample_type));
	snprintf(t->unit, sizeof(t->unit), "%s",
		 sample_type_get_unit(r->profile, sample->sample_type));
	// These go into titles and headers unescaped.
	for (char *c = t->name; c < t->name + sizeof(t->name); c++)
		*c = *c && !strchr(SAMPLE_TYPE_CHARACTERS, *c) ? '?' : *c;
	t->unit[strspn(t->unit, SAMPLE_TYPE_CHARACTERS)] = 0;
	t->display = sample_kind_get_descriptor(sample->kind)->display;
	t->display.title = t->display.value_label = t->display.sample_noun = t->name;
}

int report_select_sample_type(struct report *r, const char *name, bool keeps_all)
{
	struct profile *p = r->profile;
	if (!p->samples.count || (!name && (keeps_all || p->sample_types.count == 1)))
		return 0;
	if (!name && has_own_kinds(p)) {
		_cleanup_(buffer_deinit) struct buffer types = {};
		append_available_types(p, &types);
		if (!types.failed)
			log_error(
				"the inputs measure different things; choose one with --sample-type%s",
				(char *)types.data + 1);
		return types.failed ? -ENOMEM : -EINVAL;
	}
	_cleanup_free_ bool *selected = calloc(p->samples.count, sizeof(bool));
	if (!selected)
		return -ENOMEM;
	name = name ?: profile_get_string(p, p->default_sample_type);
	ssize_t first = mark_samples(p, name, selected);
	if (first < 0)
		return (int)first;

	const struct sample *example = &p->samples.items[first];
	if (example->sample_type) {
		set_imported_display(r, example);
	} else if (!keeps_all &&
		   strcasecmp(name, sample_kind_get_descriptor(example->kind)->count_type) == 0) {
		vec_foreach(sample, &p->samples)
			sample->value = 0;
	}
	return filter_retain_samples(r, selected);
}

void report_describe_sample_types(const struct report *r, struct buffer *out)
{
	if (!r->imported.name[0] || r->profile->sample_types.count <= 2)
		return;
	_cleanup_(buffer_deinit) struct buffer types = {};
	append_available_types(r->profile, &types);
	if (!types.failed)
		buffer_printf(out, "%sshowing %s; the input has --sample-type%s",
			      out->size ? "; " : "", r->imported.name, (char *)types.data + 1);
}
