#include "uploader/report/frames/classify.h"

#include "format/runtimes/hotspot.h"
#include "uploader/report/frames/classify_rules.h"
#include "uploader/report/frames/short_name.h"

static_assert(FRAME_TYPE_COUNT <= 32, "a mask of frame types has 32 bits");

static const struct language_rules *get_rules(unsigned type)
{
	if (type == FRAME_UNKNOWN || type >= FRAME_TYPE_COUNT)
		return &LANGUAGE_RULES[FRAME_NATIVE];
	return &LANGUAGE_RULES[type == FRAME_PHP_JIT ? FRAME_PHP : type];
}

const char *frame_type_get_language(unsigned type)
{
	return get_rules(type)->name;
}

bool frame_type_is_managed(unsigned type)
{
	return frame_type_get_language(type);
}

unsigned object_get_runtime_type(const char *path)
{
	for (unsigned type = 0; type < FRAME_TYPE_COUNT; type++)
		if (pattern_list_matches(LANGUAGE_RULES[type].runtime_objects, basename(path)))
			return type;
	return FRAME_UNKNOWN;
}

int frame_classifier_init(struct frame_classifier *c, const struct profile *p)
{
	*c = (struct frame_classifier){
		.profile = p,
		.functions = calloc(p->functions.count, sizeof(*c->functions)),
		.mappings = calloc(p->mappings.count, sizeof(*c->mappings)),
	};
	vec_foreach(location, &p->locations)
		c->types |= 1U << (get_rules(location->type) - LANGUAGE_RULES);
	return c->functions && c->mappings ? 0 : -ENOMEM;
}

void frame_classifier_deinit(struct frame_classifier *c)
{
	free(c->functions);
	free(c->mappings);
	buffer_deinit(&c->scratch);
}

static struct frame_class classify_mapping(const struct frame_classifier *c, uint32_t mapping)
{
	const char *path = profile_get_string(c->profile, c->profile->mappings.items[mapping].path);
	struct frame_class class = { .origin = ORIGIN_USER, .is_known = true };
	unsigned runtime = object_get_runtime_type(path);
	if (runtime != FRAME_UNKNOWN) {
		class.origin = ORIGIN_RUNTIME;
		class.is_runtime_internal = !LANGUAGE_RULES[runtime].bundles_libraries;
	} else if (pattern_list_matches(SYSTEM_OBJECTS, basename(path))) {
		class.origin = ORIGIN_SYSTEM;
	} else if (pattern_list_matches(DEPENDENCY_PATHS, path)) {
		class.origin = ORIGIN_DEPENDENCY;
	}
	return class;
}

static bool origin_matches(const struct origin_rules *rules, const char *name, const char *file)
{
	return pattern_list_matches(rules->names, name) ||
	       (*file ? pattern_list_matches(rules->files, file) : rules->includes_no_file);
}

static struct frame_class classify_function(struct frame_classifier *c, uint32_t index,
					    unsigned type)
{
	const struct function *f = &c->profile->functions.items[index];
	const char *name = profile_get_string(c->profile, f->name ?: f->system_name);
	const char *file = profile_get_string(c->profile, f->file);
	// pprof files record no frame types.
	bool is_go =
		type == FRAME_UNKNOWN && (has_suffix(file, ".go") || skip_prefix(name, "runtime."));
	const struct language_rules *rules = get_rules(is_go ? FRAME_GO : type);
	bool is_native = rules == &LANGUAGE_RULES[FRAME_NATIVE];
	if (is_native && strstr(name, "::") && name_strip_signature(name, &c->scratch))
		name = (char *)c->scratch.data;

	bool is_jvm_stub = type == FRAME_JVM && !strchr(name, '.'); // a stub has no class
	struct frame_class class = {
		.origin = ORIGIN_USER,
		// The time of a lambda's adapter may be that of the lambda inlined into it.
		.is_runtime_internal = pattern_list_matches(rules->stubs, name) &&
				       !has_suffix(name, HOTSPOT_INEXACT_SUFFIX),
		.is_wait_primitive = pattern_list_matches(rules->wait_primitives, name),
		.is_allocator = pattern_list_matches(rules->allocators, name) || is_jvm_stub,
		.is_known = true,
	};
	// A language's package directory is within its library directory, so it is tested first,
	// whereas C++'s standard headers are within the directory of other headers.
	bool is_system = origin_matches(&rules->system, name, file);
	if (type == FRAME_KERNEL)
		class.origin = ORIGIN_KERNEL;
	else if (origin_matches(&rules->dependency, name, file) && !(is_native && is_system))
		class.origin = ORIGIN_DEPENDENCY;
	else if (is_system || is_jvm_stub)
		class.origin = ORIGIN_SYSTEM;

	for (unsigned runtime = 0; is_native && runtime < FRAME_TYPE_COUNT; runtime++) {
		if (!(c->types >> runtime & 1))
			continue;
		class.is_runtime_internal |=
			pattern_list_matches(LANGUAGE_RULES[runtime].internals, name);
		class.is_runtime_service |=
			pattern_list_matches(LANGUAGE_RULES[runtime].services, name);
	}
	if (class.is_runtime_internal)
		class.origin = MIN(class.origin, ORIGIN_RUNTIME);
	return class;
}

struct frame_class frame_classify(struct frame_classifier *c, const struct location *location,
				  uint32_t line_index)
{
	uint32_t function = c->profile->lines.items[location->first_line + line_index].function;
	struct frame_class *object = &c->mappings[location->mapping];
	if (!object->is_known)
		*object = classify_mapping(c, location->mapping);
	if (!function) {
		// An unsymbolized frame is the user's only if it is in one of the user's binaries.
		struct frame_class class = *object;
		const char *path = profile_get_string(
			c->profile, c->profile->mappings.items[location->mapping].path);
		class.is_runtime_internal = object->origin == ORIGIN_RUNTIME;
		if (location->type == FRAME_KERNEL || !*path || *path == '[')
			class.origin =
				location->type == FRAME_KERNEL ? ORIGIN_KERNEL : ORIGIN_SYSTEM;
		return class;
	}

	if (!c->functions[function].is_known)
		c->functions[function] = classify_function(c, function, location->type);
	struct frame_class class = c->functions[function];
	if (!frame_type_is_managed(location->type)) {
		class.origin = MIN(class.origin, object->origin);
		class.is_runtime_internal |= object->is_runtime_internal;
	}
	return class;
}
