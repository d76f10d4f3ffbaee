#include "uploader/symbolizer/sources/icf.h"

#include <ctype.h>

#include "uploader/symbolizer/core/demangle.h"

void icf_detector_deinit(struct icf_detector *detector)
{
	buffer_deinit(&detector->first);
	buffer_deinit(&detector->first_stem);
	buffer_deinit(&detector->other);
	buffer_deinit(&detector->other_stem);
}

void icf_detector_reset(struct icf_detector *detector)
{
	detector->first.size = detector->first_stem.size = 0;
	detector->has_distinct_names = detector->has_mangled = detector->has_c_alias = false;
}

// Extracts the stem that a function's aliases share. Constructor variants differ only in mangled
// form, compilers add suffixes such as .localalias, and C libraries define _name and name64.
static void find_stem(const char *name, struct buffer *out)
{
	if (demangle(name, out)) {
		const uint8_t *clone = memmem(out->data, out->size, " [clone ", 8);
		out->size = clone ? (size_t)(clone - out->data) : out->size;
		return;
	}
	name += strspn(name, "_");
	size_t size = strcspn(name, ".");
	out->size = 0;
	buffer_append(out, name, size > 2 && skip_prefix(name + size - 2, "64") ? size - 2 : size);
}

static bool buffers_equal(const struct buffer *a, const struct buffer *b)
{
	return a->size == b->size && (!a->size || memcmp(a->data, b->data, a->size) == 0);
}

// Whether C reserves `name` for the implementation.
static bool is_reserved_name(const char *name)
{
	return name[0] == '_' && (name[1] == '_' || isupper((unsigned char)name[1]));
}

void icf_detector_add_symbol(struct icf_detector *detector, const char *name, size_t size,
			     bool is_alias)
{
	detector->has_mangled |= is_mangled(name);
	detector->has_c_alias |= is_alias || is_reserved_name(name);
	if (detector->has_distinct_names)
		return;

	struct buffer *copy = detector->first.size ? &detector->other : &detector->first;
	copy->size = 0;
	buffer_append(copy, name, size);
	buffer_append(copy, "", 1);
	if (copy == &detector->first || copy->failed || detector->first.failed ||
	    buffers_equal(&detector->first, copy))
		return;
	if (!detector->first_stem.size)
		find_stem((const char *)detector->first.data, &detector->first_stem);
	find_stem((const char *)copy->data, &detector->other_stem);
	detector->has_distinct_names = !buffers_equal(&detector->first_stem, &detector->other_stem);
}
