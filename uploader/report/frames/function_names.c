#include "uploader/report/frames/function_names.h"

#include "uploader/profile/row_index.h"
#include "uploader/report/frames/classify.h"
#include "uploader/report/frames/short_name.h"

#define UNSHORTENED_LENGTH_MAX 40
#define DISTINGUISHING_WORD_MAX 32

// A function's occurrence in one binary, on one side of a comparison.
struct function_occurrence {
	uint32_t function;
	string_id object;
	uint32_t side;
	// The members above are the key.

	string_id short_name, full_name;
	string_id file; // where the function is defined; 0 if unknown
	uint32_t start_line;
	bool is_compiled, is_inlined;
};

struct namer {
	struct profile *p;
	struct function_name *names;
	VEC(struct function_occurrence) occurrences;
	struct row_index index;
	struct interner distinct; // scratch set
	struct buffer text, key;  // scratch buffers
};

// How much of a source position a name includes, from least to most.
enum position_detail {
	POSITION_NONE,
	POSITION_FILE,
	POSITION_LINE,
	POSITION_DIRECTORY,
	POSITION_PATH,
};

static void namer_deinit(struct namer *n)
{
	free(n->names);
	vec_deinit(&n->occurrences);
	row_index_deinit(&n->index);
	interner_deinit(&n->distinct);
	buffer_deinit(&n->text);
	buffer_deinit(&n->key);
}

static string_id add_short_name(struct namer *n, string_id full_name)
{
	const char *name = profile_get_string(n->p, full_name);
	if (strlen(name) <= UNSHORTENED_LENGTH_MAX || !strstr(name, "::") ||
	    !name_shorten(name, &n->text))
		return full_name;
	return profile_add_bytes(n->p, n->text.data, n->text.size);
}

static void add_occurrences(struct namer *n, const struct location *l, unsigned side,
			    bool full_names)
{
	struct profile *p = n->p;
	// A native frame without a mapping has a name from a JIT compiler's map file.
	bool may_shorten = !full_names &&
			   (l->type == FRAME_UNKNOWN || (l->type == FRAME_NATIVE && l->mapping));
	for (uint32_t i = 0; i < l->line_count; i++) {
		uint32_t function = p->lines.items[l->first_line + i].function;
		const struct function *f = &p->functions.items[function];
		string_id full_name = f->name ?: f->system_name;
		if (!full_name)
			continue;
		string_id *short_name = &n->names[function].short_name;
		*short_name = *short_name ?: may_shorten ? add_short_name(n, full_name) : full_name;
		struct function_occurrence o = {
			.function = function,
			.object = p->mappings.items[l->mapping].path,
			.side = side,
			.short_name = *short_name,
			.full_name = full_name,
			.file = f->file,
			.start_line = f->start_line,
			.is_compiled = l->mapping && !frame_type_is_managed(l->type),
		};
		int64_t index = vec_add_unique(&n->occurrences, &n->index, &o,
					       offsetof(struct function_occurrence, short_name));
		p->failed |= index < 0;
		if (index >= 0)
			n->occurrences.items[index].is_inlined |= i + 1 < l->line_count;
	}
}

static void collect_occurrences(struct namer *n, bool full_names)
{
	struct profile *p = n->p;
	// Bit masks of the sides that reference each entry.
	_cleanup_free_ uint8_t *stacks = calloc(p->stacks.count, 1);
	_cleanup_free_ uint8_t *locations = calloc(p->locations.count, 1);
	if (!stacks || !locations) {
		p->failed = true;
		return;
	}
	vec_foreach(sample, &p->samples)
		stacks[sample->stack] |= 1 << sample->baseline;
	for (size_t i = p->stacks.count; i-- > 1;) {
		stacks[p->stacks.items[i].caller] |= stacks[i];
		locations[p->stacks.items[i].location] |= stacks[i];
	}
	for (size_t i = 1; i < p->locations.count; i++)
		for (unsigned side = 0; side < 2; side++)
			if (locations[i] >> side & 1)
				add_occurrences(n, &p->locations.items[i], side, full_names);
}

static int compare_occurrences(const void *left, const void *right, void *profile)
{
	const struct function_occurrence *a = left, *b = right;
	if (a->short_name != b->short_name)
		return COMPARE(a->short_name, b->short_name);
	if (a->full_name != b->full_name)
		return strcmp(profile_get_string(profile, a->full_name),
			      profile_get_string(profile, b->full_name));
	return COMPARE(a->start_line, b->start_line) ?: COMPARE(a->function, b->function);
}

static bool is_translation_unit(const struct namer *n, const struct function_occurrence *o)
{
	static const char *const extensions[] = { ".c", ".cc", ".cpp", ".cxx", ".C", ".m", ".mm" };
	for (size_t i = 0; i < ARRAY_SIZE(extensions); i++)
		if (has_suffix(profile_get_string(n->p, o->file), extensions[i]))
			return true;
	return false;
}

// A compiled function's `file` is that of one line, so macros, #include and #line give one function
// several. Among occurrences with one name and start line, only different translation units prove
// different functions, and not even those if the function is inlined from a header.
static void unify_files(const struct namer *n, struct function_occurrence *first,
			struct function_occurrence *end)
{
	string_id unit = 0, inlined_header = 0, any = 0;
	for (const struct function_occurrence *o = first; o < end; o++) {
		any = any ?: o->file;
		if (is_translation_unit(n, o))
			unit = unit ?: o->file;
		else if (o->is_inlined)
			inlined_header = inlined_header ?: o->file;
	}
	for (struct function_occurrence *o = first; o < end; o++)
		if (o->is_compiled && o->file && (inlined_header || !is_translation_unit(n, o)))
			o->file = inlined_header ?: unit ?: any;
}

static void append_position(const struct profile *p, const struct function_occurrence *o,
			    enum position_detail detail, struct buffer *out)
{
	if (detail == POSITION_NONE || !o->file)
		return;
	const char *path = profile_get_string(p, o->file), *shown = basename(path);
	if (detail == POSITION_DIRECTORY && shown > path) {
		const char *slash = memrchr(path, '/', shown - 1 - path);
		shown = slash ? slash + 1 : path;
	}
	buffer_printf(out, " (%s", detail == POSITION_PATH ? path : shown);
	if (detail != POSITION_FILE && o->start_line)
		buffer_printf(out, ":%u", o->start_line);
	buffer_printf(out, ")");
}

// Counts the names that `detail` yields, separately for each binary and side.
static size_t count_positions(struct namer *n, const struct function_occurrence *first,
			      const struct function_occurrence *end, enum position_detail detail)
{
	struct interner *set = &n->distinct;
	interner_deinit(set);
	*set = (struct interner){};
	for (const struct function_occurrence *o = first; o < end; o++) {
		n->key.size = 0;
		buffer_le(&n->key, (uint64_t)o->object << 1 | o->side, 8);
		append_position(n->p, o, detail, &n->key);
		uint32_t id;
		n->p->failed |= n->key.failed ||
				(o->file && interner_add(set, n->key.data, n->key.size, &id) < 0);
	}
	return interner_count(set);
}

// Chooses the least detail that distinguishes the functions in [first, end), which have one name.
static enum position_detail choose_position_detail(struct namer *n,
						   struct function_occurrence *first,
						   struct function_occurrence *end)
{
	if (end - first == 1)
		return POSITION_NONE;
	bool comparing = false;
	for (struct function_occurrence *start = first, *o = first; o < end; o++) {
		comparing |= o->side;
		if (o + 1 == end || o[1].start_line != o->start_line) {
			unify_files(n, start, o + 1);
			start = o + 1;
		}
	}
	size_t function_count = count_positions(n, first, end, POSITION_PATH);
	for (enum position_detail detail = POSITION_NONE; detail < POSITION_PATH; detail++)
		// Line numbers change between builds, so a comparison avoids them.
		if ((detail != POSITION_FILE || comparing) &&
		    count_positions(n, first, end, detail) == function_count)
			return detail;
	return POSITION_PATH;
}

static void assign_names(struct namer *n, struct function_occurrence *first,
			 struct function_occurrence *end, string_id base_name)
{
	enum position_detail detail = choose_position_detail(n, first, end);
	for (const struct function_occurrence *o = first; o < end; o++) {
		struct function_name *name = &n->names[o->function];
		name->name = name->base_name = base_name;
		if (detail == POSITION_NONE)
			continue;
		n->text.size = 0;
		buffer_printf(&n->text, "%s", profile_get_string(n->p, base_name));
		append_position(n->p, o, detail, &n->text);
		name->name = profile_add_bytes(n->p, n->text.data, n->text.size);
	}
}

static size_t get_common_prefix_length(const struct profile *p, string_id left, string_id right)
{
	const char *a = profile_get_string(p, left), *b = profile_get_string(p, right);
	size_t length = 0;
	while (a[length] && a[length] == b[length])
		length++;
	return length;
}

// Appends " [word]" for the first identifier of `name` that ends after `offset`, if any.
static void append_distinguishing_word(const char *name, size_t offset, struct buffer *out)
{
	const char *word = name + offset;
	while (*word && !name_is_identifier_character(*word))
		word++;
	while (*word && word > name && name_is_identifier_character(word[-1]))
		word--;
	word = skip_prefix(word, "std::__cxx11::") ?: skip_prefix(word, "std::") ?: word;
	int length = 0;
	while (length < DISTINGUISHING_WORD_MAX && name_is_identifier_character(word[length]))
		length++;
	if (length)
		buffer_printf(out, " [%.*s]", length, word);
}

// Names the occurrences in [first, end), which have one short name and are sorted by full name.
static void name_group(struct namer *n, struct function_occurrence *first,
		       struct function_occurrence *end)
{
	struct profile *p = n->p;
	if (first->full_name == end[-1].full_name) {
		assign_names(n, first, end, first->short_name);
		return;
	}
	_cleanup_(interner_deinit) struct interner used_names = {};
	for (struct function_occurrence *o = first, *next = first; o < end; o = next) {
		while (next < end && next->full_name == o->full_name)
			next++;
		size_t before =
			o > first ? get_common_prefix_length(p, o[-1].full_name, o->full_name) : 0;
		size_t after =
			next < end ? get_common_prefix_length(p, next->full_name, o->full_name) : 0;
		n->text.size = 0;
		buffer_printf(&n->text, "%s", profile_get_string(p, o->short_name));
		append_distinguishing_word(profile_get_string(p, o->full_name), MAX(before, after),
					   &n->text);
		uint32_t id;
		if (interner_add(&used_names, n->text.data, n->text.size, &id) <= 0) {
			buffer_printf(&n->text, " #%zu", interner_count(&used_names) + 1);
			p->failed |= interner_add(&used_names, n->text.data, n->text.size, &id) < 0;
		}
		assign_names(n, o, next, profile_add_bytes(p, n->text.data, n->text.size));
	}
}

struct function_name *function_names_build(struct profile *p, bool full_names)
{
	_cleanup_(namer_deinit) struct namer n = { p,
						   calloc(p->functions.count, sizeof(*n.names)) };
	if (!n.names)
		return NULL;
	collect_occurrences(&n, full_names);
	struct function_occurrence *all = n.occurrences.items;
	size_t count = n.occurrences.count;
	if (count)
		qsort_r(all, count, sizeof(*all), compare_occurrences, p);
	for (size_t first = 0, end = 0; first < count && !p->failed; first = end) {
		while (end < count && all[end].short_name == all[first].short_name)
			end++;
		name_group(&n, all + first, all + end);
	}
	return p->failed || n.text.failed ? NULL : take_ptr(&n.names);
}
